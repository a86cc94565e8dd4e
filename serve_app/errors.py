"""Errors that users see. Each message is one line that names the cause."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class SetupError(Exception):
    """The config, or a model that it names, cannot be served."""


class UnsupportedError(SetupError):
    """One runner cannot serve a model, though another may."""


class RequestError(Exception):
    """One request cannot be answered. Each protocol gives this its own shape."""

    status = 400
    code: str | None = None
    retry_after_s = 1  # for 429 and 503

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message, field)  # both, so that pickling keeps them
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return self.message


class ContextOverflowError(RequestError):
    """The prompt leaves no room in the model's context."""

    code = "context_length_exceeded"
    prompt_tokens = 0  # or a lower bound of them
    max_context = 0


class UnknownModelError(RequestError):
    """The request names a model that is not served."""

    status = 404
    code = "model_not_found"


class ForbiddenError(RequestError):
    """The caller may not do this, or the config lets nobody do it."""

    status = 403
    code = "permission_denied"


class TooLargeError(RequestError):
    """The request is above one of the limits on size."""

    status = 413


class OverloadedError(RequestError):
    """The model's queue is full."""

    status = 429
    code = "rate_limit_exceeded"


class GenerationError(RequestError):
    """The model or the server failed on a request that was valid."""

    status = 500


class UnavailableError(RequestError):
    """Nothing can answer the request now, though something may later."""

    status = 503


class ReplicaLostError(UnavailableError):
    """The replica died. Another can continue the answer."""


@contextmanager
def naming_model(name: str) -> Iterator[None]:
    """Say which model a SetupError is about."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"model {name!r}: {error}") from None


def context_overflow(limit: int, tokens: int | str, field: str) -> ContextOverflowError:
    # Clients such as LiteLLM know an overflow by these opening words.
    error = ContextOverflowError(
        f"This model's maximum context length is {limit} tokens, but '{field}' has {tokens} "
        "tokens, which leaves no room for an answer.",
        field,
    )
    error.prompt_tokens = int(str(tokens).removeprefix("at least "))
    error.max_context = limit
    return error


def input_too_long(limit: int, tokens: int | str, field: str) -> ContextOverflowError:
    return ContextOverflowError(
        f"This model's maximum context length is {limit} tokens, but '{field}' has {tokens} "
        "tokens. Shorten it, or set 'truncate' in the request or the config.",
        field,
    )


def unknown_token(token: int, vocabulary: int, field: str) -> RequestError:
    problem = f"'{field}' has token id {token}; ids run from 0 to {vocabulary - 1}."
    return RequestError(problem, field)


def for_client(error: Exception) -> RequestError:
    """A fault of ours goes to the log, and the client hears only that there was one."""
    if isinstance(error, RequestError):
        return error
    logging.getLogger("ray.serve").error("A request failed", exc_info=error)
    return GenerationError("The server failed on this request; its log has the details.")


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def describe_invalid(error: "ValidationError") -> tuple[str, str]:
    """The path of the first invalid field, such as `messages[0].role`, and what is wrong."""
    first = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
    # Names in angle brackets tag the arms of a union, and are no part of the input.
    path = "".join(step for step in steps if not step.startswith(".<"))
    return path.removeprefix("."), first["msg"].removeprefix("Value error, ")


def invalid_value(origin: str, error: "ValidationError") -> str:
    """`origin: path: problem`, without the path if the fault is in no one field."""
    path, problem = describe_invalid(error)
    return ": ".join(part for part in (origin, path, problem) if part)
