"""Thirty questions that each need one tool call. Questions and answers are model-labelled."""

from typing import Any, NamedTuple

Json = dict[str, Any]


class Question(NamedTuple):
    """What a user asks, the tools on offer, and the call that answers it."""

    text: str
    tools: list[Json]
    name: str
    arguments: Json


def _tool(name: str, description: str, /, **parameters: Json) -> Json:
    schema = {"type": "object", "properties": parameters, "required": list(parameters)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def _value(kind: str, description: str, **more: Any) -> Json:
    return {"type": kind, "description": description, **more}


_TRAVEL = [
    _tool("get_weather", "Get the current weather in a city.", city=_value("string", "The city")),
    _tool(
        "convert_currency",
        "Convert money from one currency to another.",
        amount=_value("number", "How much money"),
        source=_value("string", "The currency to convert from, as a three-letter code"),
        target=_value("string", "The currency to convert to, as a three-letter code"),
    ),
    _tool(
        "book_hotel",
        "Book a hotel room.",
        city=_value("string", "The city"),
        nights=_value("integer", "The number of nights"),
    ),
]
_HOME = [
    _tool(
        "switch_light",
        "Turn the light of a room on or off.",
        room=_value("string", "The room", enum=["kitchen", "bedroom", "garage"]),
        on=_value("boolean", "True for on, false for off"),
    ),
    _tool("set_timer", "Start a countdown.", minutes=_value("integer", "Its length in minutes")),
    _tool(
        "add_to_shopping_list",
        "Add things to the shopping list.",
        items=_value("array", "The things to buy", items={"type": "string"}),
    ),
    _tool("get_time", "Tell the current time."),
]
_CODE = [
    _tool("read_file", "Show the contents of a file.", path=_value("string", "The file's path")),
    _tool(
        "move_file",
        "Move or rename a file.",
        source=_value("string", "Its present path"),
        destination=_value("string", "Its new path"),
    ),
    _tool(
        "search_code",
        "Find the lines that contain a word.",
        word=_value("string", "The word to find"),
        folder=_value("string", "The folder to search"),
    ),
    _tool("close_ticket", "Close a ticket.", number=_value("integer", "The ticket's number")),
]


def _ask(tools: list[Json], name: str, *cases: tuple[Any, ...]) -> list[Question]:
    """Each case is a question, and then the arguments in the order of the tool's parameters."""
    [function] = [tool["function"] for tool in tools if tool["function"]["name"] == name]
    keys = function["parameters"]["properties"]
    return [
        Question(text, tools, name, dict(zip(keys, values, strict=True))) for text, *values in cases
    ]


QUESTIONS = [
    *_ask(
        _TRAVEL,
        "get_weather",
        ("What's the weather like in Lisbon?", "Lisbon"),
        ("Do I need an umbrella in Glasgow right now?", "Glasgow"),
        ("I land in Nairobi in an hour. How hot is it there?", "Nairobi"),
    ),
    *_ask(
        _TRAVEL,
        "convert_currency",
        ("Convert 250 USD to EUR.", 250, "USD", "EUR"),
        ("How many Japanese yen do I get for 80 British pounds?", 80, "GBP", "JPY"),
        ("Lunch was 19.5 CHF. What is that in US dollars?", 19.5, "CHF", "USD"),
        ("I have 1200 euros and want Canadian dollars.", 1200, "EUR", "CAD"),
    ),
    *_ask(
        _TRAVEL,
        "book_hotel",
        ("Book me a hotel in Vienna for 3 nights.", "Vienna", 3),
        ("I need somewhere to sleep in Seoul for two nights.", "Seoul", 2),
        ("Reserve a room in Lima for a week.", "Lima", 7),
    ),
    *_ask(
        _HOME,
        "switch_light",
        ("Turn on the kitchen light.", "kitchen", True),
        ("Switch the light off in the garage.", "garage", False),
        ("It's too dark in the bedroom.", "bedroom", True),
    ),
    *_ask(
        _HOME,
        "set_timer",
        ("Set a timer for 12 minutes.", 12),
        ("The bread needs half an hour. Count it down for me.", 30),
        ("Start a two-hour timer.", 120),
    ),
    *_ask(
        _HOME,
        "add_to_shopping_list",
        ("Put milk, eggs and rice on my shopping list.", ["milk", "eggs", "rice"]),
        ("We're out of coffee, so note that we have to buy some.", ["coffee"]),
    ),
    *_ask(_HOME, "get_time", ("What time is it?",), ("How late is it now?",)),
    *_ask(
        _CODE,
        "read_file",
        ("Show me src/main.py.", "src/main.py"),
        ("What does the file docs/install.md say?", "docs/install.md"),
        ("Open config.yaml so that I can check the port.", "config.yaml"),
    ),
    *_ask(
        _CODE,
        "move_file",
        ("Rename notes.txt to todo.txt.", "notes.txt", "todo.txt"),
        ("The file util.py should be at lib/util.py instead.", "util.py", "lib/util.py"),
    ),
    *_ask(
        _CODE,
        "search_code",
        ("Search the tests folder for the word timeout.", "timeout", "tests"),
        ("Where in src is parse_args used?", "parse_args", "src"),
        ("Find every FIXME under lib.", "FIXME", "lib"),
    ),
    *_ask(
        _CODE,
        "close_ticket",
        ("Close ticket 482.", 482),
        ("The bug in #97 is fixed, so we are done with that ticket.", 97),
    ),
]
