import copy

import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from serve_app.errors import SetupError
from serve_app.runners.hf.base import TransformersRunner
from tests.support.models import (
    GPTQ,
    adapt,
    engine_for,
    finish,
    gptq_expected,
    greedy_reference,
    job,
    logits_in_chunks,
    relative_error,
    tiny_model,
    unpacking,
)

PROMPT = list(range(10, 50))


@pytest.mark.parametrize(
    ("family", "runner"),
    [
        ("llama", "fused"),
        ("llama", "fused-gpu"),
        ("llama", "paged"),
        ("gpt2", "paged"),
        ("bloom", "generic"),
    ],
)
def test_adapters_share_a_batch_and_match_peft(family, runner, tmp_path):
    # Sizes that the CPU kernels pad, so that modules do not lie where they do in torch.
    odd_sizes = {"intermediate_size": 77, "head_dim": 20} if family == "llama" else {}
    base = tiny_model(tmp_path, family, **odd_sizes)
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 20}}
    models = {
        None: base,
        "all": adapt(base, tmp_path / "all", r=20, lora_alpha=60, target_modules="all-linear"),
        "few": adapt(
            base,
            tmp_path / "few",
            r=4,
            lora_alpha=32,
            use_rslora=True,
            **patterns if family == "llama" else {},
        ),
    }
    engine = engine_for(
        tmp_path, runner=runner, adapters={n: str(tmp_path / n) for n in ("all", "few")}
    )
    order = ["all", None, "few", "all"]
    want = [greedy_reference(models[name], PROMPT, 10) for name in order]
    assert len({tuple(tokens) for tokens in want}) == 3
    for _ in range(2):  # the second time from the prefix cache, which must keep them apart
        answers = finish(engine, *(job(PROMPT, adapter=name, max_tokens=10) for name in order))
        assert [answer.tokens for answer in answers] == want
    logits = models["few"](torch.tensor([PROMPT])).logits[0].detach()
    assert relative_error(logits_in_chunks(engine.runner, PROMPT, adapter="few"), logits) < 1e-4


@pytest.mark.parametrize("runner", ["fused", "fused-gpu", "paged", "generic"])
def test_an_adapter_on_a_gptq_base(runner, tmp_path, monkeypatch):
    folder = GPTQ["llama-4bit-g32-act-asym-v2"]
    tokens, base_logits = gptq_expected(folder)
    with monkeypatch.context() as patch:  # a float model of the same weights, for PEFT
        patch.setattr(TransformersRunner, "_wrap", unpacking)
        packed = engine_for(folder, runner="generic").runner.model
    dense = transformers.LlamaForCausalLM(copy.deepcopy(packed.config)).eval()
    state = {name: torch.tensor(a) for name, a in load_file(folder / "model.safetensors").items()}
    state |= {f"{n}.weight": m.unpack() for n, m in packed.named_modules() if n.endswith("_proj")}
    dense.load_state_dict(state, strict=False)
    assert (
        relative_error(dense(torch.tensor([tokens])).logits[0].detach().numpy(), base_logits) < 1e-5
    )

    want = (
        adapt(dense, tmp_path, target_modules="all-linear")(torch.tensor([tokens]))
        .logits[0]
        .detach()
    )
    engine = engine_for(folder, runner=runner, adapters={"a": str(tmp_path)})
    assert relative_error(base_logits, want) > 0.3
    assert relative_error(logits_in_chunks(engine.runner, tokens, adapter="a"), want) < 0.03


@pytest.mark.parametrize("runner", ["fused", "fused-gpu"])
def test_an_adapter_that_was_made_for_the_model_without_its_head(runner, tmp_path):
    model = tiny_model(tmp_path)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(model.model, config).save_pretrained(tmp_path / "a")  # changes `model`
    engine = engine_for(tmp_path, runner=runner, adapters={"a": str(tmp_path / "a")})
    want = model(torch.tensor([PROMPT])).logits[0].detach()
    assert relative_error(logits_in_chunks(engine.runner, PROMPT), want) > 0.01
    assert relative_error(logits_in_chunks(engine.runner, PROMPT, adapter="a"), want) < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "is DoRA, not plain LoRA"),
        ({"init_lora_weights": "pissa"}, "is initialized by 'pissa', not plain LoRA"),
        ({"init_lora_weights": "olora"}, "is initialized by 'olora', not plain LoRA"),
        ({"modules_to_save": ["lm_head"]}, "also changes"),
    ],
)
def test_other_kinds_are_refused(settings, message, tmp_path):
    adapt(tiny_model(tmp_path), tmp_path / "a", **settings)
    with pytest.raises(SetupError, match=f"{message}.*merge it"):
        engine_for(tmp_path, adapters={"a": str(tmp_path / "a")})


@pytest.mark.parametrize("runner", ["fused", "fused-gpu", "paged"])
@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 3}])
def test_an_adapter_for_another_model(other, runner, tmp_path):
    tiny_model(tmp_path)
    adapt(tiny_model(tmp_path / "other", **other), tmp_path / "a")
    with pytest.raises(SetupError, match="does not fit this model"):
        engine_for(tmp_path, runner=runner, adapters={"a": str(tmp_path / "a")})
