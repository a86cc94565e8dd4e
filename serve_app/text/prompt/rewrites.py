"""Ways to say the same conversation in a shape that a stricter template takes.

None loses text, and none moves text to an earlier turn, which would spoil the prefix cache.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from serve_app.text.prompt.messages import Message, joined, merged, parts, with_results, without

Rewrite = Callable[[list[Message]], list[Message]]


def tidy(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """What every template gets: one leading system message, and no empty turn of the assistant."""
    *earlier, last = map(_with_mappings_as_arguments, messages)
    said = [m for m in earlier if m["role"] != "assistant" or m["content"] or "tool_calls" in m]
    kept: list[Message] = []
    for message in (*said, last):
        previous = kept[-1] if kept else {"role": None}
        is_leading_system = len(kept) == 1 and previous["role"] == message["role"] == "system"
        introduces_calls = _is_plain_assistant(previous) and "tool_calls" in message
        kept.append(
            merged(kept.pop(), message) if is_leading_system or introduces_calls else message
        )
    return _match_results_to_calls(kept)


def merge_neighbours(messages: list[Message]) -> list[Message]:
    def are_one_turn(previous: Message, message: Message) -> bool:
        is_mergeable = previous["role"] == "user" or _is_plain_assistant(previous)
        return is_mergeable and previous["role"] == message["role"]

    return _merge_where(are_one_turn, messages)


def user_speaks_first(messages: list[Message]) -> list[Message]:
    start = int(messages[0]["role"] == "system")
    if start < len(messages) and messages[start]["role"] == "user":
        return messages
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def first_system_as_user(messages: list[Message]) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return messages
    as_user = first | {"role": "user"}
    if rest and rest[0]["role"] == "user":
        return [merged(as_user, rest[0]), *rest[1:]]
    return [as_user, *rest]


def late_system_as_user(messages: list[Message]) -> list[Message]:
    first, *rest = messages
    return [first, *(m | {"role": "user"} if m["role"] == "system" else m for m in rest)]


def user_text_into_result(messages: list[Message]) -> list[Message]:
    return _merge_where(lambda one, next: (one["role"], next["role"]) == ("tool", "user"), messages)


def short_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    changed = [dict(message) for message in messages]
    for message in changed:
        if "tool_call_id" in message:
            message["tool_call_id"] = short(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": short(call["id"])} for call in calls]
    return changed


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    changed = []
    for message, results in with_results(messages):
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            changed += [message, *results]
            continue
        unwritten = deque(results)  # they are in the order of their calls
        for call in calls:
            changed.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}  # the text goes with the first call
            if unwritten and unwritten[0].get("tool_call_id") == call["id"]:
                changed.append(unwritten.popleft())
        changed += unwritten
    return changed


def text_before_calls(messages: list[Message]) -> list[Message]:
    changed = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            changed.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        changed.append(message)
    return changed


def text_into_first_result(messages: list[Message]) -> list[Message]:
    """For templates that neither write a text beside calls, nor allow it a turn of its own."""
    changed = []
    for message, results in with_results(messages):
        if message["content"] and results:
            said = joined("With this call, the assistant wrote:", message["content"], between=" ")
            results[0] = results[0] | {"content": joined(said, results[0]["content"])}
            message = message | {"content": ""}
        changed += [message, *results]
    return changed


def answer_every_call(messages: list[Message]) -> list[Message]:
    """A user may interrupt a call, and then it has no result."""
    changed = []
    for message, results in with_results(messages):
        if not results and message is not messages[-1]:
            results = [
                {"role": "tool", "content": "(no result)", "tool_call_id": call["id"]}
                for call in message.get("tool_calls", [])
            ]
        changed += [message, *results]
    return changed


def lone_results_as_user(messages: list[Message]) -> list[Message]:
    """A client that trims its history may keep a result and drop the call."""
    changed = []
    for message, results in with_results(messages):
        if message["role"] == "tool":
            content = joined("A tool returned:", message["content"], between=" ")
            message = {"role": "user", "content": content}
        changed += [message, *results]
    return changed


def reasoning_as_thinking_key(messages: list[Message]) -> list[Message]:
    return [
        m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m
        for m in messages
    ]


def reasoning_as_thinking_part(messages: list[Message]) -> list[Message]:
    changed = []
    for message in messages:
        if message["role"] == "assistant" and "reasoning_content" in message:
            thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
            content = [thinking, *parts(message["content"])]
            message = without(message, "reasoning_content") | {"content": content}
        changed.append(message)
    return changed


def _merge_where(
    belong_together: Callable[[Message, Message], bool], messages: list[Message]
) -> list[Message]:
    kept: list[Message] = []
    for message in messages:
        is_joined = kept and belong_together(kept[-1], message)
        kept.append(merged(kept.pop(), message) if is_joined else message)
    return kept


def _is_plain_assistant(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _match_results_to_calls(messages: list[Message]) -> list[Message]:
    """Clients pair a result with its call by an id. Templates do by order, or by name."""
    changed = []
    for message, results in with_results(messages):
        changed.append(message)
        by_id: dict[str | None, deque[Message]] = defaultdict(deque)
        for result in results:
            by_id[result.get("tool_call_id")].append(result)
        for call in message.get("tool_calls", ()):
            if own := by_id[call["id"]]:
                changed.append({"name": call["function"]["name"], **own.popleft()})
        changed += ({"name": "tool", **result} for rest in by_id.values() for result in rest)
    return changed


def _with_mappings_as_arguments(message: Mapping[str, Any]) -> Message:
    """A broken call may come back, and templates iterate over its arguments."""
    changed = {"content": "", **without(message, "tool_calls")}
    for call in message.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, Mapping):
            call = call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}
        changed.setdefault("tool_calls", []).append(call)
    return changed
