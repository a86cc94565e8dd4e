"""Peak memory while loading GPTQ, on random weights: `python -m benchmarks.loading`."""

import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.isolation import in_new_process
from benchmarks.random_gptq import LLAMA_8B, write_random_gptq
from serve_app.assemble import load_engine
from serve_app.catalog import describe
from serve_app.config import ModelConfig

_PART_OF_LLAMA_7B = LLAMA_8B | {
    "intermediate_size": 11008,
    "num_hidden_layers": 12,
    "num_key_value_heads": 32,
    "vocab_size": 32000,
}


def peak_and_served(folder: Path, runner: str) -> tuple[int, int]:
    loaded: Any = load_engine(describe(ModelConfig(source=str(folder), runner=runner))).runner
    if runner == "fused":
        served = loaded.backend.weights.nbytes
    else:
        served = sum(m.matrix.nbytes for m in loaded.model.modules() if hasattr(m, "matrix"))
        served += sum(parameter.nbytes for parameter in loaded.model.parameters())
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, served


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        in_new_process(write_random_gptq, Path(scratch), _PART_OF_LLAMA_7B)
        for runner in ("fused", "paged"):
            peak, served = in_new_process(peak_and_served, Path(scratch), runner)
            print(f"{runner}: peak {peak / 1e6:.0f} MB, weights as served {served / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
