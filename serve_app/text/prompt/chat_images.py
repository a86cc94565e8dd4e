"""Which images of a chat the model gets."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from serve_app.catalog import ModelSpec
from serve_app.errors import RequestError
from serve_app.text.prompt.images import load_image
from serve_app.text.prompt.messages import Message, parts

_LEFT_OUT = "[An image, which this model cannot be shown]"
_FOLLOWS = "[An image, shown below]"
_NEEDS_PROCESSOR = (
    "This model takes no images in 'messages' until its image processor loads. That needs a chat "
    "template, and for most models torchvision: run 'pip install torchvision' on the server."
)


def with_loaded_images(
    messages: Sequence[Mapping[str, Any]], spec: ModelSpec, sees_images: bool
) -> list[Message]:
    """Decoded here: given a URL, transformers would fetch it, or open it as a path."""
    most = spec.limits.images if sees_images else 0
    if _count_images(m for m in messages if m["role"] != "tool") > most:
        if spec.sees_images and spec.limits.images and not sees_images:
            raise RequestError(_NEEDS_PROCESSOR, "messages")
        allowed = f"at most {most}" if most else "no"
        raise RequestError(f"This model takes {allowed} images in 'messages'.", "messages")
    loader = _ImageLoader(spec, surplus=_count_images(messages) - most)
    loaded: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        group = list(run)
        loaded += loader.results(group) if are_results else map(loader.message, group)
    return loaded


class _ImageLoader:
    """Loads the images of one chat.

    A tool's image that the model cannot take becomes a note. It stays in the client's history, so
    a refusal would fail every later turn.
    """

    def __init__(self, spec: ModelSpec, surplus: int) -> None:
        self._spec = spec
        self._surplus = surplus  # so many of the tools' images are left out, oldest first

    def message(self, message: Mapping[str, Any]) -> Message:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = [self._load(part) if part["type"] == "image" else part for part in content]
        return {**message, "content": content}

    def results(self, results: Iterable[Mapping[str, Any]]) -> list[Message]:
        """Their images follow in a user's message, since few templates take one in a result."""
        images: list[dict[str, Any]] = []
        messages = []
        for result in results:
            texts = [self._text_for(part, images) for part in parts(result["content"])]
            messages.append({**result, "content": "\n".join(texts)})
        return [*messages, {"role": "user", "content": images}] if images else messages

    def _text_for(self, part: dict[str, Any], images: list[dict[str, Any]]) -> str:
        if part["type"] != "image":
            return str(part["text"])
        self._surplus -= 1
        if self._surplus < 0:
            with suppress(RequestError):
                images.append(self._load(part))
                return _FOLLOWS
        return _LEFT_OUT

    def _load(self, part: dict[str, Any]) -> dict[str, Any]:
        spec = self._spec
        image = load_image(part["url"], spec.config.image_hosts, spec.limits.image_pixels)
        return {"type": "image", "image": image}


def _count_images(messages: Iterable[Mapping[str, Any]]) -> int:
    return sum(part["type"] == "image" for m in messages for part in parts(m.get("content") or ""))
