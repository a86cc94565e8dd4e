"""All that a runner, or its backend, is built from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from serve_app.engine.cache_spec import CacheSpec
from serve_app.engine.config import EngineConfig
from serve_app.errors import SetupError
from serve_app.kernels.cpu.isa import HOST
from serve_app.kernels.cpu.team import Team
from serve_app.planning.machine import available_memory
from serve_app.planning.memory import kv_block_count
from serve_app.planning.windows import LayerBytes, share_with_windows
from serve_app.types import ModelCard
from serve_app.weights.checkpoint import Checkpoint
from serve_app.weights.lora import Adapter
from serve_app.weights.pooling import PoolingSpec

_ENCODER_STEP_FACTOR = 3
_SAVED_STATES = 16  # beside those of a full batch
_EXTRA_STATES = 2  # the empty one, and the spare one


@dataclass(frozen=True)
class LoadContext:
    """A model whose files are open, with the settings and the threads to load it with."""

    config: EngineConfig
    card: ModelCard
    checkpoint: Checkpoint
    adapters: dict[str, Adapter]
    team: Team
    max_cache_tokens: int  # the most that its KV cache may hold, whatever memory there is
    pooling: PoolingSpec | None = None

    @property
    def generates(self) -> bool:
        return self.pooling is None

    @property
    def quantized(self) -> bool:
        return bool(self.checkpoint.quantized_modules) or self.config.quantize != "none"

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether the CPU kernels round float weights and their inputs to that."""
        return self.config.bfloat16_products and self.config.device == "cpu" and HOST.has_bfloat16

    @property
    def rounds_activations(self) -> bool:
        return self.quantized or self.multiplies_bfloat16

    def max_step_tokens(self, spec: CacheSpec) -> int:
        """An encoder holds up no stream, and its steps are cheap, so they can be larger."""
        return self.config.max_step_tokens * (1 if spec.causal else _ENCODER_STEP_FACTOR)

    def max_rows(self, spec: CacheSpec) -> int:
        """The most tokens in a step. An encoder's oldest text, or a picture, goes whole."""
        budget = self.max_step_tokens(spec)
        return spec.longest_chunk(budget) if spec.causal else budget + self.card.max_context

    def host_block_count(self, block_bytes: int, context_blocks: int) -> int:
        """For a KV cache in main memory."""
        return kv_block_count(self.config, block_bytes, context_blocks, available_memory())

    def context_blocks(self, spec: CacheSpec, blocks_per_state: int) -> int:
        """The memory of one whole context and of all recurrent states, counted in blocks."""
        states = self._wanted_states + _EXTRA_STATES
        return spec.blocks_for(self.card.max_context) + states * blocks_per_state

    def divide_cache(
        self, spec: CacheSpec, blocks: int, blocks_per_state: int, layers: Sequence[LayerBytes]
    ) -> tuple[CacheSpec, int]:
        """Give recurrent or windowed layers their part of the memory of `blocks` of all layers.

        Also returns how many blocks the other layers have.
        """
        most_blocks = self.max_cache_tokens // spec.block_size
        if spec.state_layers:
            spec, blocks = self._share_with_states(spec, blocks, blocks_per_state)
        elif spec.causal:
            sizes = self.card.max_context, self.config.max_batch, self.max_step_tokens(spec)
            spec, blocks = share_with_windows(spec, min(blocks, most_blocks), layers, *sizes)
        return spec, min(blocks, most_blocks)

    def _share_with_states(
        self, spec: CacheSpec, blocks: int, blocks_per_state: int
    ) -> tuple[CacheSpec, int]:
        """Recurrent states take up to half of the memory."""
        slots = min(self._wanted_states, blocks // 2 // blocks_per_state - _EXTRA_STATES)
        if slots < 2:
            raise SetupError("its cache has no room for one sequence's states; raise kv_cache_gb")
        return replace(spec, state_slots=slots), blocks - (slots + _EXTRA_STATES) * blocks_per_state

    @property
    def _wanted_states(self) -> int:
        return 2 * self.config.max_batch + _SAVED_STATES
