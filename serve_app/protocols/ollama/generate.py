"""POST /api/generate"""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.errors import RequestError
from serve_app.protocols import wire
from serve_app.protocols.http import read_body
from serve_app.protocols.ollama.chat import content_parts
from serve_app.protocols.ollama.replies import Reply
from serve_app.protocols.ollama.schema import AnswerBody
from serve_app.protocols.wire import Items, Json
from serve_app.service import Service
from serve_app.types import Chat, Delta, ModelCard, Prompt, Text


class GenerateBody(AnswerBody):
    """The body of a generate request. With nothing to answer, it loads or unloads the model."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"template": ("",), "context": ([],)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Items[str] = Field([])


async def generate(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, GenerateBody)
    reply = Reply(http, body, _shape)
    if not (body.prompt or body.suffix or body.images):
        return await reply.load_or_unload(service)
    card = body.card(service, "generate")
    request = body.request(card, await _prompt(service, card, body))
    return await reply.answer(await service.prepare(request))


async def _prompt(service: Service, card: ModelCard, body: GenerateBody) -> Prompt:
    if body.raw and (body.system or body.images):
        raise RequestError("With 'raw', there can be no 'system' or 'images'.", "raw")
    if body.suffix and body.images:
        raise RequestError("With 'suffix', there can be no 'images'.", "suffix")
    if body.raw or body.suffix:
        return Text(body.prompt, suffix=body.suffix)
    is_bare = not (body.system or body.images)
    if is_bare and not (await service.tokenizers.info(card.base))["chat_template"]:
        return Text(body.prompt)  # a base model continues it
    system = [wire.message("system", [wire.text_part(body.system)])] if body.system else []
    user = wire.message("user", content_parts(body.prompt, body.images))
    return Chat([*system, user], template_options=body.template_options)


def _shape(delta: Delta) -> Json:
    return {"response": delta.text} | ({"thinking": delta.reasoning} if delta.reasoning else {})
