import shutil
from types import SimpleNamespace

from serve_app.deployments import disk, ray_internals
from serve_app.launcher import logs


def test_a_long_log_is_kept_once_and_its_writer_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 5)
    (tmp_path / "short").write_text("12345")
    with (tmp_path / "long").open("a", buffering=1) as writer:
        for line in ("the first", "the second"):
            print(line, file=writer)
            logs.rotate([*tmp_path.iterdir(), tmp_path / "gone"])
        print("last", file=writer)
    texts = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert texts == {"short": "12345", "long": "last\n", "long.1": "the second\n"}


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_internals, "logs_folder", lambda: tmp_path)
    assert disk.full_disk() is None
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    assert disk.full_disk() == f"the disk that holds {tmp_path} is full, so no replica can start"
