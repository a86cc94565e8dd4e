"""Keeping the logs from filling the disk, and saying so when something else has.

Ray's own rotation puts a pipe before each log, in which a crashing process's last words are lost.
"""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from serve_app.launcher.output import Output

MAX_LOG_BYTES = 32 << 20
_PERIOD_S = 10
_OLD = ".1"


def mind_the_disk(output: Output) -> None:
    """Until a signal stops it."""
    from serve_app.deployments.disk import full_disk
    from serve_app.deployments.ray_internals import logs_folder

    ours = [output.log.expanduser()] if output.log else []
    folder = logs_folder()
    assert folder
    reported = None
    while True:
        rotate([*ours, *folder.rglob("*")])
        problem = full_disk()
        if problem and not reported:
            output.note(f"WARNING: {problem}.", "bold red")
        reported = problem
        for _ in range(_PERIOD_S):
            time.sleep(1)  # a signal that another thread takes is handled only after this


def rotate(logs: Iterable[Path]) -> None:
    """A long log replaces its last copy, and is emptied in place, as writers have it open."""
    for log in logs:
        with suppress(OSError):  # it may have been moved away
            if log.suffix != _OLD and log.is_file() and log.stat().st_size > MAX_LOG_BYTES:
                with suppress(OSError):  # on a full disk, the room matters more
                    shutil.copy(log, f"{log}{_OLD}")
                os.truncate(log, 0)
