"""How many KV blocks fit beside the weights and the largest step."""

from collections.abc import Callable

from torch import Tensor

from serve_app.backends.context import LoadContext
from serve_app.backends.torch.cache import TorchCache
from serve_app.backends.torch.checks import PROBE_BLOCKS
from serve_app.backends.torch.devices import Devices
from serve_app.backends.torch.sampler import TorchSampler
from serve_app.engine.batch import Batch, Chunk
from serve_app.planning.gpu_memory import MemoryUse, count_blocks
from serve_app.types import Job, SamplingParams


def measure_block_count(
    forward: Callable[[Batch], Tensor], cache: TorchCache, devices: Devices, context: LoadContext
) -> int:
    config = context.config
    context_blocks = context.context_blocks(cache.spec, cache.blocks_per_state)
    if config.device == "cpu":
        return context.host_block_count(cache.block_bytes.total(), context_blocks)
    weights = devices.held()
    peaks = devices.peak(lambda: _run_largest_step(forward, cache, devices, context))
    measured = zip(devices.all, devices.limits, weights, peaks, strict=True)
    uses = [
        MemoryUse(limit, held, max(0, peak - held), cache.block_bytes[device])
        for device, limit, held, peak in measured
    ]
    count = count_blocks(uses, config.kv_cache_gb, PROBE_BLOCKS + 1) - 1  # but the spare one
    devices.held()  # hands the step's memory back, so that the cache can be in one piece
    if config.device == "mps" and not config.kv_cache_gb:
        # A Mac's GPU takes main memory, which other programs need too.
        return min(count, context.host_block_count(cache.block_bytes.total(), context_blocks))
    return count


def _run_largest_step(
    forward: Callable[[Batch], Tensor], cache: TorchCache, devices: Devices, context: LoadContext
) -> None:
    """Every token that a step may have, and a full batch sampled in the costliest way."""
    decoding = context.config.max_batch - 1
    prompt_tokens = context.max_rows(cache.spec) - decoding
    prompt_length = min(context.card.max_context, prompt_tokens)
    lengths = [1] * decoding + [prompt_length] * (prompt_tokens // prompt_length)
    job = Job([0], SamplingParams())
    chunks = [Chunk([0] * n, 0, [0] * cache.spec.blocks_for(n), 1, job) for n in lengths]
    logits = forward(Batch.pack(chunks))
    if context.generates:
        TorchSampler(devices).rehearse(logits)
