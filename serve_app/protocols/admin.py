"""The operator's routes, /metrics and those under /admin, and who may use them."""

import asyncio
from collections.abc import AsyncGenerator
from datetime import date
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import RootModel

from serve_app.accounts.exposition import CONTENT_TYPE, exposition
from serve_app.errors import ForbiddenError, RequestError
from serve_app.keys import is_loopback
from serve_app.protocols.error_shapes import openai_error
from serve_app.protocols.http import EventStream, context_of, event, read_body, running
from serve_app.protocols.wire import Json
from serve_app.service import Service

_PROGRESS_PERIOD_S = 0.2
_GIVE_KEYS = "mark a key 'admin' in the api_keys_file"


def require_admin(request: Request) -> None:
    """Raise the refusal, unless this request may use the routes under /admin."""
    context = context_of(request.scope)
    if context.keys.required:
        if not context.key.admin:
            raise ForbiddenError(f"This needs an admin key; {_GIVE_KEYS}.")
        return
    if not context.service.manager.is_on_loopback:
        raise ForbiddenError(f"Other machines can reach this server, so {_GIVE_KEYS}.")
    # Any web page can have its visitor's browser call loopback, also under a name of its own.
    host = request.headers.get("host", "")
    if not _is_loopback_address(host):
        raise ForbiddenError(f"Without an admin key, the Host must be loopback; {_GIVE_KEYS}.")
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        raise ForbiddenError("Without an admin key, no other web page may do this.")


def add_admin_routes(api: FastAPI) -> None:
    @api.get("/admin/models", include_in_schema=False)
    async def list_models(request: Request) -> Response:
        return JSONResponse({"models": await _admitted(request).manager.describe()})

    @api.put("/admin/models/{name:path}", include_in_schema=False)
    async def put_model(name: str, request: Request) -> Response:
        service = _admitted(request)
        entry = (await read_body(request, RootModel[dict[str, Any]])).root
        if entry.setdefault("name", name) != name:
            raise RequestError("'name' differs from the name in the path.", "name")
        if "text/event-stream" in request.headers.get("accept", ""):
            return EventStream(_with_progress(service, entry), lambda e: event(openai_error(e)))
        return JSONResponse(await service.add_model(entry))

    @api.delete("/admin/models/{name:path}", include_in_schema=False)
    async def delete_model(name: str, request: Request) -> Response:
        service = _admitted(request)
        files = request.query_params.get("files", "false")
        if files not in ("true", "false"):
            raise RequestError("'files' must be true or false.", "files")
        await service.remove_model(name, files == "true")
        return JSONResponse({"name": name, "removed": True})

    @api.post("/admin/reload", include_in_schema=False)
    async def reload_config(request: Request) -> Response:
        return JSONResponse(await _admitted(request).manager.reload())

    @api.get("/admin/usage", include_in_schema=False)
    async def usage(request: Request) -> Response:
        require_admin(request)
        since = _day(request, "since") or date.min
        until = _day(request, "until") or date.max
        if since > until:
            raise RequestError("'since' is after 'until'.", "since")
        return JSONResponse({"usage": await context_of(request.scope).accounts.usage(since, until)})

    @api.get("/metrics", include_in_schema=False)
    async def metrics(request: Request) -> Response:
        context = context_of(request.scope)
        by_ingress = await context.accounts.metrics()
        status = await context.service.status()
        text = exposition(by_ingress, status["models"], context.key.models)
        return Response(text, media_type=CONTENT_TYPE)


def _day(request: Request, field: str) -> date | None:
    text = request.query_params.get(field)
    try:
        return date.fromisoformat(text) if text else None
    except ValueError:
        raise RequestError(f"'{field}' must be a day, such as 2026-01-31.", field) from None


def _admitted(request: Request) -> Service:
    require_admin(request)
    return context_of(request.scope).service


def _is_loopback_address(address: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{address}").hostname or "")
    except ValueError:
        return False


async def _with_progress(service: Service, entry: Json) -> AsyncGenerator[str]:
    progress: Json = {}

    def note(done: int, total: int) -> None:
        progress.update(downloaded=done, total=total)

    async with running(service.add_model(entry, note)) as change:
        while not change.done():
            await asyncio.wait([change], timeout=_PROGRESS_PERIOD_S)
            if progress:
                yield event(progress)
                progress.clear()
        yield event({"model": change.result()})
    yield "data: [DONE]\n\n"
