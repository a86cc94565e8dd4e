import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest

ASK = [{"role": "user", "content": "Describe a cat in JSON."}]
WORD, SMALL = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": -5, "maximum": 40}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def array(items, **bounds):
    return {"type": "array", "items": items, "maxItems": 3, **bounds}


TREE = record(name=WORD, child={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]})
SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(weight={"type": "number", "exclusiveMinimum": 0, "maximum": 9.5}),
    record(even={"type": "integer", "multipleOf": 2, "minimum": 0, "maximum": 99}),
    record(tame={"type": "boolean"}, owner={"type": ["null", "boolean"]}),
    record(colour={"enum": ["grey", "黒", 3, None]}),
    record(kind={"const": {"a": [1, '"']}}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(born={"type": "string", "format": "date"}),
    record(address={"type": "string", "format": "ipv4"}),
    record(name={"type": "string", "minLength": 5, "maxLength": 6}),
    record(toys=array(WORD, minItems=2)),
    record(outer=record(inner=record(depth=SMALL))),
    record(either={"anyOf": [WORD, SMALL, array(SMALL)]}),
    record(both={"allOf": [SMALL, {"minimum": 30}]}),
    record(**{'名前 with "quotes"': WORD}),
    record(name=WORD, age=SMALL) | {"required": []},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    {"type": "object", "additionalProperties": SMALL, "maxProperties": 2},
    {"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2},
    array(array(SMALL)),
]


def test_200_sampled_answers_follow_their_20_schemas(server):
    def ask(schema):
        format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        options = {"model": "smollm", "messages": ASK, "temperature": 1, "seed": 0}
        # A number's digits have no bound, so without a penalty some answers would never end.
        return server.client.chat.completions.create(
            **options, n=10, max_tokens=1500, frequency_penalty=1, response_format=format
        ).choices

    with ThreadPoolExecutor(3) as pool:
        answers = [
            (schema, choice)
            for schema, choices in zip(SCHEMAS, pool.map(ask, SCHEMAS), strict=True)
            for choice in choices
        ]
    assert len(answers) == 200
    for schema, choice in answers:
        assert choice.finish_reason == "stop", (schema, choice.message.content)
        value = json.loads(choice.message.content)
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


class Cat(pydantic.BaseModel):
    colour: Literal["grey", "black"]
    tame: bool


def test_the_sdks_parse_helpers(server):
    chat = server.client.chat.completions.parse(model="smollm", messages=ASK, response_format=Cat)
    response = server.client.responses.parse(model="smollm", input=ASK, text_format=Cat)
    message = server.anthropic.messages.parse(
        model="smollm", messages=ASK, max_tokens=50, output_format=Cat
    )
    parsed = [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]
    assert [type(cat) for cat in parsed] == [Cat] * 3


@pytest.mark.parametrize("model", ["smollm", "tiny"])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"guided_regex": "[0-9]{3}-é"}, "[0-9]{3}-é"),
        ({"structured_outputs": {"choice": ["a/b", 'a "b"', "a"]}}, 'a/b|a "b"|a'),
        ({"guided_grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"guided_grammar": 'root ::= "a" [0-9]'}, "a[0-9]"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 2}, r"\{.*"),
    ],
)
def test_other_constraints(server, model, constraint, pattern):
    reply = server.post(
        "/v1/completions", {"model": model, "prompt": "a", "seed": 0, "n": 3, **constraint}
    )
    assert [bool(re.fullmatch(pattern, choice["text"])) for choice in reply.json()["choices"]] == [
        True
    ] * 3


def test_a_free_answer_is_not_changed_by_constrained_neighbours(server):
    def ask(**more):
        body = {"prompt": "The sea is", "seed": 0, "max_tokens": 20, **more}
        return server.post("/v1/completions", body).json()["choices"][0]["text"]

    alone = ask()
    # They take a step whenever it does, so they cannot end before it.
    endless = {"max_tokens": 2000, "n": 4, "extra_body": {"guided_regex": "[0-9]{2000}"}}
    create = server.client.completions.create
    with create(model="smollm", prompt="The sea is", stream=True, **endless) as digits:
        assert next(digits).choices[0].text.isdigit()
        assert ask() == alone
        assert server.status("smollm")["replicas"][0]["running"] >= 4


def nested(depth):
    return array(nested(depth - 1)) if depth else SMALL


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"guided_json": {"type": "cat"}}, "Invalid 'guided_json'"),
        ({"guided_json": {"$ref": "#/missing"}}, "Invalid 'guided_json'"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": nested(70)}, "nested deeper than 64"),
        ({"guided_json": {"enum": list(range(100_000))}}, "larger than"),
        (
            {"guided_grammar": "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(3000))},
            "more than 1000",
        ),
        ({"guided_regex": "("}, "Invalid 'guided_regex'"),
        ({"guided_grammar": "start: missing"}, "Invalid 'guided_grammar'"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "both constrain"),
        ({"tool_choice": "required"}, "not in 'tools'"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set 'chat_template'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_a_400(server, constraint, message):
    reply = server.post("/v1/chat/completions", {"messages": ASK, "stream": True, **constraint})
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (400, True)
