"""An ingress's way to the ledger, which the manager keeps."""

from datetime import date
from typing import Any

from ray.serve.handle import DeploymentHandle

from serve_app.accounts.ledger import Reply, Statement
from serve_app.deployments import ray_internals
from serve_app.deployments.manager_calls import answer_of


class RemoteLedger:
    """Raises UnavailableError while the manager is being replaced."""

    def __init__(self, manager: DeploymentHandle[Any]) -> None:
        self._manager = ray_internals.with_large_messages(manager)

    async def exchange(self, statement: Statement) -> Reply:
        reply: Reply = await answer_of(self._manager.exchange.remote(statement))
        return reply

    async def usage(self, since: date, until: date) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = await answer_of(self._manager.usage.remote(since, until))
        return rows
