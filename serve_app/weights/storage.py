"""Fetching a model ahead of time, and what it takes on this node's disk."""

from pathlib import Path
from typing import NamedTuple

from serve_app.weights.cache_folders import packed_files, total_size
from serve_app.weights.files import ModelFiles
from serve_app.weights.transfers import OnProgress, reporting


class DiskUse(NamedTuple):
    """In bytes. A user's own folder counts as neither."""

    downloaded: int
    packed: int


def pull(files: ModelFiles, on_progress: OnProgress) -> Path:
    """Blocks until all files are here. Other threads call `on_progress`, one at a time."""
    files.folder()  # first, so that the count does not start over after the small files
    with reporting(on_progress):
        return files.weights_folder()


def disk_use(files: ModelFiles) -> DiskUse:
    packed = total_size(packed_files(files.checkpoint_path))
    return DiskUse(files.snapshot.downloaded_bytes() if files.snapshot else 0, packed)


def remove_files(files: ModelFiles) -> None:
    """Delete the download and the packed weights, and never a user's own folder."""
    for path in packed_files(files.checkpoint_path):
        path.unlink(missing_ok=True)
    if files.snapshot:
        files.snapshot.remove()
