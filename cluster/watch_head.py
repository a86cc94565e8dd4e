"""Switches a worker off once it has lost its head, whose autoscaler would have ended it.

It runs on the machine itself, outside Ray's container, and so needs only Python's own library.
"""

import argparse
import socket
import subprocess
from time import monotonic, sleep

POLL_S = 10
TIMEOUT_S = 5


def answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), TIMEOUT_S).close()
    except OSError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", help="its address")
    parser.add_argument("--port", type=int, default=6379, help="of Ray on the head")
    parser.add_argument("--minutes", type=float, default=10, help="how long it may be silent")
    arguments = parser.parse_args()
    heard_at = monotonic()
    while monotonic() - heard_at < 60 * arguments.minutes:
        sleep(POLL_S)
        if answers(arguments.head, arguments.port):
            heard_at = monotonic()
    print(f"{arguments.head} has been silent for {arguments.minutes:g} minutes", flush=True)
    subprocess.run(["systemctl", "poweroff"], check=True)


if __name__ == "__main__":
    main()
