"""Compiles what the launchers would launch on a GPU of some compute capability, without one."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from serve_app.kernels import cuda
from serve_app.kernels.reference import Layout, PackedWeight


def launch_all(dtype):
    """On the shapes of Llama 8B, and the multi-query heads of StarCoder, which fill a tile."""
    index = torch.empty(16, 16, dtype=torch.int32)
    layout = Layout(index, index, index, index, index, 1, [])
    for heads, kv_heads in ((32, 8), (48, 1)):
        cache = torch.empty(2, 4, 16, kv_heads, 128, dtype=dtype)
        cuda.write_kv(cache, cache[0, 0], cache[1, 0], layout)
        cuda.attend(torch.empty(16, heads, 128, dtype=dtype), cache, layout, 0.1, 2**30)
    query = torch.empty(16, 8, 256, dtype=dtype)  # Gemma's, with a cap and gpt-oss's sinks
    cache = torch.empty(2, 4, 16, 4, 256, dtype=dtype)
    cuda.attend(query, cache, layout._replace(run_tokens=16), 0.1, 4096, 50.0, torch.empty(8))
    cache = torch.empty(2, 4, 16, 1, 512, dtype=dtype)  # Gemma 4's widest, in a picture
    query = torch.empty(16, 8, 512, dtype=dtype)
    cuda.attend(query, cache, layout._replace(run_tokens=2, ends=index), 0.1, 2**30)
    query = torch.empty(16, 12, 64, dtype=dtype)  # and BERT's, whose tokens see later ones
    cache = torch.empty(2, 4, 16, 12, 64, dtype=dtype)
    cuda.attend(query, cache, layout._replace(lengths=index), 0.1, 2**30)
    for bits, rows in ((4, 1), (4, 100), (8, 1)):
        weight = PackedWeight(index, index.half(), index.byte(), None, bits, 128)
        cuda.multiply(torch.empty(rows, 4096, dtype=dtype), weight, torch.empty(4096, dtype=dtype))


def main(capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    run = triton.JITFunction.run

    def compile_only(function, *args, warmup, **options):
        kernel = run(function, *args, warmup=True, **options)
        print(json.dumps([kernel.name, len(kernel.asm["cubin"]), kernel.metadata.shared]))

    triton.JITFunction.run = compile_only
    launch_all(torch.bfloat16 if capability >= 80 else torch.float16)


if __name__ == "__main__":
    main(int(sys.argv[1]))
