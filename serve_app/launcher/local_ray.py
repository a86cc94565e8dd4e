"""A Ray that stays on this machine, and leaves no process behind."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

RAY_DEFAULTS = {
    "RAY_DEDUP_LOGS": "0",  # it would fold the requests' lines into one
    "RAY_COLOR_PREFIX": "0",
    # With its usual 5 s, Serve gives up on a proxy that a busy machine is slow to start.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_worker_niceness": "0",  # at its usual 15, any other program would starve the models
    # What Ray does in the background comes out of the kernels' cores; one machine needs little.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_num_workers_soft_limit": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_memory_monitor_refresh_ms": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
}


def configure_ray() -> None:
    """Ray reads these when it is imported, which is why this package imports it late."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # makes the node's address 127.0.0.1
    for name, value in RAY_DEFAULTS.items():
        os.environ.setdefault(name, value)


@contextmanager
def local_ray() -> Iterator[Path]:
    """Yields a private folder. Inside, SIGINT and SIGTERM both raise KeyboardInterrupt."""
    import ray

    # Ray asks the cloud metadata addresses where it runs, unless its HOME holds this file.
    # Its workers get the real HOME back, for the caches and for `~` in paths.
    home = str(Path.home())
    with suppress(AttributeError, OSError):  # Linux only
        # Ray's processes inherit it, and then wait for a kernel to offer its core, not seize it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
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
            descendants = psutil.Process().children(recursive=True)
            try:
                ray.shutdown()
            finally:
                # A worker that is busy or frozen does not notice that Ray has gone.
                _kill(descendants)
                os.environ["HOME"] = home


def on_stop_signals(handler: Callable[..., Any] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
