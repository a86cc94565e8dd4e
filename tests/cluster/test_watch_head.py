import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from cluster import watch_head
from tests.support.server import ROOT


@pytest.mark.parametrize("silence_s", [0, 9 * 60], ids=["steady", "after an outage"])
def test_a_worker_goes_off_ten_minutes_after_it_last_reached_the_head(silence_s, monkeypatch):
    head = socket.create_server(("127.0.0.1", 0), backlog=500)
    address = head.getsockname()
    clock = SimpleNamespace(now=0)
    commands = []

    def sleep(seconds):
        nonlocal head
        clock.now += seconds
        assert clock.now < 3600, "it never went off"
        is_up = clock.now <= 60 or 60 + silence_s < clock.now <= 1200
        if not is_up:
            head.close()
        elif head.fileno() < 0:
            head = socket.create_server(address, backlog=500)

    monkeypatch.setattr(watch_head, "sleep", sleep)
    monkeypatch.setattr(watch_head, "monotonic", lambda: clock.now)
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    monkeypatch.setattr(sys, "argv", ["watch_head.py", address[0], f"--port={address[1]}"])
    watch_head.main()
    assert (clock.now, commands) == (1200 + 600, [["systemctl", "poweroff"]])


def test_it_needs_no_package():
    bare = [sys.executable, "-I", "-S", ROOT / "cluster/watch_head.py", "--help"]
    assert subprocess.run(bare, capture_output=True).returncode == 0
