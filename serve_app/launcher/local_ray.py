"""A Ray that stays on this machine, and leaves no process behind."""

import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from serve_app.launcher import worker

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
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_io_context_monitor_probe_interval_ms": "10000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
}
_RAY_METRICS = "RAY_enable_metrics_collection"  # Tokenray's own do not depend on it
_WATCH_S = 0.5
_LOGS_S = 0.5


def configure_ray() -> None:
    """Ray reads these when it is imported, which is why this package imports it late."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # makes the node's address 127.0.0.1
    os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())
    for name, value in (RAY_DEFAULTS | {_RAY_METRICS: "0"}).items():
        os.environ.setdefault(name, value)
    with suppress(AttributeError, OSError):  # Linux only
        # Ray's processes inherit it, and then wait for a kernel to offer its core, not seize it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def collects_ray_metrics() -> bool:
    return os.environ[_RAY_METRICS] != "0"


@contextmanager
def local_ray() -> Iterator[None]:
    """Inside, SIGINT and SIGTERM both raise KeyboardInterrupt."""
    import ray

    from serve_app.launcher import ray_internals

    os.environ[worker.WORKER_SCRIPT] = ray_internals.WORKER_SCRIPT
    idle = [sys.executable, "-S", worker.__file__, worker.IDLE]
    stand_ins: dict[ray_internals.Agent, list[str]] = {}
    if not collects_ray_metrics():
        stand_ins["dashboard_agent"] = idle
    if worker.FORK_SERVER in os.environ:  # then no worker has a `runtime_env`
        stand_ins["runtime_env_agent"] = idle
    try:
        # Ray's processes block SIGINT, so a terminal's Ctrl-C is heard here alone.
        ray_internals.start_small_ray(worker.__file__, stand_ins)
        on_stop_signals(signal.default_int_handler)  # Ray has just put its own in place
        with _repeating(ray_internals.log_forwarder(), _LOGS_S):
            yield
    finally:
        on_stop_signals(signal.SIG_IGN)
        descendants = psutil.Process().children(recursive=True)
        try:
            ray.shutdown()
        finally:
            # A worker that is busy or frozen does not notice that Ray has gone.
            _kill(descendants)


@contextmanager
def exiting_if_ray_dies(fork_server: int | None, report: Callable[[str], None]) -> Iterator[None]:
    """Nothing restarts Ray's own processes, and without one the port accepts but never answers.

    The watch has a thread of its own, since the main one may be in a call that Ray will never end.
    """
    from serve_app.launcher import ray_internals

    def cause() -> str | None:
        if fork_server and psutil.Process(fork_server).status() == psutil.STATUS_ZOMBIE:
            return "the process that forks Ray's workers has ended"
        return ray_internals.lost_process()

    def wait_for(process: subprocess.Popen[bytes]) -> None:
        """Polling is too late: Ray ends this process without a word once it misses the raylet."""
        process.wait()
        has_lost_one.set()

    def watch() -> None:
        while not is_over.is_set():
            has_lost_one.wait(_WATCH_S)
            if not is_over.is_set() and (reason := cause()):
                try:
                    report(reason)
                finally:
                    _kill(psutil.Process().children(recursive=True))
                    os._exit(1)

    is_over = threading.Event()
    has_lost_one = threading.Event()
    for process in ray_internals.started_processes():
        threading.Thread(target=wait_for, args=[process], daemon=True).start()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


@contextmanager
def _repeating(action: Callable[[], None], period_s: float) -> Iterator[None]:
    """On a thread of its own, and once more at the end."""

    def repeat() -> None:
        while not is_over.is_set():
            is_over.wait(period_s)
            try:
                action()
            except Exception:
                traceback.print_exc()

    is_over = threading.Event()
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join(period_s)


def on_stop_signals(handler: Callable[..., Any] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
