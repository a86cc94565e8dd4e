"""Which formats a model is taken to write. transformers' parser is the oracle."""

import pytest

from serve_app.config import parse_config
from serve_app.errors import SetupError
from serve_app.text.encoder import tool_format_name
from serve_app.types import Chat, Tool, Tools
from tests.support.models import spec_for
from tests.support.stand_ins import StandIn, calls_in

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
HERMES = (
    "{{ tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CHAT = Chat([{"role": "user", "content": "Rain?"}], Tools([Tool("weather", "Today's.", CITY)]))
WHOLE = {"type": "function", "function": "{content}"}
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TAGS = {"tag_pattern": r"<arg (?P<key>\w+)>(?P<value>.*?)</arg>"}


@pytest.mark.parametrize(
    ("calls", "text", "name"),
    [
        (
            {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "transform": WHOLE},
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
            "hermes",
        ),
        (
            {"open": "<|do|>", "close": "<|done|>", "content": "json", "transform": WHOLE},
            '<|do|>{"name": "weather", "arguments": {"city": "Oslo"}}<|done|>',
            "response_template",
        ),
        (
            {"open_pattern": r"\s*<\|do\|>(?P<name>\w+)\n", "close": "<|done|>"}
            | {"content": "json", "transform": NAMED},
            '<|do|>weather\n{"city": "Oslo"}<|done|>',
            "response_template",
        ),
        (
            {"open_pattern": r"<use (?P<name>\w+)>", "close": "</use>", "content": "xml-inline"}
            | {"content_args": TAGS, "transform": NAMED},
            "<use weather><arg city>Oslo</arg></use>",
            "response_template",
        ),
    ],
)
def test_a_checkpoints_response_template_decides(tmp_path, calls, text, name):
    fields = {
        "thinking": {"open": "<|muse|>", "close": "<|mused|>"},
        "tool_calls": calls | {"repeats": True},
        "content": {},
    }
    settings = {"response_template": {"start_anchor": "assistant:", "fields": fields}}
    text = f"<|muse|>Hm.<|mused|>One moment.{text}"
    model = StandIn(tmp_path, TEMPLATE, marks=text, tokenizer_settings=settings)
    encoded = model.encoder.encode(CHAT)
    got = model.read(CHAT, encoded, model.tokens(text))
    want = model.tokenizer.parse_response(text, prefix="")
    assert (got.reasoning, got.text) == (want["thinking"], want["content"])
    assert calls_in(got) == [tuple(call["function"].values()) for call in want["tool_calls"]]
    assert tool_format_name(model.spec) == name
    assert model.allows(encoded, text)
    assert not model.allows(encoded, text.replace("city", "town"))


def test_a_response_template_that_fits_no_format_leaves_it_to_the_chat_template(tmp_path):
    fields = {"tool_calls": {"open": "!", "close": "?", "content": "kv-lines"}}
    settings = {"response_template": {"start_anchor": "assistant:", "fields": fields}}
    assert tool_format_name(StandIn(tmp_path, HERMES, "", settings).spec) == "hermes"


def test_smollm2_has_a_format_of_its_own(smollm):
    assert tool_format_name(spec_for(smollm)) == "smollm2"


def test_a_format_chosen_by_hand_is_the_only_one_in_the_prompt(tmp_path):
    model = StandIn(tmp_path, HERMES, marks="[TOOL_CALLS][ARGS]", tool_format="Mistral-Args")
    past = {"id": "1", "function": {"name": "weather", "arguments": {"city": "[TOOL_CALLS]"}}}
    turns = [
        {"role": "assistant", "content": "[TOOL_CALLS]", "tool_calls": [past]},
        {"role": "tool", "content": "[TOOL_CALLS]", "tool_call_id": "1"},
    ]
    chat = Chat([*CHAT.messages, *turns], CHAT.tools)
    prompt = model.prompt(chat)
    assert "Today's." in prompt and "<tool_call>" not in prompt
    assert '[TOOL_CALLS]weather[ARGS]{"city": "[TOOL_CALLS]"}' in prompt
    # The example and the past call have the control token. The client's three stay text.
    assert model.encoder.encode(chat).tokens.count(*model.tokens("[TOOL_CALLS]")) == 2


def test_tools_that_a_template_fails_on_are_listed_for_it(tmp_path):
    template = "{% for t in tools or [] %}{{ t.function.parameters.properties.text.type }}"
    template += "{{ t.function.description }}{% endfor %}" + HERMES.removeprefix("{{ tools }}")
    assert "Today's. Arguments:" in StandIn(tmp_path, template).prompt(CHAT)


def test_an_unknown_format_stops_the_start():
    with pytest.raises(SetupError, match=r"tool_format: unknown format 'qwen'; .*qwen3-coder"):
        parse_config({"models": [{"source": "a", "tool_format": "qwen"}]})
