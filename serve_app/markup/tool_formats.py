"""The ways in which models call tools. The first whose signs a template has is its format."""

from typing import Any

from serve_app.markup.notations import GEMMA, KEYWORDS, tags
from serve_app.markup.syntax import CallSyntax, ToolFormat

OBSERVATION = "Observation:"
JSON_CALL = '{"name": "$name", "arguments": $arguments}'
LLAMA_CALL = '{"name": "$name", "parameters": $arguments}'
PYTHON_CALL = "$name($arguments"


def listed(call: str, opening: str, closing: str = "", **more: Any) -> CallSyntax:
    """Calls as the items of one list in square brackets."""
    return CallSyntax(
        call,
        trigger=opening or None,
        opening=f"{opening}[",
        separator=", ",
        closing=f"]{closing}",
        **more,
    )


_REACT_INSTRUCTIONS = """You can use these tools:

$tool_lines

To use a tool, write these lines and stop:
Thought: why you need it
Action: the tool's name
Action Input: its arguments, as a JSON object

The result comes back in a line that starts with "Observation:". When you can answer, write:
Final Answer: your answer"""

# The model calls a tool whenever it can, so both texts push it the other way.
_SMOLLM2_RESULT = """<tool_response>
$result
</tool_response>
Tell me the answer in a sentence, using this result."""
_SMOLLM2_INSTRUCTIONS = """You are an expert at calling functions. These are your tools:
<tools>$tools</tools>

First check whether one of them is meant for the user's question. Many questions are about \
something else.
If none is, do not call anything: point that out, or answer in plain text.
If one is, write the calls in exactly this format, with arguments of the right types:
<tool_call>[
{"name": "function_name", "arguments": {"parameter": "value"}}
]</tool_call>"""

REACT = ToolFormat(
    "react",
    signs=(),  # it needs nothing of a template, and so serves for all that have no other format
    # One call a turn: the model expects an observation next, and would call for ever instead.
    syntaxes=(CallSyntax("Action: $name\nAction Input: $arguments", None, separator=None),),
    labels=("Final Answer:",),
    thought_label="Thought:",
    turn_end=OBSERVATION,
    instructions=_REACT_INSTRUCTIONS,
    result=f"{OBSERVATION} $result",
    plain_roles=True,
)

_FORMATS = (
    ToolFormat(
        "harmony",
        signs=(("<|channel|>commentary", "functions."),),
        syntaxes=(
            CallSyntax(
                "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
                trigger="<|channel|>commentary to=",
                separator=None,
            ),
            CallSyntax(
                "<|channel|>commentary to=functions.$name json<|message|>$arguments",
                trigger="<|channel|>commentary to=",
                separator=None,
            ),
            CallSyntax(
                " to=functions.$name<|channel|>commentary json<|message|>$arguments",
                trigger="to=functions.",
                separator=None,
            ),
        ),
        turn_end="<|call|>",
    ),
    ToolFormat(
        "gemma4",
        signs=(("<|tool_call>call:",),),
        syntaxes=(
            CallSyntax(
                "<|tool_call>call:$name$arguments<tool_call|>", "<|tool_call>", notation=GEMMA
            ),
        ),
        turn_end="<|tool_response>",
    ),
    ToolFormat(
        "qwen3-coder",
        signs=(("<tool_call>", "<function=", "<parameter="),),
        syntaxes=(
            CallSyntax(
                "<tool_call>\n<function=$name>\n$arguments\n</tool_call>",
                trigger="<tool_call>",
                separator="\n",
                notation=tags("<parameter=", ">\n", "\n</parameter>\n", "</function>"),
            ),
        ),
    ),
    ToolFormat(
        "glm4.7",
        signs=(("</arg_key><arg_value>",),),
        syntaxes=(
            CallSyntax(
                "<tool_call>$name$arguments",
                trigger="<tool_call>",
                notation=tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
            ),
        ),
    ),
    ToolFormat(
        "glm4.5",
        signs=(("<arg_key>",),),
        syntaxes=(
            CallSyntax(
                "<tool_call>$name\n$arguments",
                trigger="<tool_call>",
                separator="\n",
                notation=tags(
                    "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>"
                ),
            ),
        ),
    ),
    ToolFormat(
        "hermes",
        signs=(("<tool_call>", "tools"), ("named SmolLM", "/no_think")),
        syntaxes=(
            CallSyntax(f"<tool_call>\n{JSON_CALL}\n</tool_call>", "<tool_call>", separator="\n"),
        ),
    ),
    ToolFormat(
        "smollm2",
        signs=(("named SmolLM",),),
        syntaxes=(listed(JSON_CALL, "<tool_call>", "</tool_call>"),),
        forces_one_call=True,
        instructions=_SMOLLM2_INSTRUCTIONS,
        result=_SMOLLM2_RESULT,
        plain_roles=True,
    ),
    ToolFormat(
        "mistral-args",
        signs=(("[TOOL_CALLS]", "[ARGS]"),),
        syntaxes=(
            CallSyntax(
                "[TOOL_CALLS]$name$id[ARGS]$arguments", "[TOOL_CALLS]", call_id="[CALL_ID]$id"
            ),
        ),
    ),
    ToolFormat(
        "mistral",
        signs=(("[TOOL_CALLS]",),),
        syntaxes=(
            listed(
                '{"name": "$name", "arguments": $arguments$id}',
                "[TOOL_CALLS]",
                call_id=', "id": "$id"',
            ),
        ),
    ),
    ToolFormat(
        "deepseek-r1",
        signs=(("<｜tool▁calls▁begin｜>", "```json"),),
        syntaxes=(
            CallSyntax(
                "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n"
                "```json\n$arguments\n```<｜tool▁call▁end｜>",
                trigger="<｜tool▁calls▁begin｜>",
                opening="<｜tool▁calls▁begin｜>",
                separator="\n",
                closing="<｜tool▁calls▁end｜>",
            ),
        ),
    ),
    ToolFormat(
        "deepseek-v3.1",
        signs=(("<｜tool▁calls▁begin｜>",),),
        syntaxes=(
            CallSyntax(
                "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
                trigger="<｜tool▁calls▁begin｜>",
                opening="<｜tool▁calls▁begin｜>",
                closing="<｜tool▁calls▁end｜>",
            ),
        ),
    ),
    ToolFormat(
        "lfm2",
        signs=(("<|tool_call_start|>",),),
        syntaxes=(
            listed(PYTHON_CALL, "<|tool_call_start|>", "<|tool_call_end|>", notation=KEYWORDS),
        ),
    ),
    ToolFormat(
        "granite3",
        signs=(("<|tool_call|>", "<|start_of_role|>"),),
        syntaxes=(listed(JSON_CALL, "<|tool_call|>"),),
    ),
    ToolFormat(
        "phi4-mini",
        signs=(("<|tool|>", "<|/tool|>"),),
        syntaxes=(listed(JSON_CALL, "<|tool_call|>", "<|/tool_call|>"), listed(JSON_CALL, "")),
        instructions="<|tool|>$functions<|/tool|>",
    ),
    ToolFormat(
        "llama4",
        signs=(("<|header_start|>", "ipython"),),
        syntaxes=(CallSyntax(LLAMA_CALL, None), listed(PYTHON_CALL, "", notation=KEYWORDS)),
        labels=("<|python_start|>", "<|python_end|>"),
    ),
    ToolFormat(
        "llama3",
        signs=(("ipython", "tools"),),
        syntaxes=(
            CallSyntax(LLAMA_CALL, None, separator="; "),
            CallSyntax('{"type": "function", ' + LLAMA_CALL[1:], None, separator="; "),
            listed(PYTHON_CALL, "", notation=KEYWORDS),
        ),
        labels=("<|python_tag|>",),
    ),
    REACT,
)

TOOL_FORMATS = {entry.name: entry for entry in _FORMATS}
