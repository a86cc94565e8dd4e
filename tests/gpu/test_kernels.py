"""Each Triton kernel and its reference, against attention and products in float64."""

import pytest
import torch

from serve_app.arithmetic import ceil_div
from serve_app.backends.torch.cache import lay_out
from serve_app.engine.batch import Batch, Chunk
from serve_app.engine.cache_spec import NO_WINDOW, AttentionShape, CacheSpec
from serve_app.kernels import reference
from serve_app.types import Job, SamplingParams
from tests.gpu.hardware import BOUNDS, DEVICE, DTYPES, HAS_CUDA, worst_row_error

cuda = pytest.importorskip("serve_app.kernels.cuda")

HEADS = {"grouped": (4, 2, 32), "multi-query": (20, 1, 16), "odd": (3, 1, 24), "plain": (2, 2, 8)}
if HAS_CUDA:
    HEADS |= {"llama-8b": (32, 8, 128), "bigcode-15b": (48, 1, 128)}
STEPS = {"decode": [(0, 1), (16, 1), (130, 1)], "prefill": [(45, 1), (0, 3), (29, 37)]}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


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
def test_kv_write_and_attention(heads, step, dtype, window, monkeypatch):
    check_attention(heads, step, dtype, window, monkeypatch)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("cap", "sinks"),
    [(1.5, None), (0.0, torch.tensor([-2.0, 0.0, 1.0, 6.0]))],
    ids=["cap", "sinks"],
)
def test_attention_with_a_soft_cap_or_sinks(cap, sinks, step, monkeypatch):
    check_attention("grouped", step, DTYPES[0], 40, monkeypatch, cap, sinks)


def check_attention(heads, step, dtype, window, monkeypatch, cap=0.0, sinks=None):
    shape = AttentionShape(*HEADS[heads])
    if not HAS_CUDA:  # the interpreter runs programs one by one
        monkeypatch.setattr(cuda.attention, "_ENOUGH_PROGRAMS", 12)
    # NaN wherever nothing was written, so that reading too far shows.
    cache = torch.full((2, 30, 16, *shape[1:]), torch.nan, dtype=dtype)
    after, free = cache.clone(), torch.randperm(30).tolist()
    batch, new, want = [], [], []
    for start, count in STEPS[step]:
        blocks = [free.pop() for _ in range(0, start + count, 16)]
        query = torch.randn(count, shape.heads, shape.head_dim).to(dtype)
        pairs = torch.randn(2, start + count, *shape[1:]).to(dtype)
        for position in range(start + count):
            for filled in (cache, after) if position < start else (after,):
                filled[:, blocks[position // 16], position % 16] = pairs[:, position]
        batch.append(Chunk([0] * count, start, blocks, 1, Job([0], SamplingParams())))
        new.append((query, *pairs[:, start:]))
        want.append(dense_attention(query, *pairs, 0.2, window, cap, sinks))
    # Heads first in memory, as transformers may hand them over.
    query, key, value = (
        torch.cat(parts).to(DEVICE).transpose(0, 1).contiguous().transpose(0, 1)
        for parts in zip(*new, strict=True)
    )
    layout = lay_out(Batch.pack(batch), CacheSpec.paged([(shape, window)]), DEVICE)
    for kernels in (reference, cuda):
        written = cache.to(DEVICE, copy=True)
        kernels.write_kv(written, key, value, layout)
        torch.testing.assert_close(written.cpu(), after, rtol=0, atol=0, equal_nan=True)
        own_sinks = None if sinks is None else sinks.to(DEVICE)
        got = kernels.attend(query, written, layout, 0.2, window, cap, own_sinks)
        assert worst_row_error(got, torch.cat(want)) < BOUNDS[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_encoders_attention_sees_each_whole_text_and_no_other(dtype, monkeypatch):
    if not HAS_CUDA:
        monkeypatch.setattr(cuda.attention, "_ENOUGH_PROGRAMS", 24)
    shape = AttentionShape(2, 2, 24)
    lengths = [70, 1, 17]
    tables = [[4, 0, 7, 2, 9], [5], [8, 1]]
    job = Job([0], SamplingParams())
    chunks = [Chunk([0] * n, 0, table, n, job) for n, table in zip(lengths, tables, strict=True)]
    layout = lay_out(Batch.pack(chunks), CacheSpec.of_encoder(shape), DEVICE)
    qkv = torch.randn(3, sum(lengths), *shape[1:]).to(dtype)
    texts = qkv.double().transpose(1, 2).split(lengths, 2)
    attention = torch.nn.functional.scaled_dot_product_attention
    want = torch.cat([attention(*text, scale=0.2) for text in texts], 1).transpose(0, 1)
    query, key, value = qkv.to(DEVICE)
    for kernels in (reference, cuda):
        cache = torch.full((2, 10, 16, *shape[1:]), torch.nan, dtype=dtype, device=DEVICE)
        kernels.write_kv(cache, key, value, layout)
        got = kernels.attend(query, cache, layout, 0.2, NO_WINDOW)
        assert worst_row_error(got, want) < BOUNDS[dtype]


MATRICES = [(96, 70, 32, False), (352, 24, 128, True), (288, 8, 512, True), (640, 16, 64, False)]
if HAS_CUDA:
    MATRICES.append((14336, 4096, 128, True))


@pytest.mark.parametrize(("rows", "dtype"), [(2, DTYPES[0]), (1, DTYPES[-1]), (70, DTYPES[-1])])
@pytest.mark.parametrize(("columns", "outputs", "group", "act_order"), MATRICES)
@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_product(bits, columns, outputs, group, act_order, rows, dtype, monkeypatch):
    if not HAS_CUDA:
        monkeypatch.setattr(reference, "_PIECE", 4096)
    codes = torch.randint(2**bits, (columns, outputs), device=DEVICE)
    groups = torch.arange(columns, device=DEVICE) // group
    zeros = torch.randint(2**bits, (ceil_div(columns, group), outputs), device=DEVICE)
    scales = (torch.rand(zeros.shape, device=DEVICE) / 2**bits).half()
    order = torch.randperm(columns, device=DEVICE) if act_order else None
    x, bias = (torch.randn(n, device=DEVICE).to(dtype) for n in ((rows, columns), outputs))
    matrix = (codes - zeros[groups]) * scales[groups].double()
    want = (x[:, order] if act_order else x).double() @ matrix + bias
    words = sum(codes[i :: 32 // bits] << i * bits for i in range(32 // bits)).int()
    weight = reference.PackedWeight(words, scales, zeros.byte(), order, bits, group)
    for kernels in (reference, cuda):
        assert worst_row_error(kernels.multiply(x, weight, bias), want) < BOUNDS[dtype]
        assert kernels.multiply(x[:0], weight, bias).shape == (0, outputs)
