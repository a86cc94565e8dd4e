"""What the engine asks of a model."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import CacheSpec
from serve_app.engine.fast_paths import FastPaths
from serve_app.engine.pooler import Pooler
from serve_app.engine.sampling import Sampler


class Runner(Protocol):
    """A loaded model with its KV cache, which computes one batch at a time."""

    name: str
    device: str
    sampler: Sampler  # one that takes this runner's logits
    pooler: Pooler | None  # if it embeds or reranks
    adapter_names: Sequence[str]
    cache_spec: CacheSpec
    block_count: int
    max_context: int
    max_step_tokens: int
    fast_paths: FastPaths
    lost: Future[BaseException]  # set if it can compute no more, though no step may have shown that
    can_overlap: bool  # `forward` does not wait for the device, and takes `Batch.sampled`

    def forward(self, batch: Batch) -> Any:
        """Cache the batch's keys and values, and return float32 [logit rows, vocabulary].

        A runner with a pooler returns those rows' hidden states instead, as a NumPy array.
        The caller may change the result, which is valid until the next call. After a MemoryError
        the engine tries again with less. After any other error it looks for the sequence at
        fault, and stops for good if the runner cannot even pass a self-test.
        """
        ...

    def release(self, sequence_id: int) -> None:
        """Drop what is kept of a sequence outside its blocks, which it has lost."""
        ...
