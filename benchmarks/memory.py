"""What `tokenray check` foretells, and what a replica holds: `python -m benchmarks.memory`."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

from benchmarks import targets
from benchmarks.isolation import in_new_process
from serve_app.assemble import load_engine
from serve_app.catalog import describe
from serve_app.config import ModelConfig
from serve_app.planning.gpu_memory import GIB

_MODELS: list[tuple[str, Any]] = [
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "none"),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "int4"),
    ("ibm-granite/granite-4.0-350m", "int8"),
    ("HuggingFaceTB/SmolVLM-256M-Instruct", "none"),
    ("google/flan-t5-small", "none"),
    ("distilbert/distilgpt2", "none"),
]


def _foretold_gib(model: ModelConfig) -> float:
    tokenray = str(Path(sys.executable).with_name("tokenray"))
    with tempfile.NamedTemporaryFile(suffix=".yaml") as config:
        flags = ["--quantize", model.quantize, "--print-config"]
        subprocess.run([tokenray, "serve", model.source, *flags], stdout=config, check=True)
        table = subprocess.check_output([tokenray, "check", config.name], text=True)
    return float(re.findall(r"([\d.]+) GiB", table)[-1])


def _held_gib(model: ModelConfig) -> float:
    """The replica's proportional set size. It is the server's largest process."""
    with targets.serving(model) as server:
        family = psutil.Process(server.pid).children(recursive=True)
        return float(max(process.memory_full_info().pss for process in family) / GIB)


def _warm_caches(model: ModelConfig) -> None:
    load_engine(describe(model))


def main() -> None:
    print("|Model|`quantize`|`check`, GiB|The replica, GiB|Ratio|\n" + "|---" * 5 + "|")
    for source, quantize in _MODELS:
        model = ModelConfig(source=source, quantize=quantize)
        in_new_process(_warm_caches, model)
        foretold, held = _foretold_gib(model), _held_gib(model)
        print(f"|{source}|{quantize}|{foretold:.2f}|{held:.2f}|{foretold / held:.2f}|", flush=True)


if __name__ == "__main__":
    main()
