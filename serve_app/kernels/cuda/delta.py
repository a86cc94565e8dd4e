"""Linear attention by the gated delta rule, a token after another.

A program keeps some columns of one head's matrix in registers while it walks its sequence's tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels.layout import Layout
from serve_app.kernels.reference import DELTA_EPSILON, DeltaRule

_TOKENS = 16  # that are convolved at once
_CHANNELS = 128  # of each program that convolves
_COLUMNS = 32  # of each program's matrix


def gated_delta(
    x: Tensor, rates: Tensor, rule: DeltaRule, states: Tensor, layout: Layout
) -> Tensor:
    taps, channels = rule.convolution.shape
    heads = len(rule.rates)
    chunks = layout.chunks
    assert chunks is not None  # a cache with states asks for them
    convolved = x.new_empty(x.shape, dtype=torch.float32)
    out = x.new_zeros(len(x), heads, rule.value_dim)  # no program writes padding
    with torch.cuda.device_of(x):
        _convolve[len(chunks), triton.cdiv(channels, _CHANNELS)](
            x, rule.convolution, convolved, states, chunks, x.stride(0), states.stride(0),
            INPUTS_AT=heads * rule.key_dim * rule.value_dim, CHANNELS=channels, TAPS=taps,
            TOKENS=_TOKENS, COLUMNS=_CHANNELS,
        )  # fmt: skip
        _recur[len(chunks), heads, triton.cdiv(rule.value_dim, _COLUMNS)](
            convolved, rates, rule.rates, rule.biases, out, states, chunks, rates.stride(0),
            states.stride(0),
            KEY_HEADS=rule.key_heads, HEADS=heads, KEY_DIM=rule.key_dim, VALUE_DIM=rule.value_dim,
            ROWS=triton.next_power_of_2(rule.key_dim), COLUMNS=_COLUMNS, EPSILON=DELTA_EPSILON,
        )  # fmt: skip
    return out


@triton.jit
def _convolve(
    x, weights, out, states, chunks, stride, state_stride, INPUTS_AT: tl.constexpr,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    first, count, old, new = _chunk(chunks, states, state_stride)
    if count == 0:
        return
    channel = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = channel < CHANNELS
    inputs = x + first * stride + channel
    earlier = old + INPUTS_AT + (TAPS - 1) * CHANNELS + channel  # as if it led up to `inputs`
    own = tl.arange(0, TOKENS)[:, None]
    for start in range(0, count, TOKENS):
        token = start + own
        wanted = real & (token < count)
        total = tl.zeros([TOKENS, COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            seen = _inputs(inputs, earlier, token + tap - (TAPS - 1), wanted, stride, CHANNELS)
            total += seen * tl.load(weights + tap * CHANNELS + channel, real, 0.0)
        tl.store(out + (first + token) * CHANNELS + channel, total * tl.sigmoid(total), wanted)
    tl.static_assert(TAPS - 1 <= TOKENS)
    kept = real & (own < TAPS - 1)
    last = _inputs(inputs, earlier, count + own - (TAPS - 1), kept, stride, CHANNELS)
    tl.store(new + INPUTS_AT + own * CHANNELS + channel, last, kept)


@triton.jit
def _recur(
    convolved, rates, decay_rates, biases, out, states, chunks, rates_stride, state_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    first, count, old, new = _chunk(chunks, states, state_stride)
    if count == 0:
        return
    head = tl.program_id(1)
    row = tl.arange(0, ROWS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    real = (row < KEY_DIM)[:, None] & (column < VALUE_DIM)[None, :]
    place = (head * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :]
    matrix = tl.load(old + place, real, 0.0)
    decay_rate = tl.load(decay_rates + head)
    bias = tl.load(biases + head)
    key_width = KEY_HEADS * KEY_DIM
    query_at = head // (HEADS // KEY_HEADS) * KEY_DIM + row
    value_at = 2 * key_width + head * VALUE_DIM + column
    for index in range(count):
        token = first + index
        channels = convolved + token * (2 * key_width + HEADS * VALUE_DIM)
        query = tl.load(channels + query_at, row < KEY_DIM, 0.0)
        key = tl.load(channels + key_width + query_at, row < KEY_DIM, 0.0)
        value = tl.load(channels + value_at, column < VALUE_DIM, 0.0)
        query *= tl.rsqrt((tl.sum(query * query) + EPSILON) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key) + EPSILON)
        strength = tl.sigmoid(tl.load(rates + token * rates_stride + head).to(tl.float32))
        step = tl.load(rates + token * rates_stride + HEADS + head).to(tl.float32) + bias
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        matrix *= tl.exp(decay_rate * softplus)
        update = strength * (value - tl.sum(key[:, None] * matrix, 0))
        matrix += key[:, None] * update[None, :]
        result = tl.sum(query[:, None] * matrix, 0)
        tl.store(out + (token * HEADS + head) * VALUE_DIM + column, result, column < VALUE_DIM)
    tl.store(new + place, matrix, real)


@triton.jit
def _chunk(chunks, states, state_stride):
    """This program's first token and token count, and the states that it reads and writes."""
    chunk = chunks + 4 * tl.program_id(0)
    old = states + tl.load(chunk + 2).to(tl.int64) * state_stride
    new = states + tl.load(chunk + 3).to(tl.int64) * state_stride
    return tl.load(chunk).to(tl.int64), tl.load(chunk + 1), old, new


@triton.jit
def _inputs(inputs, earlier, token, wanted, stride, CHANNELS: tl.constexpr):
    """Those of tokens before the chunk's first are in the state."""
    own = tl.load(inputs + token * stride, wanted & (token >= 0), 0.0).to(tl.float32)
    return own + tl.load(earlier + token * CHANNELS, wanted & (token < 0), 0.0)
