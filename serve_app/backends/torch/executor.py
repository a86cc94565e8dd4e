"""Running a model's steps on torch devices, and getting ready for them."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import numpy as np
from torch import Tensor

from serve_app.backends.context import LoadContext
from serve_app.backends.torch.cache import PagedAttention, TorchCache, lay_out
from serve_app.backends.torch.checks import (
    PROBE_BLOCKS,
    CheckedAttention,
    check_attention_kernels,
    or_the_reference,
    probe_chunk,
    require_match,
)
from serve_app.backends.torch.devices import Devices
from serve_app.backends.torch.graphs import DecodeBuffers, DecodeGraphs, bucket_sizes
from serve_app.backends.torch.sampler import TorchSampler
from serve_app.backends.torch.transfer import upload, upload_adapter_rows
from serve_app.engine.batch import Batch, Chunk
from serve_app.kernels import reference
from serve_app.kernels.reference import Layout
from serve_app.planning.gpu_memory import MemoryUse, count_blocks
from serve_app.types import Job, SamplingParams

# From tokens, the rows that need logits, their attention, and each adapter's rows, to logits.
Forward = Callable[[Tensor, Tensor, PagedAttention, Mapping[int, Tensor]], Tensor]


class Executor:
    """Runs a forward pass on batches, by the fastest way that has passed its checks.

    It starts on the reference attention, with a cache that is just enough for probing.
    """

    def __init__(self, forward: Forward, cache: TorchCache, devices: Devices) -> None:
        self.cache = cache
        self.graphs: DecodeGraphs | None = None
        self._forward = forward
        self._devices = devices
        self._home = devices.all[0]
        cache.resize(PROBE_BLOCKS)

    def forward(self, batch: Batch) -> Tensor:
        if self.graphs and self.graphs.can_run(batch):
            return self.graphs.run(batch)
        tokens = upload(batch.tokens, np.int64, self._home)
        logit_rows = upload(batch.logit_rows, np.int64, self._home)
        paged = PagedAttention(self.cache, lay_out(batch, self.cache.spec, self._home))
        adapter_rows = upload_adapter_rows(batch, self._home)
        return self._forward(tokens, logit_rows, paged, adapter_rows).float().contiguous()

    def prepare(self, context: LoadContext, is_static: bool = True) -> None:
        """Take the fast paths that work here, and give the cache what memory they leave.

        A forward pass that depends on values on the host is not `is_static`, and has no graphs.
        """
        if self._devices.has_triton:
            self.cache.kernels = self._attention_kernels(context.card.vocabulary)
        cache = self.cache
        cache.spec, blocks = context.divide_cache(
            cache.spec, self._count_blocks(context), cache.blocks_per_state, cache.layer_bytes
        )
        cache.resize(blocks)
        # The reference reads lengths on the host, and a graph is captured on one device.
        can_capture = self.cache.kernels is not reference and len(self._devices.all) == 1
        if can_capture and context.generates and is_static and not cache.spec.window:
            with or_the_reference("CUDA graphs"):
                self.graphs = self._checked_graphs(context)

    def _run_chunks(self, chunks: Sequence[Chunk]) -> Tensor:
        return self.forward(Batch.pack(chunks))

    def _attention_kernels(self, vocabulary: int) -> ModuleType:
        with or_the_reference("the attention kernels"):
            from serve_app.kernels import cuda

            check_attention_kernels(cuda, self.cache)
            # The model's own tensors have other strides, and so get other compiled code.
            self.cache.kernels = CheckedAttention(cuda)
            tokens = list(range(vocabulary // 4, vocabulary // 4 + 7))
            self._run_chunks([probe_chunk(tokens, 0, 0), probe_chunk(tokens[::-1], 0, 1)])
            self._run_chunks([probe_chunk(tokens[:1], len(tokens), 0)])
            return cuda
        return reference

    def _count_blocks(self, context: LoadContext) -> int:
        config = context.config
        context_blocks = context.context_blocks(self.cache.spec, self.cache.blocks_per_state)
        if config.device == "cpu":
            return context.host_block_count(self.cache.block_bytes.total(), context_blocks)
        weights = self._devices.held()
        peaks = self._devices.peak(lambda: self._run_largest_step(context))
        measured = zip(self._devices.all, self._devices.limits, weights, peaks, strict=True)
        uses = [
            MemoryUse(limit, held, max(0, peak - held), self.cache.block_bytes[device])
            for device, limit, held, peak in measured
        ]
        count = count_blocks(uses, config.kv_cache_gb, PROBE_BLOCKS + 1) - 1  # but the spare one
        self._devices.held()  # hands the step's memory back, so that the cache can be in one piece
        if config.device == "mps" and not config.kv_cache_gb:
            # A Mac's GPU takes main memory, which other programs need too.
            modest = context.host_block_count(self.cache.block_bytes.total(), context_blocks)
            return min(count, modest)
        return count

    def _run_largest_step(self, context: LoadContext) -> None:
        """Every token that a step may have, and a full batch sampled in the costliest way."""
        decoding = context.config.max_batch - 1
        prompt_tokens = context.max_rows(self.cache.spec) - decoding
        prompt_length = min(context.card.max_context, prompt_tokens)
        lengths = [1] * decoding + [prompt_length] * (prompt_tokens // prompt_length)
        job = Job([0], SamplingParams())
        chunks = [Chunk([0] * n, 0, [0] * self.cache.spec.blocks_for(n), 1, job) for n in lengths]
        logits = self._run_chunks(chunks)
        if context.generates:
            TorchSampler(self._devices).rehearse(logits)

    def _checked_graphs(self, context: LoadContext) -> DecodeGraphs:
        def run(tokens: Tensor, logit_rows: Tensor, layout: Layout) -> Tensor:
            paged = PagedAttention(self.cache, layout)
            return self._forward(tokens.long(), logit_rows.long(), paged, {})

        sizes = bucket_sizes(context.config.max_batch)
        spare_block = self.cache.block_count
        buffers = DecodeBuffers(sizes[-1], context.card.max_context, spare_block, self._home)
        graphs = DecodeGraphs(run, buffers, sizes, self._devices)
        # Other tokens and positions than at the capture, which shows if any were baked in.
        token = context.card.vocabulary // 2
        self._run_chunks([probe_chunk([token - block], 0, block) for block in range(PROBE_BLOCKS)])
        chunks = [probe_chunk([token + block], 1, block) for block in range(PROBE_BLOCKS)]
        for size in sizes:
            require_match(*graphs.both_ways(Batch.pack(chunks[:size]), size))
        return graphs
