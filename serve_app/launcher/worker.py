"""What the raylet runs in place of Ray's script for a worker: `python worker.py ARGUMENTS`.

It asks the fork server for the worker, or else becomes it. It imports little, and nothing of ours.
"""

import ctypes
import marshal
import os
import signal
import socket
import sys

FORK_SERVER = "TOKENRAY_FORK_SERVER"  # the path of its socket, if there is one
WORKER_SCRIPT = "TOKENRAY_WORKER_SCRIPT"  # Ray's own
IDLE = "idle"  # as the first argument: stand in for an agent, which the raylet insists on
_PR_SET_PDEATHSIG = 1
_STDIN = 0
_FOR_EVER_S = str(2**31 - 1)


def die_with_parent() -> None:
    """A worker that has lost Ray would otherwise hold its port and its GPU for a minute."""
    if sys.platform == "linux":  # elsewhere, Ray has a process of its own for this
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    die_with_parent()
    # A process that only waits becomes `sleep` or `cat`, which are 5 MB smaller than Python.
    if sys.argv[1] == IDLE:
        os.execvp("sleep", ["sleep", _FOR_EVER_S])
    arguments = [os.environ[WORKER_SCRIPT], *sys.argv[1:]]
    if FORK_SERVER not in os.environ:
        os.execv(sys.executable, [sys.executable, *arguments])
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[FORK_SERVER])
        socket.send_fds(connection, [b"."], [sys.stdout.fileno(), sys.stderr.fileno()])
        connection.sendall(marshal.dumps((arguments, dict(os.environ))))
        connection.shutdown(socket.SHUT_WR)
        os.dup2(connection.fileno(), _STDIN)
        os.execvp("cat", ["cat"])  # until the worker ends: the raylet knows it by this process


if __name__ == "__main__":
    main()
