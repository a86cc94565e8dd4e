"""Waiting for a deployed config's applications, and then for their models."""

import asyncio
import time
from typing import Any

from serve_app.errors import SetupError

_POLL_S = 0.1


def wait_until_loaded(applications: list[str], ours: list[str]) -> list[str]:
    """Returns what the operator should know. Raises SetupError if a part of the config fails."""
    _wait_until_running(applications)
    return [note for application in ours for note in asyncio.run(_wait_for_models(application))]


def _wait_until_running(names: list[str]) -> None:
    from ray import serve

    from serve_app.deployments.status import failure_line

    while True:
        applications = [app for name, app in serve.status().applications.items() if name in names]
        for application in applications:
            if application.status == "DEPLOY_FAILED":
                for deployment in application.deployments.values():
                    if deployment.status == "DEPLOY_FAILED":
                        raise SetupError(failure_line(deployment.message))
                raise SetupError(failure_line(application.message))
        if all(application.status == "RUNNING" for application in applications):
            return
        time.sleep(_POLL_S)


async def _wait_for_models(application: str) -> list[str]:
    """An added model's failure is only a note, since only a running server could remove it."""
    from ray import serve

    manager: Any = serve.get_deployment_handle("manager", application)
    try:
        failure, problems = await manager.wait_until_loaded.remote()
        if failure:
            raise SetupError(failure)
        plain = await manager.without_chat_template.remote()
    finally:
        await manager.shutdown_async()
    return [
        *(f"A model that was added earlier has failed: {problem}" for problem in problems),
        *(
            f"{name} has no chat template, so chats are written with plain labels such as 'User:'. "
            "If it was tuned on a prompt, set 'chat_template' to alpaca, llama-2 or a Jinja file."
            for name in plain
        ),
    ]
