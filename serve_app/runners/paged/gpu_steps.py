"""The paged runner's steps on GPUs, and how it gets ready for them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType

import numpy as np
from torch import Tensor

from serve_app.engine.device_sampler import DeviceSampler
from serve_app.engine.runner import Chunk
from serve_app.engine.sampler import Reading
from serve_app.engine.sequence import Sequence as EngineSequence
from serve_app.engine.transfer import upload
from serve_app.kernels import reference
from serve_app.kernels.reference import Layout
from serve_app.runners.budget import kv_block_count
from serve_app.runners.gpu.checks import noise, or_the_reference, require_match
from serve_app.runners.gpu.devices import Gpus
from serve_app.runners.gpu.plan import Usage, count_blocks
from serve_app.runners.paged.attention import Pass
from serve_app.runners.paged.checks import PROBE_BLOCKS, probe_chunk
from serve_app.runners.paged.gpu_cache import BLOCK_SIZE, GpuCache, lay_out
from serve_app.runners.paged.graphs import DecodeBuffers, DecodeGraphs, bucket_sizes
from serve_app.runners.source import Source
from serve_app.types import Job, SamplingParams

Model = Callable[[Tensor, Tensor, Tensor, Pass], Tensor]  # tokens, positions, rows wanted


class GpuSteps:
    """Starts on the reference attention, with a cache that is just enough for the probe."""

    def __init__(self, model: Model, cache: GpuCache, gpus: Gpus) -> None:
        self._model, self.cache, self._gpus = model, cache, gpus
        self.graphs: DecodeGraphs | None = None
        cache.resize(PROBE_BLOCKS)

    def forward(self, batch: Sequence[Chunk]) -> Tensor:
        if self.graphs and self.graphs.can_run(batch):
            return self.graphs.run(batch)
        device = self._gpus.devices[0]
        tokens: list[int] = []
        wanted: list[int] = []
        for chunk in batch:
            tokens += chunk.tokens
            wanted += range(len(tokens) - chunk.logits, len(tokens))
        layout = lay_out(batch, self.cache.shape, device)
        inputs = upload(tokens, np.int64, device), upload(wanted, np.int64, device)
        return self._run(*inputs, layout).float().contiguous()

    def prepare(self, source: Source, windows: set[int], probe: Callable[[], None]) -> None:
        """Take the fast paths that work here, and give the cache what memory they leave."""
        if self._gpus.has_triton:
            checked: ModuleType = reference
            with or_the_reference("the attention kernels"):
                self.cache.kernels = self._check_attention_kernels(windows)
                probe()  # the model's own tensors have other strides, and so other compiled code
                checked = self.cache.kernels
            self.cache.kernels = checked
        self.cache.resize(min(self._count_blocks(source), source.cache_tokens // BLOCK_SIZE))
        # The reference reads lengths on the host, and a graph is captured on one device.
        if self.cache.kernels is not reference and len(self._gpus.devices) == 1:
            with or_the_reference("CUDA graphs"):
                self._use_graphs(source)

    def _run(self, tokens: Tensor, wanted: Tensor, layout: Layout) -> Tensor:
        call = Pass(self.cache, layout)
        return self._model(tokens.long(), layout.positions.long(), wanted.long(), call)

    def _check_attention_kernels(self, windows: set[int]) -> ModuleType:
        from serve_app.kernels import cuda

        shape, dtype = self.cache.shape, self.cache.dtype
        scale, kv_shape = shape.head_dim**-0.5, (shape.kv_heads, shape.head_dim)
        far = replace(probe_chunk([0], 100), blocks=[5, 0, 7, 2, 9, 4, 1])
        prefill = replace(probe_chunk([0] * 21, 10), blocks=[8, 3])
        for device in set(self.cache.devices):
            for batch in ([far, probe_chunk([0], 0, 6)], [far, prefill]):
                layout = lay_out(batch, shape, device)
                count = len(layout.positions)
                query = noise(count, shape.heads, shape.head_dim, dtype=dtype, device=device)
                key, value = noise(2, count, *kv_shape, dtype=dtype, device=device)
                want = noise(2, 10, BLOCK_SIZE, *kv_shape, dtype=dtype, device=device)
                got = want.clone()
                reference.write_kv(want, key, value, layout)
                cuda.write_kv(got, key, value, layout)
                require_match(got.flatten(0, 2), want.flatten(0, 2))
                for window in {min(window, 40) for window in windows} | {max(windows)}:
                    arguments = query, want, layout, scale, window
                    require_match(cuda.attend(*arguments), reference.attend(*arguments))
        return cuda

    def _count_blocks(self, source: Source) -> int:
        weights = self._gpus.held()
        peaks = self._gpus.peak(lambda: self._largest_step(source))
        devices = [
            Usage(limit, held, max(0, peak - held), self.cache.block_bytes[device])
            for device, limit, held, peak in zip(
                self._gpus.devices, self._gpus.limits, weights, peaks, strict=True
            )
        ]
        count = count_blocks(devices, source.config.kv_cache_gb, PROBE_BLOCKS + 1) - 1
        self._gpus.held()  # hands the step's memory back, so that the cache can be in one piece
        if source.config.compute_device == "mps" and not source.config.kv_cache_gb:
            # A Mac's GPU takes main memory, which other programs need too.
            block, per_context = (
                self.cache.block_bytes.total(),
                source.card.max_context // BLOCK_SIZE,
            )
            return min(count, kv_block_count(source.config, block, per_context + 1))
        return count

    def _largest_step(self, source: Source) -> None:
        """Every token that a step may have, and a full batch sampled in the dearest way."""
        rows, tokens = source.config.max_batch, source.step_tokens
        length = min(source.card.max_context, tokens - rows + 1)
        lengths = [1] * (rows - 1) + [length] * ((tokens - rows + 1) // length)
        job = Job([0], SamplingParams(top_p=0.5, logprobs=1))
        batch = [Chunk([0] * n, 0, [0] * -(-n // BLOCK_SIZE), 1, job, {}) for n in lengths]
        sequence = EngineSequence(job, source.card.max_context)
        readings = [Reading(row, sequence, None, 1) for row in range(len(batch))]
        DeviceSampler().read(self.forward(batch), readings)

    def _use_graphs(self, source: Source) -> None:
        sizes, device = bucket_sizes(source.config.max_batch), self._gpus.devices[0]
        buffers = DecodeBuffers(sizes[-1], source.card.max_context, self.cache.block_count, device)
        graphs = DecodeGraphs(self._run, buffers, sizes, self._gpus)
        # Other tokens and positions than at the capture, which shows if any were baked in.
        token = source.card.vocabulary // 2
        self.forward([probe_chunk([token - block], 0, block) for block in range(PROBE_BLOCKS)])
        batch = [probe_chunk([token + block], 1, block) for block in range(PROBE_BLOCKS)]
        for size in sizes:
            require_match(*graphs.both_ways(batch[:size], size))
        self.graphs = graphs
