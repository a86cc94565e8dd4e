"""Choosing tokens in one launch, without sorting the vocabulary. A program takes one row.

top_k and top_p both come down to a floor under the tokens' weights. A bound that is cheap to find
leaves few candidates, and the floor is then bisected among those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.kernels import sampling
from serve_app.kernels.sampling import Settings

_BLOCK = 4096
_WARPS = 16

_TEMPERATURE = tl.constexpr(sampling.TEMPERATURE)
_TOP_K = tl.constexpr(sampling.TOP_K)
_TOP_P = tl.constexpr(sampling.TOP_P)
_MIN_P = tl.constexpr(sampling.MIN_P)
_UNIFORM = tl.constexpr(sampling.UNIFORM)
_REPETITION = tl.constexpr(sampling.REPETITION)
_FREQUENCY = tl.constexpr(sampling.FREQUENCY)
_PRESENCE = tl.constexpr(sampling.PRESENCE)
_KNOWN_TOKEN = tl.constexpr(sampling.KNOWN_TOKEN)
_COUNTS_ROW = tl.constexpr(sampling.COUNTS_ROW)
_MASK_ROW = tl.constexpr(sampling.MASK_ROW)
_COLUMNS = tl.constexpr(sampling.COLUMNS)
_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))


def choose(logits: Tensor, settings: Settings) -> Tensor:
    rows, vocabulary = logits.shape
    tokens = torch.empty(rows, dtype=torch.int32, device=logits.device)
    scratch = torch.empty(rows, max(vocabulary, _BLOCK), device=logits.device)
    with torch.cuda.device_of(logits):
        _choose[(rows,)](
            logits, settings.on_device, settings.counts, settings.masks, scratch, tokens,
            vocabulary, scratch.stride(0), BLOCK=_BLOCK, num_warps=_WARPS,
        )  # fmt: skip
    return tokens


# One compiled kernel must serve every step, wherever in an upload its masks begin.
@triton.jit(do_not_specialize_on_alignment=["masks"])
def _choose(
    logits, settings, counts, masks, scratch, tokens, vocabulary, scratch_stride,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocabulary
    settings += row * _COLUMNS
    scratch += row * scratch_stride
    token = tl.load(settings + _KNOWN_TOKEN).to(tl.int32)
    if token < 0:
        top, token = _adjust(logits, settings, counts, masks, vocabulary, BLOCK)
        if tl.abs(top) == _INFINITY:
            token = tl.full([], _NO_TOKEN, tl.int32)
        elif tl.load(settings + _TEMPERATURE) > 0:
            total = _exponentiate(logits, settings, scratch, top, vocabulary, BLOCK)
            floor, total = _floor(logits, settings, scratch, total, vocabulary, BLOCK)
            token = _draw(logits, floor, tl.load(settings + _UNIFORM) * total, vocabulary, BLOCK)
    tl.store(tokens + row, token)


@triton.jit
def _adjust(logits, settings, counts, masks, vocabulary, BLOCK: tl.constexpr):
    """Apply penalties and a mask in place. Returns the highest logit, and its first token."""
    counts_row = tl.load(settings + _COUNTS_ROW).to(tl.int64)
    mask_row = tl.load(settings + _MASK_ROW).to(tl.int64)
    repetition = tl.load(settings + _REPETITION)
    frequency = tl.load(settings + _FREQUENCY)
    presence = tl.load(settings + _PRESENCE)
    best = tl.full([BLOCK], -_INFINITY, tl.float32)
    best_tokens = tl.zeros([BLOCK], tl.int32)
    for start in range(0, vocabulary, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        inside = tokens < vocabulary
        x = tl.load(logits + tokens, inside, -_INFINITY)
        if counts_row >= 0:
            seen = tl.load(counts + counts_row * vocabulary + tokens, inside, 0)
            x = tl.where(seen > 0, tl.where(x > 0, x / repetition, x * repetition), x)
            x -= tl.where(seen > 1, frequency * (seen >> 1).to(tl.float32) + presence, 0.0)
        if mask_row >= 0:
            words = tl.load(masks + mask_row * tl.cdiv(vocabulary, 32) + (tokens >> 5), inside, 0)
            x = tl.where((words >> (tokens & 31) & 1) != 0, x, -_INFINITY)
        if (counts_row >= 0) | (mask_row >= 0):
            tl.store(logits + tokens, x, inside)
        x = tl.where(x != x, _INFINITY, x)  # a NaN is as hopeless, and a maximum would drop it
        best_tokens = tl.where(x > best, tokens, best_tokens)
        best = tl.maximum(best, x)
    tl.debug_barrier()  # other threads may read what these have stored
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, best_tokens, vocabulary))


@triton.jit
def _exponentiate(logits, settings, scratch, top, vocabulary, BLOCK: tl.constexpr):
    """Turn logits into weights, the largest of which is 1, and return their sum.

    `scratch` gets the largest weight of each of BLOCK classes of tokens.
    """
    scale = 1 / tl.load(settings + _TEMPERATURE)
    sums = tl.zeros([BLOCK], tl.float32)
    largest = tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocabulary, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.load(logits + tokens, tokens < vocabulary, -_INFINITY)
        weights = tl.where(x > -_INFINITY, tl.exp((x - top) * scale), 0.0)
        tl.store(logits + tokens, weights, tokens < vocabulary)
        sums += weights
        largest = tl.maximum(largest, weights)
    tl.store(scratch + tl.arange(0, BLOCK), largest)
    tl.debug_barrier()
    return tl.sum(sums)


@triton.jit
def _floor(weights, settings, scratch, total, vocabulary, BLOCK: tl.constexpr):
    """The least weight that top_k, then top_p, then min_p keep; and the sum of those kept."""
    top_k = tl.load(settings + _TOP_K)
    top_p = tl.load(settings + _TOP_P)
    floor = tl.load(settings + _MIN_P)
    if (top_k > 0) | (top_p < 1):
        if top_k > 0:  # if so many classes reach a floor, so many tokens do
            bound = _highest_floor(scratch, BLOCK, top_k, True, BLOCK)
        else:  # all weights below this add up to less than top_p leaves out
            bound = 0.5 * (1 - top_p) * total / vocabulary
        size = _gather(weights, bound, scratch, vocabulary, BLOCK)
        if top_k > 0:
            bound = _highest_floor(scratch, size, top_k, True, BLOCK)
            total = _total_from(scratch, size, bound, False, BLOCK)
        if top_p < 1:
            bound = tl.maximum(bound, _highest_floor(scratch, size, top_p * total, False, BLOCK))
        floor = tl.maximum(floor, bound)
        total = _total_from(scratch, size, floor, False, BLOCK)
    elif floor > 0:
        total = _total_from(weights, vocabulary, floor, False, BLOCK)
    return floor, total


@triton.jit
def _gather(weights, bound, candidates, vocabulary, BLOCK: tl.constexpr):
    """Copy out the weights that reach `bound`, and return their count."""
    tl.debug_barrier()
    size = tl.zeros([], tl.int32)
    for start in range(0, vocabulary, BLOCK):
        kept = _kept(weights, start, vocabulary, bound, BLOCK)
        ones = (kept > 0).to(tl.int32)
        tl.store(candidates + size + tl.cumsum(ones) - 1, kept, kept > 0)
        size += tl.sum(ones)
    tl.debug_barrier()
    return size


@triton.jit
def _highest_floor(weights, size, needed, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The highest floor whose `_total_from` is `needed`, or 0. Floats order as their bits."""
    bits = tl.zeros([], tl.int32)
    for place in range(29, -1, -1):  # no weight is 2 or more
        higher = bits | 1 << place
        total = _total_from(weights, size, higher.to(tl.float32, bitcast=True), COUNT, BLOCK)
        bits = tl.where((total >= needed) & (total > 0), higher, bits)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _total_from(weights, size, floor, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """The sum, or the count, of the weights that reach `floor`."""
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        kept = _kept(weights, start, size, floor, BLOCK)
        sums += (kept > 0).to(tl.float32) if COUNT else kept
    return tl.sum(sums)


@triton.jit
def _draw(weights, floor, share, vocabulary, BLOCK: tl.constexpr):
    """Walk the kept weights in token order until their sum passes `share`."""
    found = tl.zeros([], tl.int32)
    rest = share
    for start in range(0, vocabulary, BLOCK):
        mass = tl.sum(_kept(weights, start, vocabulary, floor, BLOCK))
        is_reached = (mass > 0) & (share >= 0)
        found = tl.where(is_reached, start, found)
        rest = tl.where(is_reached, share, rest)
        share -= mass
    kept = _kept(weights, found, vocabulary, floor, BLOCK)
    tokens = found + tl.arange(0, BLOCK)
    last = tl.max(tl.where(kept > 0, tokens, 0))  # rounding can leave `rest` past the end
    return tl.min(tl.where((kept > 0) & (tl.cumsum(kept) > rest), tokens, last))


@triton.jit
def _kept(weights, start, size, floor, BLOCK: tl.constexpr):
    """A block of weights, with 0 for those below `floor`."""
    places = start + tl.arange(0, BLOCK)
    block = tl.load(weights + places, places < size, 0.0)
    return tl.where(block >= floor, block, 0.0)
