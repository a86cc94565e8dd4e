"""Turns a cloud's notice that it will take this machine back into a drain of its Ray node.

Ray does not look for such notices itself. Every worker runs this, in the background.
"""

import argparse
import subprocess
from time import sleep

import requests

POLL_S = TIMEOUT_S = 2


def aws_has_given_notice(session: requests.Session, url: str) -> bool:
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    token = session.put(f"{url}/latest/api/token", headers=lifetime, timeout=TIMEOUT_S)
    token.raise_for_status()
    notice = session.get(
        f"{url}/latest/meta-data/spot/instance-action",
        headers={"X-aws-ec2-metadata-token": token.text},
        timeout=TIMEOUT_S,
    )
    if notice.status_code == 404:
        return False
    notice.raise_for_status()
    return True


def gcp_has_given_notice(session: requests.Session, url: str) -> bool:
    preempted = session.get(
        f"{url}/computeMetadata/v1/instance/preempted",
        headers={"Metadata-Flavor": "Google"},
        timeout=TIMEOUT_S,
    )
    preempted.raise_for_status()
    return preempted.text.strip() == "TRUE"


# How to ask each cloud, and the seconds that a machine lives after its notice.
CLOUDS = {"aws": (aws_has_given_notice, 120), "gcp": (gcp_has_given_notice, 30)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options, such as --address, go to `ray drain-node`."
    )
    parser.add_argument("cloud", choices=CLOUDS)
    parser.add_argument("url", help="of the cloud's metadata service")
    arguments, drain_options = parser.parse_known_args()
    has_given_notice, seconds_left = CLOUDS[arguments.cloud]
    drain = [
        *("ray", "drain-node", "--reason=DRAIN_NODE_REASON_PREEMPTION"),
        f"--reason-message={arguments.cloud} is taking the machine back",
        f"--deadline-remaining-seconds={seconds_left}",
        *drain_options,
    ]
    session = requests.Session()
    session.trust_env = False  # an HTTP proxy would answer for another machine
    while True:
        try:
            if has_given_notice(session, arguments.url):
                subprocess.run(drain, check=True)
                return
        except (requests.RequestException, subprocess.CalledProcessError) as error:
            print(f"Will try again: {error}", flush=True)
        sleep(POLL_S)


if __name__ == "__main__":
    main()
