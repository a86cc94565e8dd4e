import subprocess
import sys

import pytest

from cluster import watch_spot
from tests.cluster.metadata_service import metadata_service


@pytest.mark.parametrize(
    ("cloud", "answers", "seconds"),
    [("aws", [404, 500, 404, 200, 200], 120), ("gcp", ["FALSE", 503, "FALSE", "TRUE", "TRUE"], 30)],
)
def test_only_a_notice_drains_and_failures_are_retried(cloud, answers, seconds, monkeypatch):
    left, drains = list(answers), []

    def run(command, check):
        drains.append((len(left), command))
        if len(drains) == 1:
            raise subprocess.CalledProcessError(1, command)

    rounds = iter(answers[1:])

    def sleep(_):
        assert next(rounds, None), "it missed the notice"

    monkeypatch.setattr(watch_spot.subprocess, "run", run)
    monkeypatch.setattr(watch_spot, "sleep", sleep)
    with metadata_service(cloud, left) as url:
        monkeypatch.setattr(sys, "argv", ["watch_spot.py", cloud, url, "--address=head:6379"])
        watch_spot.main()
    assert [answers_left for answers_left, _ in drains] == [1, 0]
    assert {f"--deadline-remaining-seconds={seconds}", "--address=head:6379"} < set(drains[1][1])
