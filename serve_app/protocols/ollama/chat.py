"""POST /api/chat"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from serve_app.protocols import wire
from serve_app.protocols.http import read_body
from serve_app.protocols.limits import AtMost
from serve_app.protocols.ollama.replies import Reply, tool_calls
from serve_app.protocols.ollama.schema import AnswerBody
from serve_app.protocols.openai.conversation import FunctionCall, FunctionTool
from serve_app.protocols.wire import Items, Json, ToolList, Wire
from serve_app.service import Service
from serve_app.types import Chat, Delta


class PastCall(Wire):
    """A call in an earlier message."""

    id: str = ""
    function: FunctionCall


class OllamaMessage(Wire):
    """One message of a chat. Its images are bare base64."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field([])
    tool_calls: Items[PastCall] = Field([])
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaChatBody(AnswerBody):
    """The body of a chat request. With no messages, it loads or unloads the model."""

    messages: Annotated[Items[OllamaMessage], BeforeValidator(AtMost("messages"))] = Field([])
    tools: ToolList[FunctionTool] = Field([])

    def chat(self) -> Chat:
        last = self.messages[-1]
        offered = [tool.function.tool() for tool in self.tools]
        return Chat(
            list(_for_chat(self.messages)),
            wire.tool_use(offered, "auto", only=None, parallel=True),
            self.template_options,
            continue_final=last.role == "assistant" and bool(last.content) and not last.tool_calls,
        )


async def chat(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, OllamaChatBody)
    reply = Reply(http, body, _shape)
    if not body.messages:
        return await reply.load_or_unload(service)
    request = body.request(body.card(service, "generate"), body.chat(), bool(body.tools))
    return await reply.answer(await service.prepare(request))


def content_parts(text: str, images: Sequence[str]) -> list[Json]:
    parts = [wire.image_part(f"data:;base64,{image}") for image in images]
    return [*parts, wire.text_part(text)]


def _for_chat(messages: Sequence[OllamaMessage]) -> Iterator[Json]:
    """Templates pair a result with its call by an id, which Ollama's clients leave out."""
    ids = (f"call{number:05}" for number in itertools.count())
    unanswered: list[Json] = []
    for message in messages:
        calls = [
            wire.tool_call(call.id or next(ids), call.function.name, call.function.arguments)
            for call in message.tool_calls
        ]
        if calls:
            unanswered = calls[: wire.MAX_TOOLS]  # each result searches it
        yield wire.message(
            message.role,
            content_parts(message.content, message.images),
            name=message.tool_name,
            reasoning_content=message.thinking,
            tool_calls=calls,
            tool_call_id=_claim_call(message, unanswered) if message.role == "tool" else None,
        )


def _claim_call(result: OllamaMessage, unanswered: list[Json]) -> str:
    """The id of the first call that `result` can answer."""
    if result.tool_call_id:
        return result.tool_call_id
    for index, call in enumerate(unanswered):
        if result.tool_name in ("", call["function"]["name"]):
            return str(unanswered.pop(index)["id"])
    return "call"


def _shape(delta: Delta) -> Json:
    extras = {"thinking": delta.reasoning, "tool_calls": list(tool_calls(delta.calls))}
    present = {key: value for key, value in extras.items() if value}
    return {"message": {"role": "assistant", "content": delta.text, **present}}
