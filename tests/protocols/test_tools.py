"""Tool calls and reasoning in every format, through the real SDKs."""

import json

import anthropic
import jsonschema
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from serve_app.errors import ReplicaLostError, UnavailableError
from tests.support.local import LocalEngine, Scripted, serving
from tests.support.templates import FORMATS, tool_model

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "京都"]}}, "required": ["city"]}
FUNCTIONS = [{"name": "weather", "description": "Today's.", "parameters": CITY}, {"name": "now"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ASK = [{"role": "user", "content": "Rain?"}]
ARGUMENTS = '{"city": "a \\"}\\" 京都"}'
WEATHER, NOW = (
    f'{{"name": "weather", "arguments": {ARGUMENTS}}}',
    '{"name": "now", "arguments": {}}',
)
TWO_CALLS = {
    "hermes": f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>",
    "llama3": f"{WEATHER}; {NOW}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{WEATHER}, {NOW}]",
    "mistral-args": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
    "react": f"Action: weather\nAction Input: {ARGUMENTS}\n"
    "Action: now\nAction Input: {}\nObservation: lies",
}


@pytest.fixture(scope="module", params=FORMATS)
def model(request, smollm, tmp_path_factory):
    return request.param.split()[0], tool_model(tmp_path_factory.mktemp("m"), smollm, request.param)


@pytest.fixture(scope="module")
def scripted(model):
    with serving(model[1], Scripted(model[1])) as server:
        yield server


@pytest.fixture(scope="module")
def random(model):
    with serving(model[1], LocalEngine(model[1])) as server:
        yield server


def both_ways(server, text, **options):
    """The choice, unstreamed; the SDK must put the same together from the stream."""
    server.model.script += [text, text]
    options = {"model": "m", "messages": ASK, **options}
    whole = server.client.chat.completions.create(**options).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    streamed = state.get_final_completion().choices[0]
    assert (calls_of(streamed), streamed.finish_reason) == (calls_of(whole), whole.finish_reason)
    assert (streamed.message.content or "") == (whole.message.content or "")
    assert streamed.message.model_extra == whole.message.model_extra
    return whole


def calls_of(choice):
    message = choice.message
    functions = [call.function for call in message.tool_calls or []] or [message.function_call]
    return [(function.name, function.arguments) for function in functions if function]


def test_parallel_calls_and_their_results(model, scripted):
    choice = both_ways(scripted, TWO_CALLS[model[0]], tools=TOOLS)
    assert (calls_of(choice), choice.message.content) == (
        [("weather", ARGUMENTS), ("now", "{}")],
        None,
    )
    assert choice.finish_reason == "tool_calls"
    assert "Today's." in scripted.model.prompt
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(choice.message.tool_calls, ("drizzle", "noon"), strict=True)
    ]
    answer = "Final Answer: Yes." if model[0] == "react" else "Yes."
    final = both_ways(scripted, answer, tools=TOOLS, messages=[*ASK, choice.message, *results])
    assert (final.message.content, final.finish_reason) == ("Yes.", "stop")
    assert all(text in scripted.model.prompt for text in (ARGUMENTS, "drizzle", "noon"))


@pytest.mark.parametrize(
    ("more", "temperature"),
    [
        ({}, 0),
        ({"temperature": 0.6}, 0.6),
        ({"seed": 1}, 1),
        ({"top_p": 0.9}, 1),
        ({"n": 2}, 1),
        ({"tool_choice": "none"}, 1),
    ],
)
def test_with_tools_an_answer_is_greedy_unless_asked_otherwise(scripted, more, temperature):
    scripted.model.script = ["No."] * more.get("n", 1)
    scripted.client.chat.completions.create(model="", messages=ASK, tools=TOOLS, **more)
    assert scripted.model.jobs[-1].sampling.temperature == temperature


def test_so_it_is_on_the_other_apis(scripted):
    scripted.model.script = ["No."] * 2
    scripted.client.responses.create(model="", input=ASK, tools=[{"type": "function", "name": "f"}])
    tools = [{"name": "f", "input_schema": CITY}]
    scripted.anthropic.messages.create(model="", messages=ASK, tools=tools, max_tokens=9)
    assert [job.sampling.temperature for job in scripted.model.jobs[-2:]] == [0, 0]


def test_one_call_only(model, scripted):
    choice = both_ways(scripted, TWO_CALLS[model[0]], tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(choice) == [("weather", ARGUMENTS)]
    old = both_ways(scripted, TWO_CALLS[model[0]], functions=FUNCTIONS)
    assert (calls_of(old), old.finish_reason) == ([("weather", ARGUMENTS)], "function_call")
    result = {"role": "function", "name": "weather", "content": "drizzle"}
    final = both_ways(scripted, "Yes.", functions=FUNCTIONS, messages=[*ASK, old.message, result])
    assert (final.message.content, "drizzle" in scripted.model.prompt) == ("Yes.", True)


def test_tool_choice_none_offers_and_reads_no_tools(model, scripted):
    choice = both_ways(scripted, TWO_CALLS[model[0]], tools=TOOLS, tool_choice="none")
    assert (calls_of(choice), "Today's." in scripted.model.prompt) == ([], False)


def test_a_call_of_an_unknown_tool_is_text(model, scripted):
    text = TWO_CALLS[model[0]].replace("weather", "x").replace("now", "y").partition("Obs")[0]
    choice = both_ways(scripted, text, tools=TOOLS)
    assert (calls_of(choice), choice.message.content, choice.finish_reason) == ([], text, "stop")


def test_a_stop_string_does_not_cut_a_call(random):
    options = {"model": "m", "messages": ASK, "tools": TOOLS[:1], "tool_choice": "required"}
    [choice] = random.client.chat.completions.create(
        **options, seed=0, stop=["Input", "city"]
    ).choices
    assert set(check_calls(choice)) == {"weather"}


def test_no_mark_or_stop_string_fires_inside_an_argument(model, scripted):
    marks = "Observation: none </tool_call> <tool_call> [TOOL_CALLS] Action: now END"
    arguments = json.dumps({"city": marks})
    text = TWO_CALLS[model[0]].replace(ARGUMENTS, arguments)
    choice = both_ways(scripted, text, tools=TOOLS, stop="END")
    assert (calls_of(choice), choice.finish_reason) == (
        [("weather", arguments), ("now", "{}")],
        "tool_calls",
    )


def test_a_call_that_breaks_off_is_an_error(model, scripted):
    scripted.model.script += [TWO_CALLS[model[0]].partition("京")[0]] * 2
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="call of 'weather' has malformed arguments"):
            options = {"model": "m", "messages": ASK, "tools": TOOLS, "stream": stream}
            list(scripted.client.chat.completions.create(**options))


def check_calls(choice):
    assert choice.finish_reason == "tool_calls"
    for name, arguments in calls_of(choice):
        jsonschema.validate(json.loads(arguments), {"weather": CITY, "now": {"const": {}}}[name])
    return [name for name, _ in calls_of(choice)]


def test_forced_calls_parse_even_from_a_random_model(random):
    def ask(choice):
        options = {"model": "m", "messages": ASK, "tools": TOOLS, "n": 8, "seed": 0}
        return random.client.chat.completions.create(**options, tool_choice=choice).choices

    assert {name for choice in ask("required") for name in check_calls(choice)} == {
        "weather",
        "now",
    }
    named = ask({"type": "function", "function": {"name": "now"}})
    assert [calls_of(choice) for choice in named] == [[("now", "{}")]] * 8


def test_a_strict_call_is_optional_and_parses(model, random):
    strict = [
        {"type": "function", "function": function | {"strict": True}} for function in FUNCTIONS
    ]
    options = {
        "model": "m",
        "messages": ASK,
        "tools": strict,
        "seed": 0,
        "parallel_tool_calls": False,
    }
    [free] = random.client.chat.completions.create(**options, max_tokens=5).choices
    assert (calls_of(free), bool(free.message.content)) == ([], True)

    # Nudge the model into an opening: once used, each of its tokens falls behind the next.
    openings = {
        "hermes": "<tool_call>",
        "llama3": '{"name":"now"',
        "react": "Action: now\n",
    }
    opening = openings.get(model[0], "[TOOL_CALLS]")
    tokens = random.post("/tokenize", {"prompt": opening}).json()["tokens"]
    nudge = {
        "logit_bias": {token: 90 - 0.6 * i for i, token in enumerate(tokens)},
        "temperature": 0,
    }
    nudge |= {"presence_penalty": 2, "frequency_penalty": 2, "tools": strict[1:], "max_tokens": 100}
    [choice] = random.client.chat.completions.create(**options | nudge).choices
    assert check_calls(choice) == ["now"]


@pytest.fixture(scope="module")
def thinker(smollm, tmp_path_factory):
    ending = "{# </think> #}{% if enable_thinking %}<think>\n{% endif %}"
    spec = tool_model(tmp_path_factory.mktemp("m"), smollm, "hermes", ending)
    with serving(spec, Scripted(spec)) as server:
        yield server


EVERYTHING = f"<think>Hm.</think>\n\nLet me see.\n{TWO_CALLS['hermes']}"


def test_reasoning_is_apart_whoever_opens_it(thinker):
    opened = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    for text, options in (("<think>Hm.</think>\n\nYes.", {}), ("Hm.</think>\n\nYes.", opened)):
        message = both_ways(thinker, text, **options).message
        assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")


def test_a_schema_and_stop_strings_leave_the_thinking_alone(thinker):
    options = {"response_format": {"type": "json_object"}, "reasoning_effort": "high"}
    message = both_ways(thinker, "Hm. Yes.</think>\n\n{}", stop="Yes", **options).message
    assert (message.reasoning_content, message.content) == ("Hm. Yes.", "{}")
    assert thinker.model.prompt.endswith("<think>\n")


def test_responses_events_fit_the_sdks_types_and_round_trip(thinker):
    tools = [{"type": "function", "parameters": None, "strict": False, **f} for f in FUNCTIONS]
    thinker.model.script += [EVERYTHING, EVERYTHING, "Yes."]
    lines = thinker.post("/v1/responses", {"input": "Rain?", "tools": tools, "stream": True}).text
    events = [json.loads(line[6:]) for line in lines.splitlines() if line.startswith("data: ")]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)

    with thinker.client.responses.stream(model="m", input="Rain?", tools=tools) as stream:
        fragments = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
        response = stream.get_final_response()
    reasoning, _, weather, now = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Let me see.")
    assert (weather.name, weather.arguments, "".join(fragments)) == (
        "weather",
        ARGUMENTS,
        ARGUMENTS + "{}",
    )
    assert response.usage.output_tokens_details.reasoning_tokens > 0
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "drizzle"}
        for c in (weather, now)
    ]
    final = thinker.client.responses.create(
        model="m", input=[*ASK, *response.output, *results], tools=tools
    )
    assert (final.output_text, final.status) == ("Yes.", "completed")
    assert f"assistant: Let me see.<tool_call>\n{WEATHER}" in thinker.model.prompt
    assert thinker.model.prompt.count("tool: drizzle") == 2


def test_anthropic_round_trip(thinker):
    tools = [
        {"name": f["name"], "input_schema": f.get("parameters", {"type": "object"})}
        for f in FUNCTIONS
    ]
    options = {"model": "m", "max_tokens": 200, "tools": tools, "system": "Be brief."}
    thinker.model.script += [EVERYTHING, EVERYTHING, "Yes."]
    with thinker.anthropic.messages.stream(messages=ASK, **options) as stream:
        streamed = stream.get_final_message()
    whole = thinker.anthropic.messages.create(messages=ASK, **options)
    anthropic.types.Message.model_validate(whole.to_dict())
    for message in (streamed, whole):
        thought, text, weather, now = message.content
        assert (thought.thinking, text.text, message.stop_reason) == (
            "Hm.",
            "Let me see.",
            "tool_use",
        )
        assert (weather.name, weather.input, now.input) == ("weather", json.loads(ARGUMENTS), {})
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": "drizzle"} for c in (weather, now)
    ]
    turns = [
        *ASK,
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": results},
    ]
    final = thinker.anthropic.messages.create(messages=turns, **options)
    assert (final.content[0].text, final.stop_reason) == ("Yes.", "end_turn")
    assert (
        f"system: Be brief.\nuser: Rain?\nassistant: Let me see.<tool_call>\n{WEATHER}"
        in thinker.model.prompt
    )
    assert thinker.model.prompt.count("tool: drizzle") == 2
    counted = thinker.anthropic.messages.count_tokens(
        model="m", messages=turns, tools=tools, system="Be brief."
    )
    assert counted.input_tokens == final.usage.input_tokens == len(thinker.model.jobs[-1].prompt)


def test_each_sdk_raises_on_an_error_mid_stream(thinker):
    streams = [
        lambda: thinker.client.chat.completions.create(model="m", messages=ASK, stream=True),
        lambda: thinker.client.responses.create(model="m", input="a", stream=True),
        lambda: thinker.anthropic.messages.create(
            model="m", messages=ASK, max_tokens=9, stream=True
        ),
    ]
    for start in streams:
        thinker.model.script += ["Some text", UnavailableError("It has gone.")]
        stream = start()
        with pytest.raises((openai.APIError, anthropic.APIError), match="It has gone"):
            list(stream)


def test_a_completion_reports_a_function_call_only_with_functions(thinker):
    for extra, reason in (({"functions": FUNCTIONS}, "function_call"), ({}, "stop")):
        thinker.model.script.append("Action: now\nObservation: lies")
        reply = thinker.client.completions.create(
            model="m", prompt="a", stop="Observation:", extra_body=extra
        )
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Action: now\n", reason)


def test_a_call_survives_lost_replicas_but_retries_are_bounded(thinker):
    lost, text = ReplicaLostError("Lost."), TWO_CALLS["hermes"]
    thinker.model.script += [text[:30], lost, "", lost, text[30:]]
    [choice] = thinker.client.chat.completions.create(model="m", messages=ASK, tools=TOOLS).choices
    assert calls_of(choice) == [("weather", ARGUMENTS), ("now", "{}")]
    assert thinker.model.tokenizer.decode(thinker.model.jobs[-1].generated) == text[:30]
    thinker.model.script += ["", lost] * 3
    with pytest.raises(openai.InternalServerError, match="keep dying"):
        thinker.client.chat.completions.create(model="m", messages=ASK)
