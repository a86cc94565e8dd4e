"""The pooling runner: any model of transformers that embeds or reranks, a text at a time."""

from typing import Any

import numpy as np
import torch
import transformers

from serve_app.backends.context import LoadContext
from serve_app.backends.torch.transfer import raising_memory_error
from serve_app.engine.batch import NO_ADAPTER, Batch
from serve_app.engine.cache_spec import AttentionShape, CacheSpec
from serve_app.engine.pooler import Pooler
from serve_app.runners.hf.base import TransformersRunner
from serve_app.runners.pooler import load_pooler


class PoolingRunner(TransformersRunner):
    """Gives transformers each text whole, and keeps nothing. Its blocks only count tokens."""

    name = "pooling"
    unused_weights: tuple[str, ...] = ("pooler.",)  # one saved with another head lacks these

    def __init__(self, context: LoadContext) -> None:
        assert context.pooling
        self._is_classifier = context.card.task == "rerank" and not context.pooling.answer_tokens
        if self._is_classifier:
            self.unused_weights = ()
        super().__init__(context)
        # A classifier pools by itself, and its one row for a text is the score.
        self.pooler = Pooler(["lasttoken"])
        if not self._is_classifier:
            self.pooler = load_pooler(context.pooling, context.checkpoint)
        self.cache_spec = CacheSpec.of_encoder(AttentionShape(1, 1, 1))
        self.block_count = context.config.max_batch * self.cache_spec.blocks_for(self.max_context)

    def auto_class(self) -> Any:
        if self._is_classifier:
            return transformers.AutoModelForSequenceClassification
        if "t5" in self.config.model_type:
            return transformers.AutoModelForTextEncoding  # without the decoder
        return transformers.AutoModel

    @torch.inference_mode()
    @raising_memory_error()
    def forward(self, batch: Batch) -> Any:
        wanted = np.bincount(batch.row_sequences[batch.logit_rows])
        outputs = [self._compute(batch, index)[-count:] for index, count in enumerate(wanted)]
        return torch.cat(outputs).float().cpu().numpy()

    def _compute(self, batch: Batch, index: int) -> torch.Tensor:
        adapter = int(batch.adapters[index])
        self.adapters.rows = {} if adapter == NO_ADAPTER else {adapter: slice(None)}
        rows = slice(*batch.row_starts[index : index + 2])
        tokens = batch.tokens[rows]
        arrays = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        if batch.token_types[rows].any():
            arrays["token_type_ids"] = batch.token_types[rows]
        device = self.devices.all[0]
        inputs = {name: torch.tensor(a[None], device=device).long() for name, a in arrays.items()}
        output = self.model(**inputs)
        result: torch.Tensor = output.logits if self._is_classifier else output[0][0]
        return result
