"""What is planned without the weights, against what a replica then does."""

import json

import pytest
import torch

from serve_app.assemble import load_engine
from serve_app.errors import SetupError
from serve_app.plan import Machine, plan_model
from serve_app.planning.gpu_memory import GIB
from serve_app.runners.registry import runner_name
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
    assert plan_model(spec_for(tmp_path, gpu=1), Machine(0, [24 * GIB])).fits is True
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
