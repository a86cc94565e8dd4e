"""Whatever a grammar lets a model write is read back as calls that fit their schemas."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

from serve_app.errors import RequestError
from serve_app.markup.reasoning_formats import REASONING_FORMATS
from serve_app.markup.tool_formats import TOOL_FORMATS
from serve_app.markup.writer import CallWriter
from serve_app.text.grammars import STACK_BYTES
from serve_app.types import Chat, Constraint, Tool, Tools
from tests.support.stand_ins import VOCABULARY, StandIn, calls_in

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
ASK = [{"role": "user", "content": "Go."}]
SHORT = {"type": "string", "maxLength": 4}
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}


def record(required=True, **properties):
    names = [*properties] if required else []
    return {"type": "object", "properties": properties, "required": names}


TREE = record(child={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]})
SCHEMAS = [
    record(word=SHORT, count=SMALL, flag={"type": "boolean"}),
    record(False, word=SHORT, maybe={"type": ["integer", "null"], "maximum": 9, "minimum": 0}),
    record(choice={"enum": ["a'b", "京都", 3, None]}, digits={"enum": ["1", "2"]}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}),
    record(id={"type": "string", "format": "uuid"}),
    record(list={"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2}),
    record(inner=record(word=SHORT, count=SMALL) | {"additionalProperties": False}),
    record(root={"$ref": "#/$defs/tree"})
    | {"$defs": {"tree": TREE | {"additionalProperties": False}}},
]
# One format for each notation, and those that differ in how a call begins or ends.
FORMATS = ["hermes", "qwen3-coder", "glm4.7", "gemma4", "lfm2", "mistral", "harmony", "react"]
FORMATS += ["llama3"]


def model_of(folder, format, has_tokens=True, template=TEMPLATE):
    texts = [*TOOL_FORMATS[format].texts(), template]
    return StandIn(folder, template, " ".join(texts) * has_tokens, tool_format=format)


@pytest.fixture(scope="module", params=[*FORMATS, "glm4.7 in plain tokens"])
def model(request, tmp_path_factory):
    format = request.param.split()[0]
    model = model_of(tmp_path_factory.mktemp("m"), format, format == request.param)
    model.syntax = TOOL_FORMATS[format].syntaxes[0]
    return model


def chat_with(schema, choice="auto", strict=False):
    return Chat(ASK, Tools([Tool("f", "", schema, strict)], choice, parallel=False))


def written(model, arguments):
    return CallWriter().calls(model.syntax, [("f", arguments)])


def random_tokens(model, encoded, seed):
    chance = random.Random(seed)
    grammar = model.grammar(encoded)
    tokens = []
    while not grammar.complete:
        tokens.append(int(chance.choice(np.flatnonzero(grammar.allowed(VOCABULARY)))))
        if tokens[-1] == model.end:
            break
        grammar.advance(tokens[-1])
    assert grammar.error is None
    return tokens


def test_a_random_model_makes_valid_calls_when_it_is_forced(model):
    for schema in SCHEMAS:
        chat = chat_with(schema, "required", strict=True)
        encoded = model.encoder.encode(chat)
        for seed in range(4):
            answer = model.read(chat, encoded, random_tokens(model, encoded, seed))
            [(_, arguments)] = calls_in(answer)
            jsonschema.validate(arguments, schema | {"additionalProperties": False})
            assert (answer.finish_reason, answer.text) == ("tool_calls", "")


def test_by_default_text_is_free_and_a_call_follows_its_schema(model):
    encoded = model.encoder.encode(chat_with(record(text={"type": "string"}, count=SMALL)))
    assert model.allows(encoded, "")
    prose = 'Action: none. {"name": "fé"} [f](x) [[ 1]] <b> Action:\n'
    assert all(model.allows(encoded, prose[:end]) for end in range(len(prose)))
    assert model.allows(encoded, prose + written(model, {"text": "a\n'b'", "count": 3}))
    for wrong in ({"text": "a"}, {"text": "a", "count": 100}, {"text": "a", "count": 1, "x": 1}):
        assert not model.allows(encoded, prose + written(model, wrong))


def test_arguments_may_come_in_any_order(model):
    encoded = model.encoder.encode(chat_with(record(False, a=SMALL, b=SMALL, c=SMALL)))
    assert model.allows(encoded, written(model, {"c": 1, "a": 2}))
    assert not model.allows(encoded, written(model, {"a": 1, "b": 2}).replace("b", "a"))


def test_a_tool_that_lists_no_properties_takes_any(model):
    encoded = model.encoder.encode(chat_with({"type": "object"}))
    assert model.allows(encoded, written(model, {"any": [1, {"a": "b"}], "other": "c"}))


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, [1], "uniqueItems"),
        ({"type": "string", "pattern": "^(?!x)"}, "a", ""),
        ({"type": "string", "format": "colour"}, "a", "colour"),
        ({"type": "object", "propertyNames": {"maxLength": 3}}, {"a": 1}, "propertyNames"),
        ({"not": {"type": "null"}}, 1, "not"),
        ({"$ref": "#/missing"}, 1, ""),
        ({"type": "str"}, "a", "str"),
    ],
)
def test_what_cannot_be_enforced_is_relaxed_unless_the_tool_is_strict(model, schema, value, cause):
    schema = record(odd=schema, count=SMALL)
    encoded = model.encoder.encode(chat_with(schema))
    assert model.allows(encoded, written(model, {"odd": value, "count": 1}))
    assert not model.allows(encoded, written(model, {"odd": value, "count": 100}))
    with pytest.raises(RequestError, match=f"strict tool 'f'.*{cause}"):
        model.encoder.encode(chat_with(schema, strict=True))


def test_what_forbids_nothing_is_dropped_even_from_a_strict_tool(model):
    mapping = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": SMALL}
    encoded = model.encoder.encode(chat_with(record(map=mapping), strict=True))
    assert model.allows(encoded, written(model, {"map": {"a": 1}}))
    assert not model.allows(encoded, written(model, {"map": {"a": 100}}))


def test_a_schema_that_nothing_fits_or_that_is_too_large_takes_any_arguments(model):
    for part in ({"type": "integer", "minimum": 2, "maximum": 1}, {"const": "a" * 300_000}):
        encoded = model.encoder.encode(chat_with(record(a=part)))
        assert model.allows(encoded, written(model, {"a": -1}))


def test_a_schema_may_refer_to_itself(model):
    itself = {"$ref": "#"}
    properties = {"n": SMALL, "next": itself, "all": {"type": "array", "items": itself}}
    encoded = model.encoder.encode(chat_with({"properties": properties, "required": ["n"]}))
    assert model.allows(encoded, written(model, {"n": 1, "next": {"n": 2}, "all": [{"n": 3}]}))
    assert not model.allows(encoded, written(model, {"n": 1, "next": {}}))


def test_a_long_chain_of_references_is_no_fault(model):
    chain = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(300)}
    schema = record(a={"$ref": "#/$defs/d0"}) | {"$defs": chain | {"d300": SMALL}}
    with ThreadPoolExecutor(1) as thread:
        usual = threading.stack_size(STACK_BYTES)  # as the tokenizer's threads have
        encoded = thread.submit(model.encoder.encode, chat_with(schema))
        threading.stack_size(usual)
        assert thread.submit(model.allows, encoded.result(), written(model, {"a": 1})).result()


def test_json_and_tools_together(model):
    chat = chat_with(record(count=SMALL))
    encoded = model.encoder.encode(chat, Constraint("json", record(name=SHORT), "format"))
    assert model.allows(encoded, '{"name": "a"}')
    call = "[f(count=1)]" if model.syntax.head.startswith("{") else written(model, {"count": 1})
    assert model.allows(encoded, call)
    assert not model.allows(encoded, "Hello")


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("is_begun", [True, False])
@pytest.mark.parametrize("reasoning", REASONING_FORMATS, ids=lambda format: format.signs[0][-1])
def test_the_grammar_starts_after_the_thinking(tmp_path, reasoning, is_begun, has_tokens):
    comment = f"{{# {' '.join(reasoning.texts())} #}}"
    model = model_of(
        tmp_path, "react", has_tokens, comment + TEMPLATE + reasoning.opening * is_begun
    )
    opening = "" if is_begun else reasoning.opening
    thought = f"{opening}Action: f\nAction Input: 7?{reasoning.closing}{reasoning.resume}"
    call = 'Action: f\nAction Input: {"count": 1}'
    for chat, constraint, answer in (
        (Chat(ASK), Constraint("regex", "[0-9]+", "regex"), reasoning.text_opening + "12"),
        (Chat(ASK), Constraint("grammar", 'start: "1" "2"', "lark"), reasoning.text_opening + "12"),
        (chat_with(record(count=SMALL), "required"), None, call),
        (chat_with(record(count=SMALL)), None, call),
    ):
        encoded = model.encoder.encode(chat, constraint)
        assert model.allows(encoded, thought + answer)
        assert model.allows(encoded, answer) != is_begun
        assert not model.allows(encoded, thought + answer.replace("1", "x"))
        got = model.read(chat, encoded, model.tokens(thought + answer), stop=["7", "count"])
        assert got.reasoning == "Action: f\nAction Input: 7?"
        assert (got.text, calls_in(got)) == (
            ("12", []) if constraint else ("", [("f", {"count": 1})])
        )
