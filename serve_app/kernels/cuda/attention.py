"""Paged attention, for decode and chunked prefill alike.

A program takes one run of tokens and one KV head, with all the query heads that share it, so that
keys and values are read once. When that makes too few programs to fill a GPU, each context is also
cut into parts. A second kernel merges the parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels.reference import Layout

_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of the largest GPUs
_MAX_PARTS = 16
_VECTORS = 8  # for each program that only copies or merges them
_MIN_SIDE = 16  # of a `tl.dot`


def write_kv(cache: Tensor, key: Tensor, value: Tensor, layout: Layout) -> None:
    tokens, heads, dim = key.shape
    with torch.cuda.device_of(cache):
        _write_kv[(triton.cdiv(tokens * heads, _VECTORS),)](
            cache[0], cache[1], key, value, layout.slots, tokens, *key.stride(), *value.stride(),
            KV_HEADS=heads, DIM=dim, WIDTH=triton.next_power_of_2(dim), VECTORS=_VECTORS,
        )  # fmt: skip


def attend(
    query: Tensor,
    cache: Tensor,
    layout: Layout,
    scale: float,
    window: int,
    cap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    tokens, heads, dim = query.shape
    block, kv_heads = cache.shape[2:4]
    runs = len(layout.runs)
    group = heads // kv_heads
    parts = max(1, min(_MAX_PARTS, _ENOUGH_PROGRAMS // (runs * kv_heads)))
    width = max(_MIN_SIDE, triton.next_power_of_2(dim))
    rows = max(_MIN_SIDE, triton.next_power_of_2(layout.run_tokens * group))
    sums = query.new_empty((tokens, heads, parts, dim), dtype=torch.float32)
    peaks, totals = (sums.new_empty(tokens, heads, parts) for _ in range(2))
    out = query.new_empty(query.shape)
    with torch.cuda.device_of(query):
        _attend_to_part[runs, kv_heads, parts](
            query, cache[0], cache[1], sums, peaks, totals,
            layout.positions, layout.sequences, layout.tables, layout.runs, layout.lengths,
            layout.ends, *query.stride(), layout.tables.stride(0), scale, window,
            KV_HEADS=kv_heads, GROUP=group, DIM=dim, BLOCK=block, WIDTH=width, ROWS=rows,
            TILE=32 if width <= 256 else 16, CAP=cap,
        )  # fmt: skip
        _merge_parts[(triton.cdiv(tokens * heads, _VECTORS),)](
            sums, peaks, totals, sinks, out, tokens * heads, parts,
            HEADS=heads, DIM=dim, WIDTH=width, MAX_PARTS=_MAX_PARTS, VECTORS=_VECTORS, num_warps=8,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _write_kv(
    keys, values, key, value, slots, tokens,
    key_token_stride, key_head_stride, key_dim_stride,
    value_token_stride, value_head_stride, value_dim_stride,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None]
    token = vector // KV_HEADS
    head = vector % KV_HEADS
    dims = tl.arange(0, WIDTH)[None, :]
    real = (token < tokens) & (dims < DIM)
    slot = tl.load(slots + token, token < tokens, 0).to(tl.int64)
    place = (slot * KV_HEADS + head) * DIM + dims
    key += token * key_token_stride + head * key_head_stride + dims * key_dim_stride
    value += token * value_token_stride + head * value_head_stride + dims * value_dim_stride
    tl.store(keys + place, tl.load(key, real), real)
    tl.store(values + place, tl.load(value, real), real)


@triton.jit(do_not_specialize=["table_stride", "window"])
def _attend_to_part(
    query, keys, values, sums, peaks, totals, positions, sequences, tables, runs, lengths,
    ends, token_stride, head_stride, dim_stride, table_stride, scale, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(0)
    kv_head = tl.program_id(1)
    part = tl.program_id(2)
    parts = tl.num_programs(2)
    first = tl.load(runs + 2 * run)
    count = tl.load(runs + 2 * run + 1)
    start = tl.load(positions + first)
    sequence = tl.load(sequences + first)
    table = tables + sequence * table_stride

    # A row is one query head of one token.
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, WIDTH)
    token = first + rows // GROUP
    head = kv_head * GROUP + rows % GROUP
    position = start + rows // GROUP
    end = start + count
    if lengths is not None:  # an encoder's tokens all see what its last one does
        end = tl.load(lengths + sequence)
        position = tl.zeros_like(position) + end - 1
    real = rows < count * GROUP
    own_end = position + 1
    if ends is not None:
        own_end = tl.load(ends + token, real, 0)
        end = tl.load(ends + first + count - 1)
    wanted = real[:, None] & (dims < DIM)[None, :]
    query += (token * token_stride + head * head_stride)[:, None] + dims[None, :] * dim_stride
    q = tl.load(query, wanted, 0.0)

    oldest = tl.maximum(start - window + 1, 0)
    span = tl.cdiv(end - oldest, parts * TILE) * TILE
    low = oldest + part * span
    high = tl.minimum(low + span, end)

    # Softmax in one pass. The peak starts finite, so that a row that sees nothing makes no NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, WIDTH], tl.float32)
    while low < high:  # Triton 3.6's interpreter cannot take these bounds in a `range`
        seen = low + tl.arange(0, TILE)
        block = tl.load(table + seen // BLOCK, seen < high, 0).to(tl.int64)
        place = (((block * BLOCK + seen % BLOCK) * KV_HEADS + kv_head) * DIM)[:, None]
        cached = (seen < high)[:, None] & (dims < DIM)[None, :]
        k = tl.load(keys + place + dims[None, :], cached, 0.0)
        v = tl.load(values + place + dims[None, :], cached, 0.0)
        distance = position[:, None] - seen[None, :]
        visible = (seen[None, :] < own_end[:, None]) & (distance < window) & (seen < high)[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # CAP * tanh(scores / CAP)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
        low += TILE

    result = (token * (KV_HEADS * GROUP) + head) * parts + part
    tl.store(peaks + result, peak, real)
    tl.store(totals + result, total, real)
    tl.store(sums + result[:, None] * DIM + dims[None, :], weighted, wanted)


@triton.jit(do_not_specialize=["count", "parts"])
def _merge_parts(
    sums, peaks, totals, sinks, out, count, parts, HEADS: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, MAX_PARTS: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None]
    part = tl.arange(0, MAX_PARTS)[None, :]
    dims = tl.arange(0, WIDTH)
    # Vectors past the end read the last one, and are not stored.
    result = tl.minimum(vector, count - 1) * parts + part
    real = part < parts
    peak = tl.load(peaks + result, real, float("-inf"))
    top = tl.max(peak, 1)[:, None]
    if sinks is not None:
        sink = tl.load(sinks + vector % HEADS)
        top = tl.maximum(top, sink)
    share = tl.exp(peak - top)
    total = tl.sum(share * tl.load(totals + result, real, 0.0), 1)[:, None]
    if sinks is not None:
        total += tl.exp(sink - top)
    wanted = real[:, :, None] & (dims < DIM)[None, None, :]
    weighted = tl.load(sums + result[:, :, None] * DIM + dims[None, None, :], wanted, 0.0)
    merged = (tl.sum(weighted * share[:, :, None], 1) / total).to(out.dtype.element_ty)
    tl.store(out + vector * DIM + dims[None, :], merged, (vector < count) & (dims < DIM)[None, :])
