"""Paged attention, for decode and chunked prefill alike.

A program takes one item of the work list and one KV head, with all the query heads that share it,
so that keys and values are read once. A second kernel merges the runs that were cut into parts.
The grids depend only on the work list's room, so one CUDA graph serves any step of its size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels.layout import MAX_PARTS, Layout

_MIN_SIDE = 16  # of a `tl.dot`
_REGISTERS = 255  # all that a thread can have. Left to itself, the assembler spills to use fewer
_MAX_TILE = 64  # positions that a program reads at once
_TILE_BYTES = 16 << 10  # of their keys: two tiles of keys and values fit any card's shared memory


def attend(
    query: Tensor,
    cache: Tensor,
    layout: Layout,
    scale: float,
    window: int,
    cap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    _, heads, dim = query.shape
    block, kv_heads = cache.shape[2:4]
    work = layout.work
    group = heads // kv_heads
    width = max(_MIN_SIDE, triton.next_power_of_2(dim))
    rows = max(_MIN_SIDE, triton.next_power_of_2(work.run_tokens * group))
    tile = max(_MIN_SIDE, min(_MAX_TILE, _TILE_BYTES // (width * query.itemsize)))
    partials = query.new_empty((work.max_parts, work.run_tokens, heads, dim), dtype=torch.float32)
    log_totals = partials.new_empty(partials.shape[:3])
    out = torch.empty_like(query)
    with torch.cuda.device_of(query):
        _attend[(len(work.items) * kv_heads,)](
            query, cache[0], cache[1], out, partials, log_totals, work.items, layout.positions,
            layout.sequences, layout.ends, layout.tables, sinks, layout.tables.stride(0),
            float(scale), window,
            KV_HEADS=kv_heads, GROUP=group, DIM=dim, BLOCK=block, RUN_TOKENS=work.run_tokens,
            WIDTH=width, ROWS=rows, TILE=tile, CAP=cap, num_warps=8 if width > 128 else 4,
            maxnreg=_REGISTERS,
        )  # fmt: skip
        _merge_parts[len(work.splits), heads](
            partials, log_totals, out, work.items, work.splits,
            HEADS=heads, DIM=dim, RUN_TOKENS=work.run_tokens, WIDTH=width, MAX_PARTS=MAX_PARTS,
            num_warps=8,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_stride", "window"])
def _attend(
    query, keys, values, out, partials, log_totals, items, positions, sequences, ends, tables,
    sinks, table_stride, scale, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    RUN_TOKENS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    CAP: tl.constexpr,
):  # fmt: skip
    item = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    count = tl.load(items + 4 * item + 1)
    if count == 0:
        return
    first = tl.load(items + 4 * item)
    part = tl.load(items + 4 * item + 2)
    parts = tl.load(items + 4 * item + 3)
    start = tl.load(positions + first)
    sequence = tl.load(sequences + first)
    table = tables + sequence * table_stride
    keys += kv_head * DIM
    values += kv_head * DIM

    # A row is one query head of one token.
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, WIDTH)
    token = rows // GROUP
    head = kv_head * GROUP + rows % GROUP
    real = token < count
    wanted = real[:, None] & (dims < DIM)[None, :]
    vector = (first + token).to(tl.int64) * (KV_HEADS * GROUP) + head
    q = tl.load(query + vector[:, None] * DIM + dims[None, :], wanted, 0.0)

    own_end = start + token + 1
    end = start + count
    if ends is not None:
        own_end = tl.load(ends + first + token, real, 0)
        end = tl.load(ends + first + count - 1)
    end = tl.where(sequence < 0, 0, end)  # padding sees nothing, and gets zeros
    # Blocks before the window may have gone to another sequence.
    oldest = tl.maximum(start + 1 - window, 0)
    span = tl.cdiv(end - oldest, parts * TILE) * TILE
    low = oldest + part * span
    high = tl.minimum(low + span, end)
    own_start = (start + token + 1 - window)[:, None]
    own_end = tl.minimum(own_end, high)[:, None]

    # Softmax in one pass. The peak starts finite, so that a row that sees nothing makes no NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # the first part starts as if it had seen that score
        peak = tl.where(part == 0, tl.load(sinks + head), peak)
        total = tl.where(part == 0, 1.0, total)
    weighted = tl.zeros([ROWS, WIDTH], tl.float32)
    for tile_start in range(low, high, TILE):  # Triton overlaps loads with arithmetic only in `for`
        seen = tile_start + tl.arange(0, TILE)
        slot = tl.load(table + seen // BLOCK, seen < high, 0) * BLOCK + seen % BLOCK
        place = (slot.to(tl.int64) * (KV_HEADS * DIM))[:, None]
        cached = (seen < high)[:, None] & (dims < DIM)[None, :]
        k = tl.load(keys + place + dims[None, :], cached, 0.0).to(q.dtype)
        v = tl.load(values + place + dims[None, :], cached, 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # CAP * tanh(scores / CAP)
        visible = (own_start <= seen[None, :]) & (seen[None, :] < own_end)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(q.dtype), v, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # it is at least that, unless the row saw nothing
    result = weighted / total[:, None]
    if parts == 1:
        tl.store(out + vector[:, None] * DIM + dims[None, :], result, wanted)
    else:
        partial = (item * RUN_TOKENS + token) * (KV_HEADS * GROUP) + head
        tl.store(log_totals + partial, peak + tl.log(total), real)
        tl.store(partials + partial[:, None] * DIM + dims[None, :], result, wanted)


@triton.jit
def _merge_parts(
    partials, log_totals, out, items, splits, HEADS: tl.constexpr, DIM: tl.constexpr,
    RUN_TOKENS: tl.constexpr, WIDTH: tl.constexpr, MAX_PARTS: tl.constexpr,
):  # fmt: skip
    item = tl.load(splits + tl.program_id(0))
    if item < 0:
        return
    head = tl.program_id(1)
    first = tl.load(items + 4 * item).to(tl.int64)
    count = tl.load(items + 4 * item + 1)
    part = tl.arange(0, MAX_PARTS)
    dims = tl.arange(0, WIDTH)
    real = part < tl.load(items + 4 * item + 3)
    wanted = real[:, None] & (dims < DIM)[None, :]
    for token in range(count):
        partial = ((item + part) * RUN_TOKENS + token) * HEADS + head
        log_total = tl.load(log_totals + partial, real, float("-inf"))
        share = tl.exp(log_total - tl.max(log_total))
        results = tl.load(partials + partial[:, None] * DIM + dims[None, :], wanted, 0.0)
        merged = tl.sum(results * share[:, None], 0) / tl.sum(share)
        tl.store(out + ((first + token) * HEADS + head) * DIM + dims, merged, dims < DIM)
