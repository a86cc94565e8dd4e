"""Running a model's steps on torch devices, and getting ready for them."""

from dataclasses import replace

import torch
from torch import Tensor

from serve_app.arithmetic import ceil_div
from serve_app.backends.context import LoadContext
from serve_app.backends.torch.cache import TorchCache
from serve_app.backends.torch.checks import PROBE_BLOCKS
from serve_app.backends.torch.devices import Devices
from serve_app.backends.torch.graphs import StepGraphs, bucket_sizes
from serve_app.backends.torch.inputs import StepInputs
from serve_app.backends.torch.kernel_checks import use_triton_kernels
from serve_app.backends.torch.layout import StepFormat, lay_out
from serve_app.backends.torch.sizing import measure_block_count
from serve_app.backends.torch.stages import Forward, run_stages
from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import CacheSpec
from serve_app.errors import SetupError

_READ_THE_HOST = "attention", "linear_attention", "experts"  # as references; no graph can do so


class Executor:
    """Runs a forward pass on batches, by the fastest way that has passed its checks.

    It starts on the references, with a cache that is just enough for probing.
    """

    def __init__(
        self, forward: Forward, cache: TorchCache, devices: Devices, context: LoadContext
    ) -> None:
        self.cache = cache
        self.devices = devices
        self.graphs: StepGraphs | None = None
        self._forward = forward
        self._context = context
        self._max_rows = context.max_rows(cache.spec)
        # A job that is pooled may bring many texts.
        self._max_sequences = context.config.max_batch if context.generates else self._max_rows
        states = PROBE_BLOCKS if cache.spec.state_layers else 0
        self._resize(replace(cache.spec, state_slots=states), PROBE_BLOCKS)

    def forward(self, batch: Batch) -> Tensor:
        """float32, and valid until the next call. The host does not wait for it."""
        if self.graphs and self.graphs.can_run(batch):
            return self.graphs.run(batch)
        return self._run_eagerly(batch, self._mostly_decodes(len(batch.tokens)))

    def prepare(self) -> None:
        """Take the fast paths that work here, and give the cache what memory they leave."""
        cache = self.cache
        context = self._context
        if context.config.kv_cache_dtype == "fp8":
            cache.dtype = torch.float8_e4m3fn
            cache.resize(cache.block_count)
        if self.devices.has_triton:
            with self.devices.ranks.alone():
                use_triton_kernels(
                    self._forward, self._run_eagerly, cache, self.devices, context.card.vocabulary
                )
            self._require_attention()
        blocks = measure_block_count(self.forward, cache, self.devices, context)
        blocks = self.devices.ranks.least(blocks)
        self._resize(
            *context.divide_cache(cache.spec, blocks, cache.blocks_per_state, cache.layer_bytes)
        )
        if self.devices.has_triton:
            self._capture_graphs()
            self.adapters_changed()

    def adapters_changed(self) -> None:
        """Graphs hold the addresses of adapters' weights, and so are captured again."""
        if not self.graphs or not self._forward.is_native:
            return
        self.graphs.drop_adapters()
        self.devices.fast_paths.pop("adapter_graphs", None)
        if "adapters" in self.devices.fast_paths and self._is_on_everywhere("adapters"):
            with self.devices.fast_paths.checking("adapter_graphs"):
                self.graphs.capture_adapters()
                self.graphs.check_adapters(self._context.card.vocabulary)
            if not self._is_on_everywhere("adapter_graphs"):
                self.graphs.drop_adapters()

    def _run_eagerly(self, batch: Batch, mostly_decodes: bool) -> Tensor:
        layouts = {
            device: lay_out(batch, self.cache.spec, inputs, mostly_decodes)
            for device, inputs in self._inputs.items()
        }
        [result] = run_stages([*self._forward.layers, self._forward.head], layouts)
        return result.float().contiguous()

    def _mostly_decodes(self, tokens: int) -> bool:
        return self._context.generates and tokens <= 2 * self._context.config.max_batch

    def _resize(self, spec: CacheSpec, block_count: int) -> None:
        self.cache.spec = spec
        self.cache.resize(block_count)
        max_context = self._context.card.max_context
        # The step that measures memory has prompts beside a full batch.
        sequences = self._max_sequences + ceil_div(self._max_rows, max_context)
        tokens = max(self._max_rows, max_context, *bucket_sizes(self._max_rows))
        capacity = StepFormat(spec, tokens, sequences, mostly_decodes=True).length
        sizes = capacity, sequences, spec.blocks_for(max_context), bool(spec.window)
        used = {stage.device for stage in self._forward.layers} | {*self.cache.devices}
        self._inputs = {
            device: StepInputs(device, *sizes, self.devices.ranks)
            for device in self.devices.all
            if device in used
        }

    def _require_attention(self) -> None:
        if self._is_on_everywhere("attention") or self._context.config.allow_slow_attention:
            return
        reason = self.devices.fast_paths["attention"].removeprefix("off: ")
        raise SetupError(
            f"its attention kernel failed its check ({reason}); "
            "set 'allow_slow_attention: true' to serve it many times more slowly"
        )

    def _capture_graphs(self) -> None:
        fast_paths = self.devices.fast_paths
        for name in _READ_THE_HOST:
            if name in fast_paths and not self._is_on_everywhere(name):
                return fast_paths.turn_off("graphs", f"they need the {name} kernel")
        if self._inputs.keys() - {stage.device for stage in self._forward.layers}:
            return fast_paths.turn_off("graphs", "transformers' model spans several GPUs")
        formats = [
            StepFormat(self.cache.spec, size, self._max_sequences, self._mostly_decodes(size))
            for size in bucket_sizes(self._max_rows)
        ]
        max_batch = self._context.config.max_batch
        with fast_paths.checking("graphs"):
            graphs = StepGraphs(self._forward, formats, self._inputs, max_batch, self.devices)
            graphs.check(self._context.card.vocabulary)
        if self._is_on_everywhere("graphs"):
            self.graphs = graphs

    def _is_on_everywhere(self, name: str) -> bool:
        """Ranks must take the same path, or their collectives would not match."""
        fast_paths = self.devices.fast_paths
        if not self.devices.ranks.all(fast_paths.is_on(name)) and fast_paths.is_on(name):
            fast_paths.turn_off(name, "it failed on another rank")
        return fast_paths.is_on(name)
