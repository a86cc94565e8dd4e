"""Small operations on messages, in the shape that `Chat` describes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Message = dict[str, Any]
Content = str | list[dict[str, Any]]


def parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(*contents: Content, between: str = "\n\n") -> Content:
    """One content from those that are not empty."""
    pieces = [piece for content in contents if content for piece in (between, content)][1:]
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "".join(texts)
    return [part for piece in pieces if piece for part in parts(piece)]


def merged(first: Message, second: Message) -> Message:
    """Two neighbours as one message, with the role of the first."""
    message = {**second, **first, "content": joined(first["content"], second["content"])}
    if reasoning := joined(*(one.get("reasoning_content", "") for one in (first, second))):
        message["reasoning_content"] = reasoning
    return message


def without(message: Mapping[str, Any], *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def with_results(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the results that answer its calls. A result with no call stands alone."""
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        results = []
        while "tool_calls" in message and position < len(messages):
            if messages[position]["role"] != "tool":
                break
            results.append(messages[position])
            position += 1
        yield message, results
