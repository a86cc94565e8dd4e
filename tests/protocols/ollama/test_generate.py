import ollama
import pytest

from tests.support.models import spec_for
from tests.support.stand_ins import save_stand_in


def test_a_prompt_is_a_chats_turn_unless_it_is_raw(server):
    server.model.script += ["<think>Hm.</think>No."] * 3
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
    parts = [*server.ollama.generate("m", "Rain?", system="Be brief.", stream=True)]
    assert "".join(part.response for part in parts) == "No."
    assert "".join(part.thinking or "" for part in parts) == "Hm."
    assert server.model.prompt == server.model.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert server.ollama.generate("m", "Rain?", raw=True).response == "<think>Hm.</think>No."
    assert server.model.prompt == "Rain?"


def test_a_base_model_continues_a_prompt_or_fills_a_gap(serve_ollama, tmp_path):
    save_stand_in(tmp_path, None, "<|fim_prefix|><|fim_suffix|><|fim_middle|>")
    with serve_ollama(spec_for(tmp_path, name="m")) as server:
        server.model.script += ["b", "b"]
        server.ollama.generate("m", "a")
        assert server.model.prompt == "a"
        assert server.ollama.generate("m", "a", suffix="c").response == "b"
        assert server.model.prompt == "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"
        assert server.ollama.show("m").capabilities == ["completion", "tools", "insert"]


@pytest.mark.parametrize(
    "fields",
    [
        {"template": "{{ .Prompt }}"},
        {"context": [1]},
        {"suffix": "c"},
        {"raw": True, "system": "s"},
    ],
)
def test_what_would_change_the_answer_is_refused(server, fields):
    with pytest.raises(ollama.ResponseError, match=next(iter(fields))):
        server.ollama.generate("m", "a", **fields)


@pytest.mark.parametrize(
    ("keep_alive", "reason"),
    [(None, "load"), ("10m", "load"), (-1, "load"), (0, "unload"), ("0s", "unload")],
)
@pytest.mark.parametrize("route", ["generate", "chat"])
def test_an_empty_request_loads_or_unloads(server, route, keep_alive, reason, monkeypatch):
    done = []

    async def wake():
        done.append("load")

    async def sleep(name):
        done.append("unload")

    monkeypatch.setattr(server.others["embedder"], "wake", wake)
    monkeypatch.setattr(server.manager, "sleep", sleep)
    [reply] = getattr(server.ollama, route)("embedder", keep_alive=keep_alive, stream=True)
    assert (reply.done, reply.done_reason, done) == (True, reason, [reason])
