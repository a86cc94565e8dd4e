"""What is planned without the weights, against what a replica then does."""

import json

import pytest
import torch
import transformers

from benchmarks.random_models import SHAPES
from serve_app import plan as planning
from serve_app.assemble import load_engine
from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.errors import SetupError
from serve_app.plan import Machine, plan_model
from serve_app.planning.gpu_memory import GIB
from serve_app.planning.gpus import Cluster, assign_gpus
from serve_app.runners.registry import runner_name
from serve_app.weights.tensors import Header
from tests.support.models import GPTQ, spec_for, tiny_model

ROOMY = Machine(free_memory=100 * GIB)


def names(plan):
    return [runner_name(path) for path in plan.runners]


@pytest.mark.parametrize(
    "setting", [{}, {"quantize": "int4"}, {"quantize": "int8"}, {"dtype": "float32"}]
)
def test_the_planned_size_is_what_a_replica_holds(smollm, setting):
    spec = spec_for(smollm, **setting)
    held = load_engine(spec).runner.backend.weights.nbytes
    assert plan_model(spec, ROOMY).weight_bytes == pytest.approx(held, rel=0.01)
    assert plan_model(spec, Machine(int(1.02 * held))).fits is True
    assert plan_model(spec, Machine(int(0.98 * held))).fits is False


@pytest.mark.parametrize("name", ["llama-4bit-g32-act-asym-v2", "llama-8bit-g32-asym"])
def test_so_it_is_for_gptq(name):
    spec = spec_for(GPTQ[name])
    held = load_engine(spec).runner.backend.weights.nbytes
    assert plan_model(spec, ROOMY).weight_bytes == pytest.approx(held, rel=0.05)


@pytest.mark.parametrize(
    ("family", "settings", "planned"),
    [
        ("llama", {}, ["fused"]),
        ("llama", {"hidden_act": "gelu"}, ["paged", "generic"]),
        ("gpt2", {}, ["paged", "generic"]),
        ("bloom", {}, ["paged", "generic"]),
    ],
)
def test_a_replica_takes_a_planned_runner(family, settings, planned, tmp_path):
    tiny_model(tmp_path, family, **settings)
    spec = spec_for(tmp_path)
    assert names(plan_model(spec, ROOMY)) == planned
    assert load_engine(spec).runner.name in planned


def test_a_gpu_gets_the_torch_backend_and_is_refused_the_cpus(tmp_path):
    tiny_model(tmp_path)
    plan = plan_model(spec_for(tmp_path, gpu=1), ROOMY)
    assert (names(plan), plan.device, plan.fits) == (["fused-gpu"], "cuda", None)
    assert plan_model(spec_for(tmp_path, gpu=1), Machine(GIB, [24 * GIB])).fits is True
    with pytest.raises(SetupError, match=r"the fused runner cannot serve it: .* a CPU only"):
        plan_model(spec_for(tmp_path, gpu=1, runner="fused"), ROOMY)


def test_a_draft_and_further_replicas_need_room_too(tmp_path):
    parameters = sum(weight.numel() for weight in tiny_model(tmp_path).parameters())
    with_draft = spec_for(tmp_path, draft=str(tmp_path))
    assert plan_model(with_draft, ROOMY).weight_bytes == 2 * 4 * parameters
    unused_draft = spec_for(tmp_path, draft=str(tmp_path), speculate=False)
    assert plan_model(unused_draft, ROOMY).weight_bytes == 4 * parameters
    machine = Machine(5 * 4 * parameters)
    assert [plan_model(with_draft, machine, replicas).fits for replicas in (2, 3)] == [True, False]


def test_a_gpu_is_never_planned_more_than_it_will_hold(tmp_path):
    """Stored in float32 with a copy of its tied head, yet to be computed in 16 bits."""
    model = tiny_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    changes = {"dtype": "bfloat16", "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    held = sum(weight.nbytes for weight in model.model.to(torch.bfloat16).parameters())
    assert plan_model(spec_for(tmp_path, gpu=1), ROOMY).weight_bytes == held


@pytest.fixture
def llama_70b_gptq(tmp_path, monkeypatch):
    """The config and the headers of Llama 2 70B, in 4 bits with groups of 128."""
    transformers.AutoConfig.for_model(**SHAPES["llama-70b"]).save_pretrained(tmp_path)
    shapes = {"q": (8192, 8192), "k": (1024, 8192), "v": (1024, 8192), "o": (8192, 8192)}
    shapes |= {"gate": (28672, 8192), "up": (28672, 8192), "down": (8192, 28672)}
    headers = dict.fromkeys(["embed", "head"], Header.of_safetensors((32000, 8192), "F16"))
    for layer in range(80):
        for name, (outputs, inputs) in shapes.items():
            tensors = {
                "qweight": ((inputs // 8, outputs), "I32"),
                "qzeros": ((inputs // 128, outputs // 8), "I32"),
                "scales": ((inputs // 128, outputs), "F16"),
                "g_idx": ((inputs,), "I32"),
            }
            headers |= {
                f"{layer}.{name}.{k}": Header.of_safetensors(*v) for k, v in tensors.items()
            }
    monkeypatch.setattr(planning, "read_headers", lambda *_: headers)
    return tmp_path


@pytest.mark.parametrize(
    ("settings", "card_gib", "host_gib", "problem"),
    [
        ({"gpu": 2, "tensor_parallel": True}, 22, 16, None),
        ({"gpu": 4, "tensor_parallel": True}, 14.6, 16, None),
        ({"gpu": 2}, 22, 16, None),
        (
            {"gpu": 2, "tensor_parallel": True},
            14.6,
            16,
            "each of its 2 ranks has 17.3 GiB of weights, but a GPU has room for 12.8; it takes",
        ),
        (
            {"gpu": 4, "tensor_parallel": True},
            22,
            3,
            "loading it takes 3.9 GiB of the host's memory, but 3.0 are free",
        ),
        ({"gpu": 2, "runner": "paged"}, 22, 16, "takes 34.1 GiB of the host's memory, but 16.0"),
    ],
)
def test_llama_70b_in_4_bits(settings, card_gib, host_gib, problem, llama_70b_gptq):
    machine = Machine(host_gib * GIB, [int(card_gib * GIB)] * settings["gpu"])
    plan = plan_model(spec_for(llama_70b_gptq, **settings), machine)
    assert plan.weight_bytes == pytest.approx(36.7e9, rel=0.005)  # about its file's size
    assert plan.fits is (problem is None)
    assert (problem or "") in (plan.problem or "")


def test_transformers_needs_the_host_only_for_weights_that_it_converts(tmp_path):
    tiny_model(tmp_path, "gpt2", torch.bfloat16)
    no_room = Machine(0, [24 * GIB])
    assert plan_model(spec_for(tmp_path, gpu=1), no_room).fits is True
    for change in ({"dtype": "float16"}, {"quantize": "int8"}):
        assert "host's memory" in plan_model(spec_for(tmp_path, gpu=1, **change), no_room).problem


@pytest.mark.parametrize("key", ["quantize", "kv_cache_dtype"])
def test_fp8_is_refused_without_a_card_that_has_it(key, tmp_path):
    tiny_model(tmp_path)
    fp8 = {key: "fp8"}
    ada = Machine(GIB, [24 * GIB])
    assert plan_model(spec_for(tmp_path, gpu=1, **fp8), ada).fits is True
    for gpu, machine in ((1, ada._replace(has_float8=False)), (0, ada)):
        with pytest.raises(SetupError, match=f"^'{key}: fp8' needs an NVIDIA GPU of compute"):
            plan_model(spec_for(tmp_path, gpu=gpu, **fp8), machine)
    with pytest.raises(SetupError, match=f"only fused-gpu has '{key}: fp8'"):
        plan_model(spec_for(tmp_path, gpu=1, runner="generic", **fp8), ada)


def test_a_float32_checkpoint_has_16_bits_on_a_gpu_unless_it_asks(tmp_path):
    parameters = sum(weight.numel() for weight in tiny_model(tmp_path).parameters())
    for dtype, chosen, size in (("auto", "bfloat16", 2), ("float32", "float32", 4)):
        spec = spec_for(tmp_path, gpu=1, dtype=dtype)
        assert spec.engine_config.gpu_dtype("float32") == chosen
        assert plan_model(spec, ROOMY).weight_bytes == size * parameters


def test_a_mac_keeps_packed_weights_on_its_cpu_unless_it_is_told(tmp_path):
    def device(source, **settings):
        entry = ModelConfig(source=str(source), **settings)
        [settled] = assign_gpus([entry], Cluster(0, 0, is_mac=True))
        spec = describe(settled)
        assert spec.config.compute_device == spec.engine_config.device
        return spec.engine_config.device

    tiny_model(tmp_path)
    gptq = GPTQ["llama-8bit-g32-asym"]
    assert [device(tmp_path), device(tmp_path, quantize="int8"), device(gptq)] == [
        "mps",
        "cpu",
        "cpu",
    ]
    assert device(gptq, device="mps") == "mps"
