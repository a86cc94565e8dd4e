"""Whole models through the GPU path, against transformers."""

import copy
import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

from benchmarks import gpu as benchmark
from benchmarks.random_models import gpu_engine, random_model, save_model
from serve_app.backends.torch.checks import probe_chunk
from serve_app.backends.torch.devices import CudaGpus, forbidding_waits
from serve_app.backends.torch.graphs import StepGraphs
from serve_app.backends.torch.product_checks import use_product_kernels
from serve_app.backends.torch.weights import buffer_bytes
from serve_app.engine.batch import Batch, Chunk
from serve_app.errors import SetupError
from serve_app.kernels import reference
from serve_app.types import Job, SamplingParams
from tests.gpu.hardware import DEVICE, HALF, HAS_CUDA, HAS_FLOAT8, CpuAsGpus, worst_row_error
from tests.support.fake_runner import Knowing
from tests.support.families import LAYOUTS

attention = pytest.importorskip("serve_app.kernels.cuda.attention")
products = pytest.importorskip("serve_app.kernels.cuda.products")

GPTQ = Path(__file__).parents[1] / "data" / "gptq"
PROMPTS = [np.random.default_rng(n).integers(3, 331, n).tolist() for n in (30, 2, 15)]
GPUS = CudaGpus if HAS_CUDA else CpuAsGpus
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs a CUDA GPU")

pytestmark = pytest.mark.slow  # without a GPU, whole models go through Triton's interpreter


@pytest.fixture
def tiny(tmp_path):
    """A float32 model of one layer, saved in `tmp_path`."""
    model = random_model(
        "llama-tiny", torch.float32, DEVICE, initializer_range=0.1, num_hidden_layers=1
    )
    save_model(model, tmp_path)
    return model


@pytest.fixture
def replays(monkeypatch):
    """The number of rows in each step that ran as a graph."""
    rows, run_graph = [], StepGraphs.run

    def counting(graphs, batch):
        rows.append(len(batch.tokens))
        return run_graph(graphs, batch)

    monkeypatch.setattr(StepGraphs, "run", counting)
    return rows


def slow_paths(engine):
    return {name for name, state in engine.runner.fast_paths.items() if state != "on"}


def run(engine, steps=4, adapters=(None, None, None)):
    """Greedy answers to all prompts at once, with every token scored."""
    sampling = SamplingParams(max_tokens=steps, temperature=0, logprobs=0, score_prompt=True)
    jobs = (Job(p, sampling, adapter=a) for p, a in zip(PROMPTS, adapters, strict=True))
    sequences = [engine.add(job) for job in jobs]
    while not engine.idle:
        engine.step()
    return [sequence.report() for sequence in sequences]


def check_answer(model, prompt, answer, bound=1e-3):
    """Near-ties may go either way, so each token must be within `bound` of transformers' best."""
    ids = torch.tensor([prompt + answer.tokens], device=model.device)
    logprobs = model(ids, use_cache=False).logits[0, :-1].float().log_softmax(1)
    want = logprobs.gather(1, ids[0, 1:, None])[:, 0]
    got = [score.logprob for score in answer.prompt_scores + answer.scores]
    assert answer.finish_reason == "length"
    assert got == pytest.approx(want.tolist(), abs=bound)
    assert (logprobs.max(1).values - want)[len(prompt) - 1 :].max() <= bound


def check_answers(model, engine, bound=1e-3):
    for prompt, answer in zip(PROMPTS, run(engine), strict=True):
        check_answer(model, prompt, answer, bound)


# Real layers, but two of them. The bounds are in nats, where the logits spread over about 1.3.
REAL = [("llama-8b", False), ("llama-8b", True), ("bigcode-15b", True)]
CASES = [
    ("llama-tiny", False, torch.float32, 1e-3, "fused-gpu"),
    ("bigcode-tiny", True, torch.float16, 1e-2, "fused-gpu"),
    ("bigcode-tiny", True, torch.float16, 1e-2, "paged"),
]
if HAS_CUDA:
    CASES += [(*real, HALF, 0.25, runner) for real in REAL for runner in ("fused-gpu", "paged")]


@pytest.mark.parametrize(("shape", "four_bits", "dtype", "bound", "runner"), CASES)
def test_generation_through_kernels_and_graphs(
    shape, four_bits, dtype, bound, runner, tmp_path, caplog, replays
):
    model = random_model(shape, dtype, DEVICE, num_hidden_layers=2)
    save_model(model, tmp_path, four_bits)
    engine = gpu_engine(tmp_path, runner=runner, max_batch=4, kv_cache_gb=0.01)
    assert slow_paths(engine) == set(), caplog.text
    assert {"attention", "rotary", "graphs", "sampler"} <= engine.runner.fast_paths.keys()
    assert engine.runner.fast_paths.is_on("quantized_products") == four_bits
    speculator, engine.speculator = engine.speculator, None
    replays.clear()
    check_answers(model.float(), engine, bound)
    # transformers' graphs hold the head, and so may have no room for the logits of whole prompts.
    assert replays == [47, 3, 3, 3] or (runner, replays) == ("paged", [3, 3, 3])
    engine.speculator = speculator
    if dtype == torch.float32:  # here, since loading takes the interpreter long
        check_drafts_in_a_graph_with_one_wait(model, engine, replays)


def check_drafts_in_a_graph_with_one_wait(model, engine, replays):
    prompt = PROMPTS[2][:14]  # so that the draft crosses into another block
    want = model.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=5, do_sample=False)
    engine.speculator.drafter = Knowing([want[0].tolist()], wrong_at={17})
    sequence = engine.add(Job(prompt, SamplingParams(5, temperature=0, logprobs=0)))
    engine.num_draft_tokens = engine.num_accepted_tokens = 0
    while not sequence.num_generated_tokens:
        engine.step()
    replays.clear()
    with HostReads() as reads:
        engine.step()
    while not engine.idle:
        engine.step()
    assert (reads.seen, engine.num_draft_tokens, engine.num_accepted_tokens) == (
        [] if HAS_CUDA else ["cpu"],
        3,
        2,
    )
    assert replays == [4, 1]
    logprobs = model(want).logits[0, 13:-1].log_softmax(1).max(1).values
    assert sequence.tokens.tolist() == want[0].tolist()
    got = [score.logprob for score in sequence.progress.scores]
    assert got == pytest.approx(logprobs.tolist(), abs=1e-3)


# Soft caps; a prompt that outgrows LongRoPE's short context; sinks and experts; linear attention.
@pytest.mark.parametrize("family", ["gemma2", "phi3", "gpt_oss", "qwen3_5_text"])
def test_each_kind_of_layer_on_the_fast_paths(family, tmp_path, caplog):
    sizes = {"vocab_size": 331, "hidden_size": 64, "intermediate_size": 64, "pad_token_id": 0}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = copy.deepcopy(LAYOUTS[family]) | {"max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | settings)
    config.initializer_range = 0.1
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().save_pretrained(tmp_path)
    engine = gpu_engine(tmp_path, max_batch=2, kv_cache_gb=0.01)
    assert slow_paths(engine) == set(), caplog.text
    assert engine.runner.fast_paths.is_on("graphs")
    for prompt, answer in zip(PROMPTS, run(engine), strict=True):
        tokens = prompt + answer.tokens
        for length, score in enumerate(answer.scores, len(prompt)):
            logits = model(torch.tensor([tokens[:length]]), use_cache=False).logits[0, -1]
            assert score.logprob == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-3)


def test_a_draft_model_shares_the_gpu(tiny, tmp_path, use_gpus):
    if not HAS_CUDA:
        use_gpus(CpuAsGpus(has_triton=False))
    engine = gpu_engine(tmp_path, draft=str(tmp_path))
    drafter = engine.speculator.drafter
    drafter.cost = 0.1  # as if it were a tenth of the size
    assert drafter.runner.block_count == 16384 // 16 < engine.runner.block_count
    for prompt, answer in zip(PROMPTS, run(engine, 8), strict=True):
        check_answer(tiny, prompt, answer)
    assert engine.num_accepted_tokens > 3


def test_an_act_order_checkpoint_with_a_short_group_gives_its_tools_logits(use_gpus, caplog):
    if not HAS_CUDA:
        use_gpus(CpuAsGpus(has_triton=False))  # to spare the interpreter the steps of a load
    folder = GPTQ / "llama-4bit-g128-act-short-group"
    runner = gpu_engine(folder, dtype="float32", max_batch=1, kv_cache_gb=0.01).runner
    gpus = GPUS(1)
    use_product_kernels(runner.backend.weights.modules, gpus)
    assert gpus.fast_paths == {"quantized_products": "on"}, caplog.text
    expected = load_file(folder / "expected.safetensors")
    tokens = expected["input_ids"][0, :20].tolist()
    got = runner.forward(Batch.pack([Chunk(tokens, 0, [2, 0], 20, Job(tokens, SamplingParams()))]))
    assert worst_row_error(got, expected["logits"][0, :20]) < 1e-4


@pytest.mark.parametrize("runner", ["fused-gpu", "paged", "generic"])
def test_the_reference_alone_as_on_a_mac(runner, tiny, tmp_path, use_gpus):
    use_gpus(CpuAsGpus(has_triton=False))
    engine = gpu_engine(tmp_path, runner=runner)
    assert engine.runner.fast_paths == {}
    check_answers(tiny, engine)


def test_a_tied_head_stays_one_parameter(use_gpus):
    use_gpus(CpuAsGpus(has_triton=False))
    model = gpu_engine(GPTQ / "bigcode-4bit-g128", runner="paged").runner.model
    assert model.lm_head.weight is model.transformer.wte.weight
    weights = gpu_engine(GPTQ / "bigcode-4bit-g128").runner.backend.weights
    assert weights.head is weights.embedding


def test_bfloat16_becomes_float16_on_a_t4(tiny, tmp_path, use_gpus):
    use_gpus(CpuAsGpus(has_triton=False, has_bfloat16=False))
    native = gpu_engine(tmp_path, dtype="bfloat16").runner.backend
    assert {tensor.dtype for tensor in native.weights.modules.buffers()} == {torch.float16}
    assert (
        gpu_engine(tmp_path, dtype="bfloat16", runner="paged").runner.model.dtype == torch.float16
    )


@pytest.mark.parametrize(("quantize", "bound"), [("int8", 0.02), ("int4", 0.25)])
def test_weights_can_be_quantized_at_load(quantize, bound, tmp_path, use_gpus):
    if not HAS_CUDA:
        use_gpus(CpuAsGpus(has_triton=False))
    sizes = {"hidden_size": 120, "intermediate_size": 77, "head_dim": 20, "attention_bias": True}
    model = random_model("llama-tiny", torch.float32, DEVICE, **sizes)
    save_model(model, tmp_path)
    runner = gpu_engine(tmp_path, quantize=quantize, kv_cache_gb=0.01).runner
    stored = sum(weight.nbytes for weight in model.parameters())
    assert buffer_bytes(runner.backend.weights.modules) < 0.6 * stored
    got = runner.forward(Batch.pack([probe_chunk(PROMPTS[2])]))
    want = model(torch.tensor([PROMPTS[2]], device=DEVICE)).logits[0]
    assert 0 < worst_row_error(got, want) < bound


@pytest.mark.skipif(not HAS_FLOAT8, reason="needs FP8")
def test_weights_and_cache_of_fp8(tmp_path, use_gpus, caplog):
    if not HAS_CUDA:
        use_gpus(CpuAsGpus(has_float8=True))
    model = random_model("llama-tiny", HALF, DEVICE, num_hidden_layers=1)
    save_model(model, tmp_path)
    settings = {"quantize": "fp8", "kv_cache_dtype": "fp8", "max_batch": 1, "kv_cache_gb": 0.01}
    engine = gpu_engine(tmp_path, **settings)
    assert slow_paths(engine) == set(), caplog.text
    assert engine.runner.fast_paths.is_on("float8_products")
    backend = engine.runner.backend
    layer = sum(weight.nbytes for weight in model.model.layers.parameters())
    assert sum(map(buffer_bytes, backend.weights.linears.values())) < 0.53 * layer
    assert backend.executor.cache.layers[0].dtype == torch.float8_e4m3fn
    got = engine.runner.forward(Batch.pack([probe_chunk(PROMPTS[2])]))
    want = model.float()(torch.tensor([PROMPTS[2]], device=DEVICE)).logits[0]
    assert 0.005 < worst_row_error(got, want) < 0.1


@pytest.mark.parametrize(("runner", "graphed"), [("fused-gpu", [47, 3]), ("paged", [])])
def test_rows_with_and_without_adapters_share_a_batch(runner, graphed, tiny, tmp_path, replays):
    peft = pytest.importorskip("peft")
    lora = partial(peft.LoraConfig, init_lora_weights=False)
    adapted = peft.get_peft_model(tiny, lora(target_modules=["v_proj"]), "a").eval()
    adapted.add_adapter("b", lora(target_modules=["q_proj", "v_proj", "down_proj"], r=20))
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    adapters = {name: str(tmp_path / name) for name in "ab"}
    engine = gpu_engine(tmp_path, runner=runner, adapters=adapters, max_batch=3, kv_cache_gb=0.01)
    replays.clear()
    first, second, plain = run(engine, 2, ["b", "a", None])
    assert (replays, slow_paths(engine)) == (graphed, set())
    check_answer(adapted, PROMPTS[1], second)
    adapted.set_adapter("b")
    check_answer(adapted, PROMPTS[0], first)
    with adapted.disable_adapter():
        check_answer(adapted, PROMPTS[2], plain)


def test_wrong_kernels_are_logged_and_not_used(tmp_path, monkeypatch, caplog):
    def refuse(*args):
        raise RuntimeError("out of resource: shared memory")

    model = random_model("llama-tiny", torch.float32, DEVICE, num_hidden_layers=1)
    save_model(model, tmp_path, four_bits=True)
    attend = attention.attend
    monkeypatch.setattr(attention, "attend", lambda *args: attend(*args) * 1.01)
    monkeypatch.setattr(products, "multiply", refuse)
    engine = gpu_engine(tmp_path, kv_cache_gb=0.01, allow_slow_attention=True)
    assert slow_paths(engine) == {"attention", "quantized_products", "graphs"}
    assert "attention: ArithmeticError: it differs from the reference by 0.01" in caplog.text
    assert "quantized_products: RuntimeError: out of resource: shared memory" in caplog.text
    check_answers(model, engine)


def test_attention_that_is_wrong_only_inside_the_model_fails_the_start(tiny, tmp_path, monkeypatch):
    def attend(query, *rest):
        return reference.attend(query, *rest) * (2 if len(query) == 11 else 1)  # as in the probe

    monkeypatch.setattr(attention, "attend", attend)
    with pytest.raises(
        SetupError, match=r"attention kernel failed .* 'allow_slow_attention: true'"
    ):
        gpu_engine(tmp_path, kv_cache_gb=0.01)


def test_graphs_that_ignore_their_inputs_are_not_used(tiny, tmp_path, monkeypatch, caplog):
    def capture_with_inputs_baked_in(gpus, work, device):
        work()
        [result] = work.func.__self__.outputs
        captured = result.clone()
        return lambda: result.copy_(captured)

    monkeypatch.setattr(GPUS, "capture", capture_with_inputs_baked_in)
    engine = gpu_engine(tmp_path, max_batch=1, kv_cache_gb=0.01)
    assert slow_paths(engine) == {"graphs"}
    assert "in place of graphs: ArithmeticError" in caplog.text


def test_a_model_that_is_split_by_layers_has_a_graph_for_each_stage(tmp_path, use_gpus, replays):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two CUDA GPUs")
    if not HAS_CUDA:
        use_gpus(CpuAsGpus(2, ["cpu:0", "cpu:1"]))
    model = random_model("llama-tiny", torch.float32, DEVICE, initializer_range=0.1)
    save_model(model, tmp_path)
    engine = gpu_engine(tmp_path, gpu_share=2, speculate=False, max_batch=3, kv_cache_gb=0.01)
    executor = engine.runner.backend.executor
    assert [device.index for device in executor.cache.devices] == [0, 1]
    assert [len(stages) for stages in executor.graphs._replays[False].values()][:2] == [2, 2]
    replays.clear()
    check_answers(model, engine)
    assert replays == [47, 3, 3, 3]


class HostReads(TorchFunctionMode):
    NAMES = ("cpu", "item", "tolist", "nonzero", "unique", "__bool__", "__int__", "__float__")

    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


def test_the_host_waits_once_a_step(tiny, tmp_path):
    engine = gpu_engine(tmp_path, max_batch=2, kv_cache_gb=0.01)
    engine.add(Job(PROMPTS[1], SamplingParams(top_p=0.9, logprobs=2, score_prompt=True)))
    engine.add(Job(PROMPTS[1], SamplingParams(repetition_penalty=1.1, logit_bias={3: 1.0})))
    engine.speculator = None
    for waits in ([], ["cpu"], ["cpu"]):  # for the step before, once this one is launched
        with HostReads() as reads:
            engine.step()
        assert reads.seen == ([] if HAS_CUDA else waits)
    if HAS_CUDA:
        with forbidding_waits():  # which lets it wait for an event
            engine.step()


def test_torchs_out_of_memory_error_is_survived(tiny, tmp_path, use_gpus):
    def allow_eight_tokens(module, args):
        if args[0].shape[-2] > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")

    use_gpus(CpuAsGpus(has_triton=False))
    engine = gpu_engine(tmp_path)
    engine.runner.backend.weights.modules[-1][0].register_forward_pre_hook(allow_eight_tokens)
    check_answers(tiny, engine)
    for runner in ("paged", "generic"):
        engine = gpu_engine(tmp_path, runner=runner)
        engine.runner.model.model.layers[0].mlp.register_forward_pre_hook(allow_eight_tokens)
        check_answers(tiny, engine)


def test_weights_beyond_the_share_fail_the_start(tiny, tmp_path, use_gpus):
    use_gpus(CpuAsGpus(share=0.5))
    with pytest.raises(SetupError, match=r"'gpu: 0\.5' has room .* at least 'gpu: 0\.95'"):
        gpu_engine(tmp_path)


def test_the_benchmark_reports_each_load(use_gpus):
    if not HAS_CUDA:
        use_gpus(CpuAsGpus(has_triton=False))
    rate = benchmark.copy_bandwidth(DEVICE.type, 1 << 20)
    loads = [benchmark.Load(1, 20, steps=8), benchmark.Load(3, 9, answer=4, steps=8)]
    records = benchmark.report(["llama-tiny:4bit"], loads, DEVICE.type, rate, deadline=math.inf)
    model, steady, arriving = json.loads(json.dumps(list(records)))
    assert model.keys() == {"model", "load_s", "fast_paths"}
    assert (steady["streams"], arriving["streams"], arriving["answer"]) == (1, 3, 4)
    assert min(steady["tokens_per_s"], arriving["tokens_per_s"], *steady["kernel_us"].values()) > 0
    assert steady["generate_tokens_per_s"] is not None


@needs_cuda
def test_a_share_is_filled_and_cannot_be_exceeded(tiny, tmp_path):
    total = torch.cuda.get_device_properties(0).total_memory
    engine = gpu_engine(tmp_path, gpu_share=0.4)
    check_answers(tiny, engine)
    assert 0.3 * total < torch.cuda.memory_reserved() < 0.4 * total
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(total // 5, dtype=torch.uint8, device=DEVICE)
