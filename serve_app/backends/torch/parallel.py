"""The backend of a replica's first rank, which has the other ranks do as it does."""

from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from serve_app.backends.context import LoadContext
from serve_app.backends.reading import checked_adapters
from serve_app.backends.torch.backend import TorchBackend
from serve_app.backends.torch.followers import Followers
from serve_app.backends.torch.shard_reading import open_shard
from serve_app.engine.batch import Batch
from serve_app.engine.pictures import Picture
from serve_app.models.graph import Graph
from serve_app.models.ops import Family


class ParallelBackend(TorchBackend):
    """One shard of a family here, and each of the others in a process that this one starts."""

    def __init__(self, family: Family, context: LoadContext) -> None:
        self._whole_graph = Graph(family, context.generates)
        # What can be refused is refused before a process starts.
        open_shard(self._whole_graph, context, rank=0)
        checked_adapters(context, self._whole_graph)
        lost: Future[BaseException] = Future()
        self.followers = Followers(context, lost)
        with self.followers.loading():
            super().__init__(family, context)
        self.lost = lost

    def forward(self, batch: Batch) -> Any:
        with self.followers.calling("forward", _for_followers(batch)):
            return super().forward(batch)

    def set_adapters(self, context: LoadContext) -> None:
        checked_adapters(context, self._whole_graph)  # a refusal here leaves the ranks in step
        with self.followers.calling("set_adapters", context.adapters):
            super().set_adapters(context)


def _for_followers(batch: Batch) -> Batch:
    """Without what only the first rank has a use for: pixels, and the tokens on its device."""

    def without_pixels(picture: Picture) -> Picture:
        return replace(picture, arrays={})

    return replace(
        batch,
        pictures=[rows._replace(picture=without_pixels(rows.picture)) for rows in batch.pictures],
        sequence_pictures=[[*map(without_pixels, own)] for own in batch.sequence_pictures],
        media=[{}] * len(batch.media),
        sampled=None,
    )
