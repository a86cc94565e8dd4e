import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from serve_app.errors import SetupError
from serve_app.runners.hf.base import TransformersRunner
from tests.support.models import (
    GPTQ,
    engine_for,
    finish,
    gptq_expected,
    job,
    logits_in_chunks,
    relative_error,
    unpacking,
)

BOUND = 0.03  # see the README beside the checkpoints
ONE_OF_EACH_LOADER = [("llama-2bit-g64", "fused"), ("bigcode-4bit-g128", "paged")]


def error_of(folder, **settings):
    tokens, want = gptq_expected(folder)
    return relative_error(logits_in_chunks(engine_for(folder, **settings).runner, tokens), want)


@pytest.mark.parametrize("runner", ["auto", "paged", "generic"])
@pytest.mark.parametrize("name", GPTQ)
def test_logits_match_the_tools_own(name, runner):
    assert error_of(GPTQ[name], runner=runner) < BOUND


@pytest.mark.parametrize("name", GPTQ)
def test_with_float_activations_they_match_exactly(name, monkeypatch):
    """As on a GPU: layers are unpacked by torch, and the head stays as stored."""
    monkeypatch.setattr(TransformersRunner, "_wrap", unpacking)
    monkeypatch.setattr(TransformersRunner, "_pack_linear_layers", lambda runner: None)
    assert error_of(GPTQ[name], runner="generic") < 1e-5


@pytest.mark.parametrize("name", GPTQ)
def test_so_they_do_on_the_torch_backend(name):
    assert error_of(GPTQ[name], runner="fused-gpu") < 1e-5


def test_they_run_fused_and_stay_packed():
    runner = engine_for(GPTQ["llama-4bit-nogroup-act"]).runner
    [down] = list(runner.backend.weights.linears.values())[3]
    assert (runner.name, down.weights.nbytes, down.groups.nbytes) == (
        "fused",
        256 * 320 // 2,
        256 * 3,
    )
    assert engine_for(GPTQ["bigcode-4bit-g128"]).runner.name == "fused"


class Copy:
    """A reference checkpoint to change."""

    def __init__(self, name, folder):
        self.folder = Path(shutil.copytree(GPTQ[name], folder / "copy"))
        [self.weights] = self.folder.glob("*model*.safetensors")
        self.tensors = load_file(self.weights)
        self.settings = json.loads((self.folder / "quantize_config.json").read_text())

    def keep_settings_only_in(self, name, settings=None):
        config = json.loads((self.folder / "config.json").read_text())
        del config["quantization_config"]
        (self.folder / "quantize_config.json").unlink()
        settings = settings or self.settings
        if name == "config.json":
            config["quantization_config"] = settings
        elif name:
            (self.folder / name).write_text(json.dumps(settings))
        (self.folder / "config.json").write_text(json.dumps(config))

    def save(self):
        save_file(self.tensors, self.weights)

    def drop_g_idx(self):
        self.tensors = {k: v for k, v in self.tensors.items() if "g_idx" not in k}
        self.save()


@pytest.mark.parametrize("place", ["config.json", "quant_config.json", "quantize_config.json"])
def test_settings_are_found_in_any_of_their_places(place, tmp_path):
    copy = Copy("llama-4bit-g32-act-asym-v2", tmp_path)
    copy.keep_settings_only_in(place, {"w_bit": 4, "q_group_size": 32, "format": "gptq_v2"})
    assert error_of(copy.folder) < BOUND


def test_quantize_config_is_trusted_over_config(tmp_path):
    copy = Copy("llama-4bit-g32-act-asym-v2", tmp_path)
    copy.keep_settings_only_in("config.json", copy.settings | {"checkpoint_format": "gptq"})
    assert error_of(copy.folder) > 0.1
    (copy.folder / "quantize_config.json").write_text(json.dumps(copy.settings))
    assert error_of(copy.folder) < BOUND


@pytest.mark.parametrize(
    ("name", "runner"),
    [
        ("llama-3bit-g128", "fused"),
        ("llama-8bit-g32-asym", "fused"),
        ("bigcode-4bit-g128", "paged"),
    ],
)
def test_an_old_file_with_no_settings_no_g_idx_and_stray_tensors(name, runner, tmp_path):
    copy = Copy(name, tmp_path)
    copy.keep_settings_only_in(None)
    copy.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    copy.drop_g_idx()
    assert error_of(copy.folder, runner=runner) < BOUND


def test_a_v2_file_labelled_v1(tmp_path):
    copy = Copy("llama-4bit-nogroup-act", tmp_path)
    for name, tensor in copy.tensors.items():
        if name.endswith("qzeros"):
            tensor.view(np.uint32)[:] = 0x88888888
    copy.save()
    assert error_of(copy.folder) < BOUND


@pytest.mark.parametrize("layout", ["named", "shards", "pickle"])
@pytest.mark.parametrize(("name", "runner"), ONE_OF_EACH_LOADER)
def test_weights_files(name, runner, layout, tmp_path):
    copy = Copy(name, tmp_path)
    copy.weights.unlink()
    if layout == "named":
        save_file(copy.tensors, copy.folder / "mine.safetensors")
        copy.keep_settings_only_in("config.json", copy.settings | {"model_file_base_name": "mine"})
    elif layout == "pickle":
        (copy.folder / "expected.safetensors").unlink()
        torch.save({k: torch.tensor(v) for k, v in copy.tensors.items()}, copy.folder / "4bit.pt")
    else:
        places = {key: f"model-{i % 2}-of-2.safetensors" for i, key in enumerate(copy.tensors)}
        for shard in set(places.values()):
            save_file(
                {k: v for k, v in copy.tensors.items() if places[k] == shard}, copy.folder / shard
            )
        (copy.folder / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": places})
        )
    tokens, want = gptq_expected(GPTQ[name])
    got = logits_in_chunks(engine_for(copy.folder, runner=runner).runner, tokens)
    assert relative_error(got, want) < BOUND


def unpack(words, bits):
    fields = words.view(np.uint32)[:, None] >> np.arange(0, 32, bits, dtype=np.uint32)[:, None]
    return (fields & 2**bits - 1).reshape(-1, words.shape[1])


def pack(codes, bits):
    fields = codes.astype(np.uint32).reshape(-1, 32 // bits, codes.shape[1])
    shifted = fields << np.arange(0, 32, bits, dtype=np.uint32)[:, None]
    return np.ascontiguousarray(shifted.sum(1, np.uint32)).view(np.int32)


@pytest.mark.parametrize("runner", ["fused", "fused-gpu", "paged"])
@pytest.mark.parametrize("module", ["o_proj", "k_proj"])
def test_modules_may_differ_in_bits(module, runner, tmp_path):
    copy, name = Copy("llama-4bit-g32-act-asym-v2", tmp_path), f"model.layers.0.self_attn.{module}"
    copy.tensors[f"{name}.qweight"] = pack(unpack(copy.tensors[f"{name}.qweight"], 4), 8)
    copy.tensors[f"{name}.qzeros"] = pack(
        unpack(copy.tensors[f"{name}.qzeros"].T.copy(), 4), 8
    ).T.copy()
    copy.save()
    assert error_of(copy.folder, runner=runner) < BOUND


@pytest.mark.parametrize("runner", ["fused", "fused-gpu"])
@pytest.mark.parametrize("module", ["self_attn.q_proj", "mlp.up_proj"])
def test_a_module_may_be_left_as_floats(module, runner, tmp_path):
    copy, name = Copy("llama-4bit-g32-act-asym-v2", tmp_path), f"model.layers.0.{module}"
    codes, zeros, scales, groups = (
        copy.tensors.pop(f"{name}.{part}") for part in ("qweight", "qzeros", "scales", "g_idx")
    )
    levels = unpack(codes, 4).astype(np.float32) - unpack(zeros.T.copy(), 4).T[groups]
    copy.tensors[f"{name}.weight"] = (levels * scales[groups]).T.astype(np.float32).copy()
    copy.save()
    assert error_of(copy.folder, runner=runner) < BOUND


@pytest.mark.parametrize("size", [16, 48, 96])
@pytest.mark.parametrize("runner", ["fused", "fused-gpu", "paged"])
def test_any_group_size(size, runner, tmp_path):
    """The same weights, with each row's one scale repeated for smaller groups."""
    copy = Copy("llama-4bit-nogroup-act", tmp_path)
    for name in [key.removesuffix(".g_idx") for key in copy.tensors if key.endswith(".g_idx")]:
        groups = np.random.default_rng(0).permutation(len(copy.tensors[f"{name}.g_idx"])) // size
        copy.tensors[f"{name}.g_idx"] = groups.astype(np.int32)
        for part in (f"{name}.scales", f"{name}.qzeros"):
            copy.tensors[part] = copy.tensors[part].repeat(groups.max() + 1, 0)
    copy.save()
    assert error_of(copy.folder, runner=runner) < BOUND


@pytest.mark.parametrize("runner", ["fused", "fused-gpu", "paged"])
def test_a_quantized_head(runner, tmp_path):
    copy = Copy("llama-4bit-g32-act-asym-v2", tmp_path)
    head = copy.tensors.pop("lm_head.weight").astype(np.float32).T
    scales = (abs(head).max(0, keepdims=True) / 127).astype(np.float16)
    copy.tensors["lm_head.qweight"] = pack(np.rint(head / scales).clip(-127, 127) + 128, 8)
    copy.tensors["lm_head.qzeros"] = pack(np.full(scales.T.shape, 128), 8).T.copy()
    copy.tensors["lm_head.scales"] = scales
    copy.save()
    assert error_of(copy.folder, runner=runner) < BOUND


@pytest.mark.parametrize("runner", ["fused", "fused-gpu", "paged"])
def test_act_order_on_a_prompt_that_fills_the_context(runner, monkeypatch):
    folder = GPTQ["llama-4bit-g128-act-short-group"]
    engine = engine_for(folder, runner=runner)
    work = job(np.arange(engine.max_context).tolist(), task="score", logprobs=0, score_prompt=True)
    [got] = finish(engine, work)
    monkeypatch.setattr(TransformersRunner, "_wrap", unpacking)
    [want] = finish(engine_for(folder, runner="generic"), work)
    got, want = (np.array([score.logprob for score in p.prompt_scores]) for p in (got, want))
    assert relative_error(got - want.mean(), want - want.mean()) < 2 * BOUND


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"is_marlin_format": True}, "its weights are marlin"),
        ({"checkpoint_format": "bitblas"}, "its weights are bitblas"),
        ({"bits": 5}, "its weights have 5 bits"),
    ],
)
def test_other_layouts_are_refused_by_name(settings, message, tmp_path):
    copy = Copy("llama-2bit-g64", tmp_path)
    copy.keep_settings_only_in("quant_config.json", settings)
    with pytest.raises(SetupError, match=f"{message}; use the original weights, or"):
        engine_for(copy.folder)


@pytest.mark.parametrize(("name", "runner"), ONE_OF_EACH_LOADER)
@pytest.mark.parametrize("ending", ["scales", "qzeros", "weight"])
def test_a_missing_tensor_is_named(name, runner, ending, tmp_path):
    copy = Copy(name, tmp_path)
    missing = max(key for key in copy.tensors if key.endswith(f".{ending}"))
    del copy.tensors[missing]
    copy.save()
    if missing == "transformer.wte.weight":  # tied, so its copy would serve
        del copy.tensors["lm_head.weight"]
        copy.save()
    with pytest.raises(SetupError, match=f"lack {re.escape(missing)}"):
        engine_for(copy.folder, runner=runner)
