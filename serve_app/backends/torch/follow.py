"""The program of a follower: a rank other than the first. `followers.py` starts it."""

import os
import shutil
import signal
import sys
import threading
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path


def main(rank: int, connection: Connection, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the first rank, which may drain
    threading.Thread(target=_exit_with_first_rank, args=[folder], daemon=True).start()
    try:
        _follow(rank, connection, folder)
    except EOFError:
        pass
    except Exception as error:
        from serve_app.errors import SetupError, first_line

        if not isinstance(error, SetupError):
            traceback.print_exc()
        connection.send(f"its rank {rank} failed: {first_line(error)}")
    finally:
        _exit(folder)


def _follow(rank: int, connection: Connection, folder: Path) -> None:
    # Imported only now, since that takes seconds in which the first rank may end.
    from serve_app.backends.context import LoadContext
    from serve_app.backends.torch import ranks
    from serve_app.backends.torch.backend import TorchBackend
    from serve_app.backends.torch.followers import READY
    from serve_app.kernels.cpu.team import Team
    from serve_app.models.registry import family_for
    from serve_app.planning.machine import thread_count

    sent = connection.recv()
    context = LoadContext(**sent, team=Team(thread_count(sent["config"])))
    connection.send(READY)
    ranks.join(rank, context.config, folder)
    backend = TorchBackend(family_for(context.checkpoint.config, context.generates), context)
    while True:
        match connection.recv():
            case "forward", batch:
                backend.forward(batch)
            case "set_adapters", adapters:
                backend.set_adapters(replace(context, adapters=adapters))


def _exit_with_first_rank(folder: Path) -> None:
    """Even out of a collective, which on a GPU would wait for that rank."""
    os.read(sys.stdin.fileno(), 1)
    _exit(folder)


def _exit(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # the first rank may have had no chance to
    os._exit(1)  # an orderly exit would wait for the other ranks


if __name__ == "__main__":
    main(int(sys.argv[1]), Connection(int(sys.argv[2])), Path(sys.argv[3]))
