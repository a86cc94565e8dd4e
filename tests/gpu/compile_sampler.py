"""Compiles the sampler's kernel for some GPUs, without one."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from serve_app.kernels.cuda.sampling import choose
from serve_app.kernels.sampling import COLUMNS, Settings


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def main():
    run = triton.JITFunction.run
    cubins = set()

    def compile_only(function, *args, warmup, **options):
        cubins.add(run(function, *args, warmup=True, **options).asm["cubin"])

    triton.JITFunction.run = compile_only
    for card in (75, 80, 89, 90):
        cubins.clear()
        driver = SimpleNamespace(
            get_current_device=lambda card=card: card,  # kernels are cached by device
            get_current_stream=lambda device: 0,
            get_current_target=lambda card=card: GPUTarget("cuda", card, 32),
        )
        triton.runtime.driver.set_active(driver)
        words = torch.empty(64, dtype=torch.int32)
        for rows, masks in ((1, words[:0]), (3, words[1:]), (16, words)):
            settings = Settings(None, torch.empty(rows * COLUMNS), words, masks)
            choose(torch.empty(rows, 128256), settings)
        print(f"sm{card}: {len(cubins)} kernel, {max(map(spilled_bytes, cubins))} bytes spilled")


if __name__ == "__main__":
    main()
