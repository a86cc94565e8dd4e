"""Calling the manager from an ingress, with its failures as errors that a client can be told."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from serve_app.errors import RequestError, UnavailableError, first_line

_QUICK_S = 8.0  # less than Prometheus waits for a scrape


async def answer_of(response: Any, timeout_s: float | None = _QUICK_S) -> Any:
    """The result of a call to the manager. It returns its refusals, and they are raised here."""
    with reaching_the_manager():
        try:
            async with asyncio.timeout(timeout_s):
                result = await response
        except TimeoutError:
            response.cancel()
            raise UnavailableError("The server's manager does not answer.") from None
    if isinstance(result, RequestError):
        raise result
    return result


@contextmanager
def reaching_the_manager() -> Iterator[None]:
    try:
        yield
    except (RayError, RayServeException) as error:
        logging.getLogger("ray.serve").error("A call to the manager failed", exc_info=error)
        cause = first_line(getattr(error, "cause", error))
        raise UnavailableError(f"The server's manager failed: {cause}") from error
