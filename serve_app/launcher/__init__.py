"""`tokenray serve`: runs a Serve config on a Ray of its own, from its checks to its drain."""

import asyncio
import os
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from serve_app.config import Config
from serve_app.errors import SetupError, first_line, naming_model
from serve_app.keys import ApiKeys
from serve_app.launcher.document import Document
from serve_app.launcher.loading import wait_until_loaded
from serve_app.launcher.local_ray import (
    configure_ray,
    exiting_if_ray_dies,
    local_ray,
    on_stop_signals,
)
from serve_app.launcher.logs import mind_the_disk
from serve_app.launcher.output import Output

_QUESTION = '{"messages": [{"role": "user", "content": "Why is the sky blue?"}], "stream": true}'
# For each host that means every interface, an address at which it can be reached.
_LOOPBACK_FOR = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def serve_until_stopped(document: Document, log: Path | None) -> None:
    """Raises SetupError if the config cannot be served."""
    on_stop_signals(signal.default_int_handler)
    # Ray starts a worker that has a `runtime_env` through a second Python, and cannot fork it.
    variables = document.common_variables()
    os.environ.update(variables or {})
    configure_ray()
    schema = document.validated()
    _check_port(schema.http_options.host, schema.http_options.port)
    if schema.grpc_options.grpc_servicer_functions:
        _check_port("0.0.0.0", schema.grpc_options.port)
    with tempfile.TemporaryDirectory(prefix="tokenray-") as folder, ExitStack() as helpers:
        fork_server = None
        if variables and sys.platform == "linux":  # macOS's libraries do not survive a fork
            import serve_app.app  # noqa: F401 (for the copies)
            from serve_app.launcher.fork_server import start_fork_server

            document = document.without_runtime_envs()
            fork_server = start_fork_server(Path(folder))
        warning = document.exposure_warning()
        configs = [_prepare(args, helpers) for args in document.all_args]
        _serve(document, configs, warning, log, Path(folder), fork_server)


def _serve(
    document: Document,
    configs: list[Config],
    warning: str | None,
    log: Path | None,
    folder: Path,
    fork_server: int | None,
) -> None:
    schema = document.validated()
    host = schema.http_options.host
    port = schema.http_options.port
    names = ", ".join(model.name for config in configs for model in config.models)
    with Output(log, port) as output, ExitStack() as stack:
        if output.log:
            output.note(f"The log, with a line for each request, is {output.log}", "dim")
        for config in configs:
            for problem in ApiKeys(config).problems:
                output.note(problem, "yellow")
        with ExitStack() as watch:
            with output.step("Starting Ray"), _start_failures_as_setup_errors():
                stack.enter_context(local_ray())
                report = partial(_report_loss, output, folder)
                watch.enter_context(exiting_if_ray_dies(fork_server, report))
                _deploy(document, folder)
            with output.step(f"Loading {names or 'the applications'}"):
                applications = [application.name for application in schema.applications]
                notes = wait_until_loaded(applications, document.application_names)
            for note in notes:
                output.note(note, "yellow")
            with suppress(KeyboardInterrupt):
                _announce(output, host, port, any(config.needs_keys for config in configs))
                if warning:
                    output.note(warning, "bold red")
                mind_the_disk(output)
        drain_s = max((config.limits.drain_s for config in configs), default=0)
        _drain(output, drain_s, document.application_names)


def _report_loss(output: Output, folder: Path, cause: str) -> None:
    from serve_app.deployments.disk import full_disk
    from serve_app.deployments.ray_internals import logs_folder

    hint = full_disk() or f"Ray's logs are in {logs_folder()}"
    output.note(f"tokenray: {cause}, so the server stops; {hint}")
    shutil.rmtree(folder, ignore_errors=True)


def _check_port(host: str, port: int) -> None:
    if not 0 < port < 2**16:
        raise SetupError(f"cannot listen on {host}:{port}: a port is from 1 to 65535")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        errno = getattr(error, "errno", None) or 0  # negative for a name that does not resolve
        reason = os.strerror(errno) if errno > 0 else error
        raise SetupError(f"cannot listen on {host}:{port}: {reason}") from None


def _prepare(args: dict[str, Any], helpers: ExitStack) -> Config:
    """Find what can be found before Ray starts, and download the weights with a progress bar."""
    from serve_app.app import bind, describe_all
    from serve_app.launcher.compiling import compile_ahead

    config, specs = describe_all(args)
    bind(config, specs)
    compile_ahead(specs, helpers)
    for spec in specs:
        with naming_model(spec.card.name):
            for model in filter(None, [spec, spec.draft]):
                model.files.weights_folder(progress=True)
    return config


def _deploy(document: Document, folder: Path) -> None:
    from serve_app.launcher.ray_internals import deploy_config

    path = folder / "serve_config.yaml"
    path.write_text(document.reloadable().as_yaml())
    deploy_config(path)


@contextmanager
def _start_failures_as_setup_errors() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:  # from Ray's own SIGTERM handler, or from `serve run`
        if error.code == signal.SIGTERM or isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise SetupError("Ray did not start; its log has the cause") from None
    except Exception as error:  # Ray raises many kinds
        traceback.print_exc()
        raise SetupError(f"Ray did not start: {first_line(error)}") from None


def _announce(output: Output, host: str, port: int, needs_key: bool) -> None:
    url = _url(_LOOPBACK_FOR.get(host, host), port)
    key = ' -H "Authorization: Bearer $TOKENRAY_API_KEY"' if needs_key else ""
    output.say(f"Tokenray is serving at {_url(host, port)}", "bold green")
    output.say("Open that in a browser to chat, or try:\n")
    output.say(f"  curl -N {url}/v1/chat/completions{key} -d '{_QUESTION}'\n")


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _drain(output: Output, limit_s: float, applications: list[str]) -> None:
    from ray.exceptions import RayError

    from serve_app.launcher.draining import refuse_new_requests, save_usage, wait_for_open_requests

    with suppress(RayError):  # a signal to all of Ray's processes leaves nothing to wait for
        if count := refuse_new_requests():
            requests_have = "requests have" if count > 1 else "request has"
            output.note(
                f"Stopping once {count} open {requests_have} finished, "
                f"or in {limit_s:g} s. Ctrl-C stops at once."
            )
            if not wait_for_open_requests(limit_s):
                output.note("The time is up, so the open requests are cut.")
        asyncio.run(save_usage(applications))
