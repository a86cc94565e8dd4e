"""The KV write and attention, as Triton kernels and as references, against float64."""

import numpy as np
import pytest
import torch

from serve_app.backends.torch import work_list
from serve_app.backends.torch.kernels import Kernels, triton_kernels
from serve_app.backends.torch.layout import StepFormat
from serve_app.engine.batch import Batch, Chunk
from serve_app.engine.cache_spec import NO_WINDOW, AttentionShape, CacheSpec
from serve_app.kernels.reference import Heads
from tests.gpu.hardware import BOUNDS, DEVICE, DTYPES, HAS_CUDA, HAS_FLOAT8, worst_row_error
from tests.gpu.steps import JOB, inputs_for, layout_for

pytest.importorskip("triton")

HEADS = {"grouped": (4, 2, 32), "multi-query": (20, 1, 16), "odd": (3, 1, 24), "plain": (2, 2, 8)}
if HAS_CUDA:
    HEADS |= {"llama-8b": (32, 8, 128), "bigcode-15b": (48, 1, 128), "gemma": (8, 4, 256)}
STEPS = {"decode": [(0, 1), (16, 1), (130, 1)], "prefill": [(45, 1), (0, 3), (99, 19)]}
TOO_MANY_RUNS_TO_CUT = [("multi-query", "prefill")]  # for the interpreter's few programs


@pytest.fixture(autouse=True)
def _short_parts(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(work_list, "_SHORTEST_PART", 16)
    monkeypatch.setattr(work_list, "_ENOUGH_PROGRAMS", 512 if HAS_CUDA else 10)


def dense_attention(query, key, value, scale, window, cap=0.0, sinks=None):
    key, value = (
        t.double().repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value)
    )
    visible = torch.ones(len(key), len(key)).tril().triu(1 - min(window, len(key)))[-len(query) :]
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * scale
    scores = (cap * (scores / cap).tanh() if cap else scores) + visible.log()
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)], value)


@pytest.mark.parametrize(
    ("dtype", "window"), [(DTYPES[0], 20), *((d, NO_WINDOW) for d in DTYPES[1:])]
)
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("heads", HEADS)
def test_kv_write_and_attention(heads, step, dtype, window):
    check_attention(heads, step, dtype, window)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("cap", "sinks"),
    [(1.5, None), (0.0, torch.tensor([-2.0, 0.0, 1.0, 6.0]))],
    ids=["cap", "sinks"],
)
def test_attention_with_a_soft_cap_or_sinks(cap, sinks, step):
    check_attention("grouped", step, DTYPES[0], 100, cap, sinks)


@pytest.mark.skipif(not HAS_FLOAT8, reason="this GPU has no FP8")
def test_a_cache_of_fp8():
    check_attention("grouped", "decode", DTYPES[-1], NO_WINDOW, stored=torch.float8_e4m3fn)


def check_attention(heads, step, dtype, window, cap=0.0, sinks=None, stored=None):
    shape = AttentionShape(*HEADS[heads])
    stored = stored or dtype
    # NaN wherever nothing was written or the window has passed, so that reading too far shows.
    before = torch.full((2, 30, 16, *shape[1:]), torch.nan)
    after = before.clone()
    free = torch.randperm(30).tolist()
    chunks, projections, want = [], [], []
    for start, count in STEPS[step]:
        blocks = [free.pop() for _ in range(0, start + count, 16)]
        query = torch.randn(count, shape.heads, shape.head_dim).to(dtype)
        pairs = torch.randn(2, start + count, *shape[1:]).to(stored).float()
        for position in range(max(0, start + 1 - window) // 16 * 16, start + count):
            for filled in (before, after) if position < start else (after,):
                filled[:, blocks[position // 16], position % 16] = pairs[:, position]
        chunks.append(Chunk([0] * count, start, blocks, 1, JOB))
        projections.append(torch.cat([query, *pairs[:, start:].to(dtype)], 1).flatten(1))
        want.append(dense_attention(query, *pairs, 0.2, window, cap, sinks))
    qkv = torch.cat(projections).to(DEVICE)
    layout = layout_for(chunks, CacheSpec.paged([(shape, window)]), step == "decode")
    assert layout.work.splits[0] == 0 or window == 20 or (heads, step) in TOO_MANY_RUNS_TO_CUT
    own_sinks = None if sinks is None else sinks.to(DEVICE)
    for kernels in (Kernels(), triton_kernels()):
        cache = before.to(DEVICE, stored, copy=True)
        query = kernels.rotary(qkv, Heads(shape.heads), cache, layout)
        torch.testing.assert_close(cache.float().cpu(), after, rtol=0, atol=0, equal_nan=True)
        got = kernels.attention(query, cache, layout, 0.2, window, cap, own_sinks)
        assert worst_row_error(got, torch.cat(want)) < BOUNDS[dtype]


def test_padding_writes_no_block_and_attends_to_nothing():
    shape = AttentionShape(2, 1, 16)
    spec = CacheSpec.paged([(shape, NO_WINDOW)])
    batch = Batch.pack([Chunk([0, 0], 0, [1], 1, JOB)])
    step_format = StepFormat(spec, 24, 1, mostly_decodes=True)
    inputs = inputs_for(spec)
    inputs.send(batch, step_format.pack(batch, inputs.table_rows(batch)))
    layout = step_format.layout(inputs, 1, has_adapters=False)
    qkv = torch.randn(24, 64, device=DEVICE)
    for kernels in (Kernels(), triton_kernels()):
        cache = torch.full((2, 3, 16, 1, 16), torch.nan, device=DEVICE)
        query = kernels.rotary(qkv, Heads(2), cache, layout)
        written = ~cache[0, :-1, :, 0, 0].isnan()  # the last block is spare
        assert written.nonzero().tolist() == [[1, 0], [1, 1]]
    got = kernels.attention(query, cache, layout, 0.2, NO_WINDOW)
    assert got[0].tolist() == [qkv[0, 48:].tolist()] * 2
    assert not got[2:].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_encoders_attention_sees_each_whole_text_and_no_other(dtype):
    shape = AttentionShape(2, 2, 24)
    lengths = [70, 1, 17]
    tables = [[4, 0, 7, 2, 9], [5], [8, 1]]
    chunks = [Chunk([0] * n, 0, table, n, JOB) for n, table in zip(lengths, tables, strict=True)]
    layout = layout_for(chunks, CacheSpec.of_encoder(shape))
    qkv = torch.randn(sum(lengths), 3, *shape[1:]).to(dtype)
    texts = qkv.double().permute(1, 2, 0, 3).split(lengths, 2)
    attention = torch.nn.functional.scaled_dot_product_attention
    want = torch.cat([attention(*text, scale=0.2) for text in texts], 1).transpose(0, 1)
    for kernels in (Kernels(), triton_kernels()):
        cache = torch.full((2, 10, 16, *shape[1:]), torch.nan, dtype=dtype, device=DEVICE)
        query = kernels.rotary(qkv.flatten(1).to(DEVICE), Heads(2), cache, layout)
        got = kernels.attention(query, cache, layout, 0.2, NO_WINDOW)
        assert worst_row_error(got, want) < BOUNDS[dtype]


@pytest.mark.parametrize("seed", range(20))
def test_a_work_list_fits_its_room_and_covers_each_token_once(seed, monkeypatch):
    monkeypatch.undo()
    random = np.random.default_rng(seed)
    spec = CacheSpec.paged([(AttentionShape(32, int(random.choice([1, 8, 32])), 128), NO_WINDOW)])
    counts = random.choice([1, 1, 1, 5, 17, 130], random.integers(1, 40))
    starts = (2 ** random.uniform(0, 17, len(counts))).astype(int)
    offsets = np.concatenate([np.arange(count) for count in counts])
    room = work_list.WorkRoom.of(spec, len(offsets), len(counts), bool(seed % 2))
    items, splits = room.plan(offsets, starts.repeat(counts) + offsets + 1)
    assert len(items) <= room.items
    assert len(splits) <= room.splits
    first, count, part, parts = items.T
    assert not (parts[room.max_parts :] > 1).any()  # their results would leave the scratch
    assert splits.tolist() == np.flatnonzero((part == 0) & (parts > 1)).tolist()
    assert part.tolist() == [index for n in parts[part == 0] for index in range(n)]
    runs = [
        offsets[a : a + n] for a, n in sorted(zip(first[part == 0], count[part == 0], strict=True))
    ]
    assert np.concatenate(runs).tolist() == offsets.tolist()
    assert all(len(run) <= room.run_tokens and (np.diff(run) == 1).all() for run in runs)


def test_one_long_context_in_a_large_batch_is_shared_among_programs(monkeypatch):
    monkeypatch.undo()
    spec = CacheSpec.paged([(AttentionShape(32, 8, 128), NO_WINDOW)])
    lengths = np.array([1000] * 127 + [32_000])
    room = work_list.WorkRoom.of(spec, 128, 128, mostly_decodes=True)
    items, _ = room.plan(np.zeros(128, int), lengths)
    assert (lengths[items[:, 0]] / items[:, 3]).max() < 3000
