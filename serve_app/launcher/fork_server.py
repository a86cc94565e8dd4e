"""A copy of the launcher from which Ray's workers are forked.

Each of them would spend seconds, and some 80 MB, on importing Ray Serve and Tokenray. Forked, they
have both at once, and share that memory. `worker.py` is the other end.
"""

import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from serve_app.launcher.local_ray import collects_ray_metrics
from serve_app.launcher.ray_internals import WORKER_MODULES, drop_metrics, survey_nodes_seldom
from serve_app.launcher.worker import FORK_SERVER, die_with_parent

_REPLICA_MODULE = "serve_app.assemble"  # with Numba. It loads here while Ray starts


def start_fork_server(folder: Path) -> int:
    """Returns its pid. Call it before this process has threads, which no copy of it would have."""
    path = str(folder / "workers")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        sys.stdout.flush()
        gc.freeze()  # a collection would write to every shared page
        pid = os.fork()
        if pid == 0:
            _never_return(_serve, listener)
    os.environ[FORK_SERVER] = path
    return pid


def _serve(listener: socket.socket) -> None:
    die_with_parent()
    os.setpgid(0, 0)  # a terminal's Ctrl-C is for the launcher alone
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that workers leave no zombies
    for module in (*WORKER_MODULES, _REPLICA_MODULE):
        importlib.import_module(module)
    if not collects_ray_metrics():
        drop_metrics()
    survey_nodes_seldom()
    gc.freeze()
    while True:
        connection, _ = listener.accept()
        with connection:
            if os.fork() == 0:
                listener.close()
                _never_return(_become_worker, connection)


def _become_worker(connection: socket.socket) -> None:
    """Take on what the raylet gave the process that it started, and run Ray's script."""
    die_with_parent()
    os.setpgid(0, 0)  # the raylet ends a worker's children by their group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, _, _ = socket.recv_fds(connection, bufsize=1, maxfds=2)
    for descriptor, stream in zip(descriptors, (sys.stdout, sys.stderr), strict=True):
        os.dup2(descriptor, stream.fileno())
        os.close(descriptor)
    sys.argv, environment = marshal.loads(connection.makefile("rb").read())
    os.environ.update(environment)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _never_return(function: Callable[[socket.socket], None], argument: socket.socket) -> NoReturn:
    """Above this frame is the launcher's code, which would clean up after the launcher."""
    try:
        function(argument)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)
