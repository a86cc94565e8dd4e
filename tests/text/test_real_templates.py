"""Every real template takes any conversation, and what it writes for a turn is read back."""

import random
import re

import pytest

from serve_app.types import Chat, Tool, Tools
from tests.support.stand_ins import REAL_TEMPLATES, StandIn, calls_in, needs_real_templates

pytestmark = needs_real_templates

FORMATS = {
    "GLM-4.6": "glm4.5",
    "GLM-4.7": "glm4.7",
    "Nemotron|Qwen3-Coder|Qwen3.5|qwen3_6": "qwen3-coder",
    "SmolLM3|Hermes|QwQ|Qwen2.5|Qwen3-0.6B|qwen3_instruct|granite-4": "hermes",
    "Mistral-Small|Ministral|Devstral": "mistral-args",
    "Mistral-Nemo": "mistral",
    "llama4": "llama4",
    "meta-llama": "llama3",
    "R1-Distill": "deepseek-r1",
    "V3.1": "deepseek-v3.1",
    "gemma-4": "gemma4",
    "granite-3.3": "granite3",
    "Phi-4-mini": "phi4-mini",
    "gpt-oss": "harmony",
    "lfm2": "lfm2",
    "gemma-2|gemma3|phi_4": "react",
}
PROPERTIES = {
    "city": {"type": "string", "description": "Its name"},
    "code": {"type": "string", "description": "A string that looks like a number"},
    "days": {"type": "integer", "description": "How many"},
    "metric": {"type": "boolean", "description": "Or imperial"},
    "hours": {"type": "array", "description": "Which", "items": {"type": "number"}},
    "where": {"type": "object", "description": "More", "properties": {"area": {"type": "string"}}},
}
WEATHER = Tool("weather", "Tells the forecast.", {"type": "object", "properties": PROPERTIES})
TOOLS = Tools([WEATHER, Tool("now", "Tells the time.")])
ARGUMENTS = {
    "days": 3,
    "city": 'Saint-Lô "東京" {a}, [b]\nObservation: none',
    "code": "007",
    "metric": True,
    "hours": [6, 18.5],
    "where": {"area": "north"},
}
CALLS = [("weather", ARGUMENTS), ("now", {})]
ASK = {"role": "user", "content": "Rain?"}
END_OF_TURN = (
    r"<\|im_end\|>|</s>|<\|eot(_id)?\|>|<\|end_of_text\|>|<｜end▁of▁sentence｜>|<\|call\|>"
)
END_OF_TURN += r"|<\|return\|>|<turn\|>|<end_of_turn>|<\|tool_response>|<\|end\|></s>"


@pytest.fixture(scope="module", params=REAL_TEMPLATES)
def model(request, tmp_path_factory):
    template = REAL_TEMPLATES[request.param]
    model = StandIn(tmp_path_factory.mktemp("m"), template, marks=template)
    model.name = request.param
    return model


def call(number, name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def conversation(shape):
    """A letter a message: system, user, assistant, tool, a call, two Calls, teXt and a call."""
    messages = []
    unanswered = []
    for index, letter in enumerate(shape):
        role = {"s": "system", "u": "user", "t": "tool"}.get(letter, "assistant")
        message = {"role": role, "content": "" if letter in "cC" else f"text{index}z"}
        for extra in {"c": "a", "C": "ab", "x": "a"}.get(letter, ""):
            new = call(len(unanswered) + 10 * index, "weather", {"city": f"city{index}{extra}z"})
            message.setdefault("tool_calls", []).append(new)
            message["reasoning_content"] = "Hm."
            unanswered.append(new["id"])
        if letter == "t":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "lost"
        elif letter not in "cCx":
            unanswered.clear()
        messages.append(message)
    return messages


def random_shape(seed):
    pieces = ["s", "u", "u", "a", "ct", "Ctt", "xt", "c", "t"]
    return "".join(random.Random(seed).choices(pieces, k=5)) + "u"


SHAPES = [
    *("u", "s", "su", "ssuu", "usu", "suasu", "sus", "uu", "uaau", "au", "sau"),
    *("suct", "suCtt", "suxt", "suctu", "sucts", "suxtauCttau", "uctct", "ucu", "tu", "uact"),
    *map(random_shape, range(12)),
]


def test_its_format_is_known(model):
    [want] = [format for names, format in FORMATS.items() if re.search(names, model.name)]
    assert model.encoder.info()["tool_format"] == want


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_each_conversation_keeps_all_its_text(model, tools):
    for shape in SHAPES:
        messages = conversation(shape)
        prompt = model.prompt(Chat(messages, tools))
        texts = re.findall(r"text\d+z", str(messages))
        assert re.findall(r"text\d+z", prompt) == texts, shape
        assert re.findall(r"city\d+.z", prompt) == re.findall(r"city\d+.z", str(messages)), shape
        assert (WEATHER.description in prompt) == bool(tools), shape


def test_results_are_written_in_the_order_of_their_calls(model):
    *before, first, second = conversation("uCtt")
    in_order = model.prompt(Chat([*before, first, second], TOOLS))
    assert model.prompt(Chat([*before, second, first], TOOLS)) == in_order


def test_an_ordinary_chat_is_rendered_as_transformers_does(model):
    messages = conversation("uau")
    tools = [] if "Hermes" in model.name else None  # its template iterates over them
    want = model.tokenizer.apply_chat_template(
        messages, tools, add_generation_prompt=True, return_dict=False
    )
    assert model.encoder.encode(Chat(messages)).tokens == want


@pytest.mark.parametrize(("earlier", "more"), [("ssuu", "xt"), ("sus", "Ctts"), ("suct", "ctu")])
def test_a_later_prompt_starts_with_the_earlier_one(model, earlier, more):
    moves_its_tools = re.search("Mistral-(Nemo|Small)", model.name)  # to the last user's turn
    tools = None if moves_its_tools else TOOLS
    # Templates drop reasoning once a user has spoken again, so there is none here.
    messages = conversation(earlier + more)
    for message in messages:
        message.pop("reasoning_content", None)
    first = model.prompt(Chat(messages[: len(earlier)], tools, add_generation_prompt=False))
    second = model.prompt(Chat(messages, tools))
    shared = first[: first.rindex(f"text{len(earlier) - 1}z")]
    empty_thought = r"<think>\s*</think>\s*"  # which Qwen's templates keep for the last turns only
    assert re.sub(empty_thought, "", second).startswith(re.sub(empty_thought, "", shared))


def test_reasoning_that_comes_back_reaches_a_template_that_writes_any(model):
    reads_it = re.search(r"reasoning_content|\.thinking|'thinking'\]", REAL_TEMPLATES[model.name])
    prompt = model.prompt(Chat(conversation("uct"), TOOLS))
    assert ("Hm." in prompt) == bool(reads_it or re.search("gemma-2|gemma3|phi_4", model.name))


def written_by_template(model, calls, text):
    """The chat's options, and what the template writes for a turn after its generation prompt."""
    turn = {"role": "assistant", "content": text, "reasoning_content": "Let me think."}
    if "Ministral" in model.name:
        thinking = {"type": "thinking", "thinking": turn["reasoning_content"]}
        turn["content"] = [thinking, {"type": "text", "text": text}]
    if calls:
        turn["tool_calls"] = [call(number, *one) for number, one in enumerate(calls)]
    definitions = [{"type": "function", "function": vars(tool)} for tool in TOOLS.offered[:1]]
    for thinks in (True,) if re.search("QwQ|R1", model.name) else (True, False):
        options = {"tools": definitions, "tokenize": False, "enable_thinking": thinks}
        prompt = model.tokenizer.apply_chat_template([ASK], add_generation_prompt=True, **options)
        whole = model.tokenizer.apply_chat_template([ASK, turn], **options)
        if whole.startswith(prompt):
            break
    else:  # it opens a thought that it leaves out of past turns
        whole = whole.replace(prompt[: prompt.rindex("<think>")], prompt + "Let me think.</think>")
    written = re.split(END_OF_TURN, whole.removeprefix(prompt))[0]
    return {"enable_thinking": thinks}, written


# These templates write no calls. Their models write what the templates' prompts or cards ask for.
JSON_CALLS = '[{"name": "weather", "arguments": {"days": 3}}, {"name": "now", "arguments": {}}]'
WRITTEN_BY_MODEL = {
    "SmolLM3": '<think>\nHm.\n</think>\n<tool_call>\n{"name": "weather", "arguments": {"days": 3}}'
    '\n</tool_call>\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "granite-3.3": f"<think>Hm.</think><|tool_call|>{JSON_CALLS}",
    "Phi-4-mini": f"<|tool_call|>{JSON_CALLS}<|/tool_call|>",
    "Distill-Llama": "Hm.</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function"
    '<｜tool▁sep｜>weather\n```json\n{"days": 3}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    "gemma-2|gemma3|phi_4": 'Thought: Hm.\nAction: weather\nAction Input: {"days": 3}',
}


def any_split(model, text, seed):
    """Other tokens than the tokenizer's own choice, with the control tokens left whole."""
    chance = random.Random(seed)
    added = model.tokenizer.get_added_vocab()
    tokens = []
    for part in re.split(f"({'|'.join(map(re.escape, added))})", text):
        while part:
            size = len(part) if part in added else chance.randint(1, 1 + 3 * seed)
            tokens += model.tokens(part[:size])
            part = part[size:]
    return tokens


def test_a_turn_with_reasoning_and_calls_parses_to_what_went_in(model):
    by_model = [text for names, text in WRITTEN_BY_MODEL.items() if re.search(names, model.name)]
    if by_model:
        options, [written] = {}, by_model
        calls = [("weather", {"days": 3}), ("now", {})][: 1 + ("now" in written)]
        reasoning, text = "Hm." * ("Hm." in written), ""
    else:
        calls = CALLS[:1] if re.search("meta-llama|gpt-oss", model.name) else CALLS
        # Harmony has no place for text beside a call, and Gemma's template puts it after them.
        text = "" if re.search("gpt-oss|gemma-4", model.name) else "I will look."
        options, written = written_by_template(model, calls, text)
        reasoning, text = (said * (said in written) for said in ("Let me think.", text))
    chat = Chat([ASK], TOOLS, options)
    encoded = model.encoder.encode(chat)
    for tokens in (model.tokens(written), *(any_split(model, written, seed) for seed in range(3))):
        got = model.read(chat, encoded, tokens)
        assert (got.reasoning, got.text, calls_in(got)) == (reasoning, text, calls)
        assert got.finish_reason == "tool_calls"
    assert model.allows(encoded, written.rstrip())
    assert not model.allows(encoded, re.sub(r"(?<![\w.])3(?![\w.])", "x", written.rstrip()))


def test_a_turn_with_reasoning_and_text_parses_to_what_went_in(model):
    options, written = written_by_template(model, [], "No rain.")
    for tools in (None, TOOLS):
        chat = Chat([ASK], tools, options)
        encoded = model.encoder.encode(chat)
        got = model.read(chat, encoded, any_split(model, written, 1))
        reasoning = "Let me think." * ("Let me think." in written)
        assert (got.reasoning, got.text.strip(), got.calls) == (reasoning, "No rain.", [])
    assert model.allows(encoded, written)
