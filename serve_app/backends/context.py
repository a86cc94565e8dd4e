"""All that a runner, or its backend, is built from."""

from dataclasses import dataclass

from serve_app.engine.cache_spec import CacheSpec
from serve_app.engine.config import EngineConfig
from serve_app.kernels.cpu.team import Team
from serve_app.planning.machine import available_memory
from serve_app.planning.memory import kv_block_count
from serve_app.types import ModelCard
from serve_app.weights.checkpoint import Checkpoint
from serve_app.weights.lora import Adapter
from serve_app.weights.pooling import PoolingSpec

_ENCODER_STEP_FACTOR = 3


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

    def max_step_tokens(self, spec: CacheSpec) -> int:
        """An encoder holds up no stream, and its steps are cheap, so they can be larger."""
        return self.config.max_step_tokens * (1 if spec.causal else _ENCODER_STEP_FACTOR)

    def max_rows(self, spec: CacheSpec) -> int:
        """The most tokens in a step. An encoder's oldest text, or a picture, goes whole."""
        picture = spec.images.joint_tokens if spec.images else 0
        return self.max_step_tokens(spec) + (picture if spec.causal else self.card.max_context)

    def host_block_count(self, block_bytes: int, context_blocks: int) -> int:
        """For a KV cache in main memory."""
        return kv_block_count(self.config, block_bytes, context_blocks, available_memory())
