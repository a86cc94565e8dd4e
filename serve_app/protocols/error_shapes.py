"""An error in the shape of each API. The proxy uses this too, so it imports little."""

from typing import Any

from starlette.responses import JSONResponse, Response

from serve_app.errors import ContextOverflowError, RequestError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def shaped_error(route: str, problem: RequestError) -> Response:
    if is_ollamas(route):
        return error_response(problem, ollama_error(problem))
    shape = anthropic_error if route.startswith("/v1/messages") else openai_error
    return error_response(problem, shape(problem))


def error_response(problem: RequestError, body: dict[str, Any]) -> Response:
    response = JSONResponse(body, problem.status)
    if problem.status in (429, 503):
        response.headers["Retry-After"] = str(problem.retry_after_s)
    if problem.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    }


def anthropic_error(error: RequestError) -> dict[str, Any]:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    message = error.message
    if isinstance(error, ContextOverflowError) and error.prompt_tokens:
        # Claude Code shortens its history when it reads these words.
        most = error.max_context - 1
        message = f"prompt is too long: {error.prompt_tokens} tokens > {most} maximum. {message}"
    kind = _ANTHROPIC_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": message}}


def is_ollamas(route: str) -> bool:
    return route.startswith("/api/")


def ollama_error(error: RequestError) -> dict[str, Any]:
    return {"error": error.message}
