"""The native runners, with a vision tower in front of them if the checkpoint has one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from serve_app.backends.context import LoadContext
from serve_app.engine.batch import Batch
from serve_app.models.vision import TOWERS
from serve_app.runners import native
from serve_app.weights.lora import Adapter

if TYPE_CHECKING:
    from serve_app.runners.hf.tower import VisionTower


class _TowerRunner(native.NativeRunner):
    """Gives the backend the vectors of each step's pictures."""

    def __init__(self, context: LoadContext) -> None:
        self.tower: VisionTower | None = None
        # The tower comes first, since on a GPU the cache takes all that is left.
        if context.checkpoint.config.get("model_type") in TOWERS and context.generates:
            from serve_app.runners.hf import tower  # brings torch and transformers with it

            self.tower = tower.VisionTower(context)
            context = replace(context, adapters=self.tower.add_adapters(context.adapters))
        super().__init__(context)

    def forward(self, batch: Batch) -> Any:
        if self.tower and batch.pictures:
            batch = self.tower.with_vectors(batch, self.adapter_names)
        return super().forward(batch)

    def change_adapters(self, kept: Collection[str], new: Mapping[str, Adapter]) -> None:
        if not self.tower:
            return super().change_adapters(kept, new)
        try:
            super().change_adapters(kept, self.tower.add_adapters(new))
        finally:
            self.tower.keep_adapters(self.adapter_names)

    def release(self, sequence_id: int) -> None:
        if self.tower:
            self.tower.release(sequence_id)


class FusedRunner(_TowerRunner, native.FusedRunner):
    """On the CPU kernels."""


class FusedGpuRunner(_TowerRunner, native.FusedGpuRunner):
    """On torch."""
