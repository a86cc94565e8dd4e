"""The last step of a node's set-up: it fails, and says why, if the node could not do its job.

Otherwise `ray up` would succeed, and the first sign would be a request that waits for ever.
"""

import argparse
import importlib
import sys
import traceback
from collections.abc import Callable
from functools import partial

# What the front end and the replicas import, and with it their libraries.
_MODULES = ["serve_app.app", "serve_app.text.encoder", "serve_app.assemble", "numba", "torch"]


def check_serve_config(path: str) -> None:
    from serve_app.launcher.document import Document, Flags

    Document.load([path], Flags()).exposure_warning()  # which reads the keys


def check_gpu() -> None:
    import torch

    # `is_available` would not say that the driver is too old, or the card is not supported.
    torch.ones(1, device="cuda").sum().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cloud", choices=["aws", "gcp"], help="where a head starts workers")
    parser.add_argument("--serve-config", help="what a head will deploy")
    parser.add_argument("--gpu", action="store_true", help="the node should have one")
    arguments = parser.parse_args()
    checks: dict[str, Callable[[], object]] = {
        f"import {module}": partial(importlib.import_module, module) for module in _MODULES
    }
    if arguments.cloud:
        provider = f"ray.autoscaler._private.{arguments.cloud}.node_provider"
        checks["start workers"] = partial(importlib.import_module, provider)
    if arguments.serve_config:
        checks["deploy Tokenray"] = partial(check_serve_config, arguments.serve_config)
    if arguments.gpu:
        checks["compute on a GPU"] = check_gpu
    for task, check in checks.items():
        try:
            check()
        except Exception as error:
            traceback.print_exc()
            sys.exit(f"SET-UP FAILED: this node cannot {task}: {error}")
    print("This node is ready for Tokenray.")


if __name__ == "__main__":
    main()
