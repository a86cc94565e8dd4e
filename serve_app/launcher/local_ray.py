"""A Ray that stays on this machine, and leaves no process behind."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil


def configure_ray() -> None:
    """Ray reads these when it is imported, which is why this package imports it late."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # makes the node's address 127.0.0.1
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # it would fold the requests' lines into one
    # With its usual 5 s, Serve gives up on a proxy that a busy machine is slow to start.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")


@contextmanager
def local_ray() -> Iterator[Path]:
    """Yields a private folder. Inside, SIGINT and SIGTERM both raise KeyboardInterrupt."""
    import ray

    # Ray asks the cloud metadata addresses where it runs, unless its HOME holds this file.
    # Its workers get the real HOME back, for the caches and for `~` in paths.
    home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="tokenray-") as private_home:
        Path(private_home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = private_home
        os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())
        try:
            # Ray's processes block SIGINT, so a terminal's Ctrl-C is heard here alone.
            ray.init(
                address="local",
                namespace="serve",
                include_dashboard=False,
                runtime_env={"env_vars": {"HOME": home}},
            )
            on_stop_signals(signal.default_int_handler)  # Ray has just put its own in place
            yield Path(private_home)
        finally:
            on_stop_signals(signal.SIG_IGN)
            family = psutil.Process().children(recursive=True)
            try:
                ray.shutdown()
            finally:
                _kill(family)  # a worker that is busy or frozen does not notice that Ray has gone
                os.environ["HOME"] = home


def on_stop_signals(handler: Callable[..., Any] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
