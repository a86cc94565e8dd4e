"""Comparing the decoder's Triton kernels with their references, on this GPU with this model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from serve_app.backends.torch.cache import TorchCache
from serve_app.backends.torch.checks import noise, probe_chunk, require_match
from serve_app.backends.torch.devices import Devices
from serve_app.backends.torch.inputs import StepInputs
from serve_app.backends.torch.kernels import Kernels, triton_kernels
from serve_app.backends.torch.layout import lay_out
from serve_app.backends.torch.stages import Forward
from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import EMPTY_STATE, SPARE_STATE, CacheSpec

Run = Callable[[Batch, bool], Tensor]  # a step without graphs, and whether it mostly decodes

# The argument that a kernel writes to, and the first dimension of its vectors.
_WRITES = {"rotary": (2, 3), "linear_attention": (3, 1)}
_NOISE_BLOCKS = 24


def use_triton_kernels(
    forward: Forward, run: Run, cache: TorchCache, devices: Devices, vocabulary: int
) -> None:
    """Each is checked among references, so that a fault is laid to the right one."""
    references = Kernels()
    passed = {}
    for name in forward.kernel_names:
        reference = getattr(references, name)
        with devices.fast_paths.checking(name):
            kernel = getattr(triton_kernels(), name)
            compared = partial(_compare, kernel, reference, _WRITES.get(name))
            setattr(forward.kernels, name, compared)
            _run_probes(run, cache.spec, vocabulary)
            if name == "attention":
                _attend_to_noise(compared, cache, devices)
            passed[name] = kernel
        setattr(forward.kernels, name, reference)
    for name, kernel in passed.items():
        setattr(forward.kernels, name, kernel)


def _compare(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    writes: tuple[int, int] | None,
    *arguments: Any,
) -> Any:
    """Returns the reference's result, so that errors do not add up over the layers."""
    own_arguments = list(arguments)
    if writes:
        index, vector_dimension = writes
        own_arguments[index] = arguments[index].clone()
    got = kernel(*own_arguments)
    want = reference(*arguments)
    for pair in zip(tree_leaves(got), tree_leaves(want), strict=True):
        require_match(*pair)
    if writes:
        written = own_arguments[index], arguments[index]
        require_match(*(tensor.flatten(0, vector_dimension - 1) for tensor in written))
    return want


def _run_probes(run: Run, spec: CacheSpec, vocabulary: int) -> None:
    """Two prompts, and a token after one of them."""
    tokens = list(range(vocabulary // 4, vocabulary // 4 + 7))
    first = replace(probe_chunk(tokens, 0, 0), state_slots=(EMPTY_STATE, 0))
    second = replace(probe_chunk(tokens[:2:-1], 0, 1), state_slots=(EMPTY_STATE, 1))
    run(Batch.pack([first, second]), False)
    if spec.causal:
        decode = replace(probe_chunk(tokens[:1], len(tokens), 0), state_slots=(0, SPARE_STATE))
        run(Batch.pack([decode]), True)


def _attend_to_noise(attend: Callable[..., Tensor], cache: TorchCache, devices: Devices) -> None:
    """The probes have one block. These contexts are scattered, and one is cut into parts."""
    spec = cache.spec
    scattered = [5 * page % _NOISE_BLOCKS for page in range(_NOISE_BLOCKS)]
    far = replace(probe_chunk([0], 300), blocks=scattered)
    prompt = replace(probe_chunk([0] * 21, 10), blocks=[8, 3])
    batch = Batch.pack([far, prompt])
    own_windows = [group.window for group in spec.groups]
    windows = {min(window, 40) for window in own_windows} | {max(own_windows)}
    kinds = set(zip(cache.devices, spec.shapes, strict=True))
    for device, (heads, kv_heads, head_dim) in kinds:
        inputs = StepInputs(device, 1 << 13, 2, _NOISE_BLOCKS, False, devices.ranks)
        query = noise(len(batch.tokens), heads, head_dim, dtype=cache.compute_dtype, device=device)
        shape = 2, _NOISE_BLOCKS, spec.block_size, kv_heads, head_dim
        blocks = noise(*shape, dtype=cache.dtype, device=device)
        for mostly_decodes in {False, spec.causal}:
            layout = lay_out(batch, spec, inputs, mostly_decodes)
            if spec.causal and layout.ends is not None:  # as if the prompt began with a picture
                layout = layout._replace(ends=torch.clamp(layout.ends, min=20))
            for window in windows:
                attend(query, blocks, layout, head_dim**-0.5, window)
