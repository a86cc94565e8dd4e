from datetime import UTC, datetime, timedelta

import pytest
import transformers

from tests.support.models import GPTQ, spec_for


def test_list_and_show(server):
    folder = server.model.spec.files.folder()
    parameters = transformers.AutoModelForCausalLM.from_pretrained(folder).num_parameters()
    models = server.ollama.list().models
    assert [model.model for model in models] == ["m:latest", "embedder:latest", "ranker:latest"]
    assert len({model.digest for model in models}) == 3
    assert models[0].size == (folder / "model.safetensors").stat().st_size
    shown = server.ollama.show("m:latest")
    assert shown.details == models[0].details
    assert (shown.details.family, shown.details.quantization_level) == ("llama", "F32")
    assert shown.details.parameter_size == f"{parameters / 1e6:.2f}M"
    assert shown.modelinfo["general.parameter_count"] == parameters
    assert shown.modelinfo["llama.context_length"] == 2048
    assert shown.template == server.model.tokenizer.chat_template
    assert shown.capabilities == ["completion", "tools", "thinking"]
    older = server.post("/api/show", {"name": "embedder"}).json()
    assert older["capabilities"] == ["embedding"]


def test_packed_weights_are_not_counted_as_parameters(serve_ollama, tiny_spec):
    folder = GPTQ["llama-4bit-g128-act-short-group"]
    spec = spec_for(folder, name="q:4bit", tokenizer=tiny_spec.files.source)
    with serve_ollama(spec) as server:
        [model] = server.ollama.list().models
    assert (model.model, model.details.parameter_size) == ("q:4bit", "")
    assert model.size > 0


@pytest.mark.parametrize(
    ("autoscaling", "minutes"), [({}, None), ({"min_replicas": 0, "downscale_delay_s": 600}, 10)]
)
def test_ps_has_those_that_are_loaded(serve_ollama, tiny_spec, autoscaling, minutes, monkeypatch):
    async def asleep():
        return {"state": "asleep"}

    with serve_ollama(
        spec_for(tiny_spec.files.source, name="m", autoscaling=autoscaling)
    ) as server:
        [model] = server.ollama.ps().models
        monkeypatch.setattr(server.model, "status", asleep)
        assert server.ollama.ps().models == []
    assert (model.name, model.size_vram, model.context_length) == ("m:latest", 0, 4096)
    left = (model.expires_at - datetime.now(UTC)) / timedelta(minutes=1)
    # Ollama's command line says "Forever" from twenty years on.
    assert minutes - 2 < left <= minutes if minutes else left > 20 * 366 * 24 * 60
