"""Head norms, the rotary embedding and the write to the KV cache, in one launch.

The first programs take queries, and the rest keys and values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels.layout import Layout
from serve_app.kernels.reference import Heads, NormWeights

_NUMBERS = 1024  # of each program


def prepare_heads(qkv: Tensor, heads: Heads, cache: Tensor, layout: Layout) -> Tensor:
    tokens = len(qkv)
    block, kv_heads, dim = cache.shape[2:]
    query = qkv.new_empty(tokens, heads.queries, dim)
    width = triton.next_power_of_2(dim)
    vectors = max(1, _NUMBERS // width)
    query_stride = 2 * dim if heads.gated else dim
    keys_at = heads.queries * query_stride
    programs = triton.cdiv(tokens * heads.queries, vectors)
    if qkv.shape[1] > keys_at:
        programs += triton.cdiv(tokens * kv_heads, vectors)
    cos, sin = heads.angles or (None, None)
    with torch.cuda.device_of(qkv):
        _prepare_heads[(programs,)](
            qkv, query, cache[0], cache[1], layout.positions, layout.sequences, layout.tables,
            cos, sin, heads.query_scales, *_operands(heads.query_norm), *_operands(heads.key_norm),
            *_operands(heads.value_norm), tokens, qkv.stride(0), layout.tables.stride(0),
            HEADS=heads.queries, KV_HEADS=kv_heads, DIM=dim, QUERY_STRIDE=query_stride,
            VALUES_AT=qkv.shape[1] - kv_heads * dim, PAIRS=0 if cos is None else cos.shape[1],
            BLOCK=block, LARGEST=torch.finfo(cache.dtype).max if cache.itemsize == 1 else 0.0,
            WIDTH=width, VECTORS=vectors,
        )  # fmt: skip
    return query


def _operands(norm: NormWeights | None) -> tuple[Tensor | None, float]:
    return (norm.weight, norm.epsilon) if norm else (None, 0.0)


@triton.jit(do_not_specialize=["tokens", "table_stride"])
def _prepare_heads(
    qkv, query, keys, values, positions, sequences, tables, cos, sin, query_scales,
    query_norm, query_epsilon, key_norm, key_epsilon, value_norm, value_epsilon,
    tokens, stride, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, QUERY_STRIDE: tl.constexpr,
    VALUES_AT: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr, LARGEST: tl.constexpr,
    WIDTH: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    query_programs = tl.cdiv(tokens * HEADS, VECTORS)
    program = tl.program_id(0)
    own = tl.arange(0, VECTORS).to(tl.int64)[:, None]
    dims = tl.arange(0, WIDTH)[None, :]
    if program < query_programs:
        vector = program * VECTORS + own
        token = vector // HEADS
        real = (token < tokens) & (dims < DIM)
        start = qkv + token * stride + vector % HEADS * QUERY_STRIDE
        q = _head(start, dims, real, token, query_norm, query_epsilon, cos, sin, DIM, PAIRS)
        if query_scales is not None:
            q *= tl.load(query_scales + token, token < tokens, 0.0).to(tl.float32)
        tl.store(query + vector * DIM + dims, q, real)
    else:
        vector = (program - query_programs) * VECTORS + own
        token = vector // KV_HEADS
        head = vector % KV_HEADS
        sequence = tl.load(sequences + token, token < tokens, -1)
        position = tl.load(positions + token, token < tokens, 0)
        block = tl.load(tables + sequence * table_stride + position // BLOCK, sequence >= 0, 0)
        real = (sequence >= 0) & (dims < DIM)
        start = qkv + token * stride + head * DIM
        key_start = start + HEADS * QUERY_STRIDE
        k = _head(key_start, dims, real, token, key_norm, key_epsilon, cos, sin, DIM, PAIRS)
        v = _head(start + VALUES_AT, dims, real, token, value_norm, value_epsilon, cos, sin, DIM, 0)
        if LARGEST > 0:
            k = tl.minimum(tl.maximum(k, -LARGEST), LARGEST)
            v = tl.minimum(tl.maximum(v, -LARGEST), LARGEST)
        slot = block.to(tl.int64) * BLOCK + position % BLOCK
        place = (slot * KV_HEADS + head) * DIM + dims
        tl.store(keys + place, k.to(keys.dtype.element_ty), real)
        tl.store(values + place, v.to(values.dtype.element_ty), real)


@triton.jit
def _head(
    start, dims, real, token, norm, epsilon, cos, sin, DIM: tl.constexpr, PAIRS: tl.constexpr
):
    """float32 [vectors, WIDTH]: the heads at `start`, normed and turned."""
    x = tl.load(start + dims, real, 0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + epsilon)
        x *= factor * tl.load(norm + dims, dims < DIM, 0.0).to(tl.float32)
    if PAIRS > 0:
        turns = real & (dims < 2 * PAIRS)
        partners = (dims + PAIRS) % (2 * PAIRS)
        partner = tl.load(start + partners, turns, 0.0).to(tl.float32)
        if norm is not None:
            partner *= factor * tl.load(norm + partners).to(tl.float32)
        angle = token * PAIRS + dims % PAIRS
        x *= tl.load(cos + angle, turns, 1.0).to(tl.float32)
        sine = tl.load(sin + angle, turns, 0.0).to(tl.float32)
        x += tl.where(dims < PAIRS, -partner, partner) * sine
    return x
