"""Compiles what the launchers would launch on a GPU of some compute capability, without one.

`python -m tests.gpu.compile_ahead 90` prints a line of JSON for each compiled kernel.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from serve_app.backends.torch.kernels import triton_kernels
from serve_app.backends.torch.layout import StepFormat
from serve_app.engine.cache_spec import NO_WINDOW, AttentionShape, CacheSpec
from serve_app.kernels.cuda import float8, products, sampling
from serve_app.kernels.packed import PackedWeight
from serve_app.kernels.reference import DeltaRule, Heads, NormWeights
from serve_app.kernels.sampling import COLUMNS, Settings
from tests.gpu.steps import inputs_for

KERNELS = triton_kernels()
HEADS = {
    "gpt-oss": (64, 8, 64),
    "phi": (32, 32, 96),
    "llama": (32, 8, 128),
    "starcoder": (48, 1, 128),
    "gemma": (16, 8, 256),
    "gemma4": (8, 1, 512),
}


def attention(name, dtype, mostly_decodes, cache_dtype=None):
    shape = AttentionShape(*HEADS[name])
    spec = CacheSpec.paged([(shape, NO_WINDOW)])
    layout = StepFormat(spec, 64, 4, mostly_decodes).layout(inputs_for(spec), 4, False)
    cache = torch.empty(2, 4, 16, *shape[1:], dtype=cache_dtype or dtype)
    qkv = torch.empty(64, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, dtype=dtype)
    norm = NormWeights(qkv[0, : shape.head_dim], None, 1e-6)
    angles = torch.empty(2, 64, shape.head_dim // 2).unbind()
    query = KERNELS.rotary(qkv, Heads(shape.heads, False, norm, norm, None, angles), cache, layout)
    if name.startswith("gemma"):  # with pictures
        layout = layout._replace(ends=layout.positions)
    sinks = torch.empty(shape.heads) if name == "gpt-oss" else None
    KERNELS.attention(query, cache, layout, 0.1, 4096, 50.0 if name == "gemma" else 0.0, sinks)


def weight(kind, dtype, group=128, matrices=1, center=0, act_order=False):
    rows = 1024 * matrices
    stored = {"int4": torch.int32, "fp4": torch.int32, "floats": dtype}.get(kind, torch.uint8)
    scales = torch.empty(4096 // group, rows, 2, dtype=dtype)
    if kind in ("fp4", "fp8"):
        scales = torch.empty(4096 // group, rows, 1)
    return PackedWeight(
        kind,
        torch.empty(rows, 512 if stored == torch.int32 else 4096, dtype=stored),
        4096,
        None if kind == "floats" else scales,
        group,
        center,
        torch.empty(matrices, 4096, dtype=torch.int32) if act_order else None,
        torch.empty(rows, dtype=dtype),
        matrices,
    )


def product(rows, kind, dtype, **options):
    x = torch.empty(rows, 4096, dtype=dtype)
    packed = weight(kind, dtype, **options)
    out = x.new_empty(rows, 1024)
    if packed.matrices > 1:
        choices = products.sort_choices(torch.empty(rows, dtype=torch.int32), packed.matrices)
        products.multiply_chosen(x, packed, out, choices)
    elif rows > products.MANY_ROWS:
        products.unpack(packed, 0, x.new_empty(1024, 4096))
    else:
        products.multiply(x, packed, out)


def the_rest(dtype):
    x = torch.empty(16, 4096, dtype=dtype)
    KERNELS.norm(x, x, NormWeights(x[0], None, 1e-6))
    KERNELS.activation(x, "SWIGLU")
    KERNELS.activation(x, "GELU")
    rule = DeltaRule(torch.empty(4, 4096), torch.empty(16), torch.empty(16), 8, 128, 128)
    layout = SimpleNamespace(chunks=torch.empty(4, 4, dtype=torch.int32))
    KERNELS.linear_attention(x, x[:, :32], rule, torch.empty(4, 1 << 19), layout)
    words = torch.empty(64, dtype=torch.int32)
    for rows, masks in ((1, words[:0]), (3, words[1:]), (16, words)):
        settings = Settings(None, torch.empty(rows * COLUMNS), words, masks)
        sampling.choose(torch.empty(rows, 128256), settings)


def launch_each(capability):
    """Yields the name of each case, and then launches it."""
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    for name in HEADS:
        for mostly_decodes in (True, False):
            yield f"{name}, {'decode' if mostly_decodes else 'prefill'}"
            attention(name, dtype, mostly_decodes)
    if capability >= 89:
        yield "llama, FP8"
        attention("llama", dtype, True, torch.float8_e4m3fn)
        float8.round_rows(torch.empty(32, 14336, dtype=dtype))
    cases = [
        (1, "int4", {}),
        (1, "int4", {"act_order": True}),
        (100, "int4", {}),
        (1000, "int4", {}),
        (1, "int4", {"group": 32, "center": 8}),
        (100, "int8", {"group": 16}),
        (1, "fp8", {"group": 4096}),
        (4, "fp4", {"group": 32, "matrices": 4}),
        (100, "floats", {"matrices": 4}),
    ]
    for rows, kind, options in cases:
        yield ", ".join([f"{kind} by {rows}", *options])
        product(rows, kind, dtype, **options)
    yield "the rest"
    the_rest(dtype)


def dump(cubin, option):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        environment = os.environ | {"PATH": str(tool.parent)}  # for its disassembler
        return subprocess.check_output([tool, option, file.name], text=True, env=environment)


def instructions_a_weight(kernel, options):
    """In the longest loop that multiplies, which takes one tile of weights each time round."""
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", dump(kernel.asm["cubin"], "-sass"))
    places = {int(address, 16): index for index, (address, _) in enumerate(listing)}
    loops = [
        listing[places[int(jump[1], 16)] : index + 1]
        for index, (_, text) in enumerate(listing)
        if (jump := re.search(r"BRA.*0x([0-9a-f]+)", text))
    ]
    longest = max(len(loop) for loop in loops if any("MMA" in text for _, text in loop))
    return longest * 32 * kernel.metadata.num_warps / (options["N"] * options["K"])


def main(capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    run = triton.JITFunction.run
    seen = set()

    def compile_only(function, *args, warmup, **options):
        kernel = run(function, *args, warmup=True, **options)
        if kernel.hash in seen:
            return
        seen.add(kernel.hash)
        usage = dump(kernel.asm["cubin"], "--dump-resource-usage")
        report = {
            "case": case,
            "kernel": kernel.name,
            "shared": kernel.metadata.shared,
            "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
            "pipelined": "cp.async" in kernel.asm["ptx"],
        }
        if kernel.name == "_multiply" and capability >= 80:
            report["instructions"] = instructions_a_weight(kernel, options)
        print(json.dumps(report))

    triton.JITFunction.run = compile_only
    for case in launch_each(capability):  # noqa: B007 (`compile_only` reads it)
        pass


if __name__ == "__main__":
    main(int(sys.argv[1]))
