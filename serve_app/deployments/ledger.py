"""An ingress's way to the ledger, which the manager keeps."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.accounts.ledger import Reply, Statement
from serve_app.deployments import ray_internals
from serve_app.errors import RequestError, UnavailableError, first_line

_TIMEOUT_S = 8.0  # less than Prometheus waits for a scrape


class RemoteLedger:
    """Raises UnavailableError while the manager is being replaced."""

    def __init__(self, manager: DeploymentHandle[Any]) -> None:
        self._manager = ray_internals.with_large_messages(manager)

    async def exchange(self, statement: Statement) -> Reply:
        reply: Reply = await _result(self._manager.exchange.remote(statement))
        return reply

    async def usage(self, since: date, until: date) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = await _result(self._manager.usage.remote(since, until))
        return rows


async def _result(response: Any) -> Any:
    with reaching_the_manager():
        try:
            async with asyncio.timeout(_TIMEOUT_S):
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
