"""The settings that an engine is built from. docs/configuration.md describes the keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from serve_app.types import ModelTask


@dataclass(frozen=True)
class EngineConfig:
    """Which model to load, and where and how to compute it.

    It is a plain dataclass, so that an engine also runs where pydantic and Ray are not installed.
    """

    source: str
    name: str = "model"
    revision: str | None = None
    task: ModelTask | None = None
    trust_remote_code: bool = False
    runner: str | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)
    dtype: str = "auto"
    quantize: str = "none"
    bfloat16_products: bool = False
    device: str = "cpu"  # cpu, cuda or mps
    gpu_share: float = 0.0
    gpu_split: Sequence[float] | None = None
    tensor_parallel: bool = False
    cpus: float | None = None
    threads: int | None = None
    max_context: int | None = None
    kv_cache_gb: float | None = None
    kv_cache_dtype: str = "auto"  # or fp8
    allow_slow_attention: bool = False
    max_batch: int = 32
    speculate: bool = True
    draft: str | None = None
    pooling: str | None = None
    normalize: bool | None = None
    dense_layers: bool | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None

    @property
    def rank_count(self) -> int:
        """The processes that share each layer. `gpu_share` counts them on a CPU too."""
        return int(self.gpu_share) if self.tensor_parallel else 1

    @property
    def float8_key(self) -> str | None:
        """A key that asks for FP8, if any does."""
        return next((k for k in ("quantize", "kv_cache_dtype") if getattr(self, k) == "fp8"), None)

    def gpu_dtype(self, stated: str) -> str:
        """The type that a GPU computes in. `stated` is the one that the checkpoint names."""
        if self.dtype != "auto":
            return self.dtype
        # float32 takes twice the memory and no tensor cores, and bfloat16 has its range.
        return "bfloat16" if stated == "float32" else stated

    @property
    def max_step_tokens(self) -> int:
        """The most in a step. Beside running streams, a long prompt gets fewer."""
        least = 256
        if self.device == "cuda":  # a card that holds a large batch has the memory for a large step
            least = 2048 if self.max_batch >= 128 else 1024
        return max(least, 2 * self.max_batch)
