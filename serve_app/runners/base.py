"""What all runners share."""

from concurrent.futures import Future

from serve_app.backends.context import LoadContext
from serve_app.engine.fast_paths import FastPaths
from serve_app.engine.pooler import Pooler


class BaseRunner:
    """The parts of a `Runner` that follow from the config alone."""

    def __init__(self, context: LoadContext) -> None:
        self.context = context
        self.device = context.config.device
        self.adapter_names = list(context.adapters)
        self.max_context = context.card.max_context
        self.max_step_tokens = context.config.max_step_tokens
        self.pooler: Pooler | None = None
        self.fast_paths = FastPaths()
        self.lost: Future[BaseException] = Future()
        self.can_overlap = False

    def release(self, sequence_id: int) -> None:
        """A paged cache keeps nothing outside its blocks."""
