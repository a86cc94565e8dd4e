"""POST /api/pull and DELETE /api/delete, which do what the routes under /admin do."""

import asyncio
import hashlib
import re
from collections.abc import AsyncGenerator

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from serve_app.errors import RequestError, UnknownModelError
from serve_app.protocols.admin import require_admin
from serve_app.protocols.http import read_body, running
from serve_app.protocols.ollama.replies import line, line_stream
from serve_app.protocols.ollama.schema import ModelBody, served_name, untagged
from serve_app.protocols.wire import Json
from serve_app.service import Service

_HUB = re.compile(r"^(https://)?(hf|huggingface)\.co/")
_PROGRESS_PERIOD_S = 0.2
_SUCCESS = {"status": "success"}


class PullBody(ModelBody):
    """A model to download and serve."""

    stream: bool = True


async def pull(service: Service, http: HttpRequest) -> Response:
    body = await read_body(http, PullBody)
    name = _required_name(body)
    # Many programs pull their model at each start. That needs no rights, and keeps its settings.
    if served_name(service, name) in service.cards:
        return JSONResponse(_SUCCESS)  # which is also a stream of one line
    require_admin(http)
    entry = _entry(untagged(name))
    if not body.stream:
        await service.add_model(entry)
        return JSONResponse(_SUCCESS)
    progress = _Progress(name)
    return line_stream(progress.lines(service, entry), on_silence=lambda: line(progress.latest))


async def delete(service: Service, http: HttpRequest) -> Response:
    require_admin(http)
    name = _required_name(await read_body(http, ModelBody))
    await service.remove_model(served_name(service, name), files=True)
    return JSONResponse({})


def _required_name(body: ModelBody) -> str:
    if not (body.model or body.name):
        raise RequestError("'model' is required.", "model")
    return body.model or body.name


def _entry(name: str) -> Json:
    """As in Ollama, the model is loaded by its first request, and leaves when it is idle."""
    if "/" not in name:
        raise UnknownModelError(
            f"{name[:200]!r} is not served, and this server cannot pull from Ollama's registry. "
            "Name a model on the Hugging Face hub, as OWNER/NAME.",
            "model",
        )
    return {"name": name, "source": _HUB.sub("", name), "autoscaling": {"min_replicas": 0}}


class _Progress:
    """One pull's lines. All of a model's files count as one layer."""

    def __init__(self, name: str) -> None:
        self.latest: Json = {"status": "pulling manifest"}
        self._digest = hashlib.sha256(name.encode()).hexdigest()

    async def lines(self, service: Service, entry: Json) -> AsyncGenerator[str]:
        sent = self.latest
        yield line(sent)
        async with running(service.add_model(entry, self._note)) as change:
            while not change.done():
                await asyncio.wait([change], timeout=_PROGRESS_PERIOD_S)
                if self.latest != sent:
                    sent = self.latest
                    yield line(sent)
            change.result()
        yield line(_SUCCESS)

    def _note(self, done: int, total: int) -> None:
        layer = {"status": f"pulling {self._digest[:12]}", "digest": f"sha256:{self._digest}"}
        self.latest = {**layer, "total": total, "completed": done}
