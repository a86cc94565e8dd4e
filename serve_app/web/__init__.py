"""The page at `/`: a chat and a live view. Its files are served as they are, with no build step."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, HTTPException, Response

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Trusted Types make the browser refuse to parse any string as markup, should the page ever try.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page(api: FastAPI) -> None:
    # Read once: nothing may block the ingress's loop, and no request can name another file.
    found = (files(__name__) / "static").iterdir()
    contents = {
        file.name: file.read_bytes() for file in found if PurePath(file.name).suffix in _TYPES
    }

    @api.get("/static/{name}", include_in_schema=False)
    async def static(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], headers=_HEADERS, media_type=_TYPES[PurePath(name).suffix])

    # Ollama's command line asks for the head, to see whether a server is up.
    @api.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return await static("index.html")
