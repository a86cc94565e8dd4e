"""An application that does nothing, and is running only once Tokenray's models have loaded.

Tokenray itself is running as soon as it can queue requests. KubeRay moves clients to a new cluster
when all of its applications are running, so with this one it waits for the models too.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from ray import serve

from serve_app.deployments.ray_internals import HEAD_RESOURCE
from serve_app.errors import SetupError

_POLL_S = 1.0


class ModelsLoaded:
    """Its start ends when each model of `application` has its first replicas, or one has failed."""

    async def __init__(self, application: str) -> None:  # type: ignore[misc]
        while not await asyncio.to_thread(_is_running, application):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        manager: Any = serve.get_deployment_handle("manager", application)
        failure, _ = await manager.wait_until_loaded.remote()
        if failure:
            raise SetupError(failure)


def build(args: Mapping[str, Any]) -> serve.Application:
    on_the_head = {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}}
    deployment: Any = serve.deployment(
        ModelsLoaded, ray_actor_options=on_the_head, max_constructor_retry_count=1
    )
    application: serve.Application = deployment.bind(args["application"])
    return application


def _is_running(application: str) -> bool:
    details = serve.status().applications.get(application)
    return details is not None and details.status == "RUNNING"
