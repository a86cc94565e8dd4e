"""A full disk, which Ray reports as a worker that died, maybe for lack of memory."""

import shutil

from serve_app.deployments import ray_internals

_MIN_FREE_BYTES = 4 << 20


def full_disk() -> str | None:
    """What to say if this node has no room for Ray's logs, without which no worker starts."""
    folder = ray_internals.logs_folder()
    try:
        if folder is None or shutil.disk_usage(folder).free >= _MIN_FREE_BYTES:
            return None
    except OSError as error:
        return f"Ray's folder {folder} cannot be used ({error.strerror}), so no replica can start"
    return f"the disk that holds {folder} is full, so no replica can start"
