"""One sequence of transformers' `generate`, stepped from outside."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch


class Decoding:
    """One sequence's cache and inputs, as the model's own `generate` would keep them.

    `generate` prepares the inputs, runs any encoder and makes the cache; then we take over.
    After each call, `logits` has a row for at least the last `rows` tokens.
    """

    def __init__(
        self, model: Any, prompt: Sequence[int], media: Mapping[str, Any], rows: int
    ) -> None:
        self._model = model
        ids = self._tensor(prompt)
        inputs = {name: torch.tensor(array, device=model.device) for name, array in media.items()}
        inputs = {n: t.to(model.dtype) if t.is_floating_point() else t for n, t in inputs.items()}
        self._ids, self._kwargs = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            custom_generate=_hand_over,
            max_new_tokens=1,
            use_cache=True,
            **inputs,
        )
        self._run(rows, is_first_iteration=True)
        forced = model.generation_config.forced_bos_token_id
        if model.config.is_encoder_decoder and forced is not None:
            self.extend([forced], 1)

    def extend(self, tokens: Sequence[int], rows: int) -> None:
        self._kwargs = self._model._update_model_kwargs_for_generation(
            self._outputs, self._kwargs, self._model.config.is_encoder_decoder, len(tokens)
        )
        self._ids = torch.cat([self._ids, self._tensor(tokens)], dim=1)
        self._run(rows, next_sequence_length=len(tokens))

    def _run(self, rows: int, **step: Any) -> None:
        if "logits_to_keep" in self._kwargs:
            self._kwargs["logits_to_keep"] = max(1, rows)
        inputs = self._model.prepare_inputs_for_generation(self._ids, **step, **self._kwargs)
        self._outputs: Any = self._model(**inputs, return_dict=True)
        self.logits: torch.Tensor = self._outputs.logits[0]

    def _tensor(self, tokens: Sequence[int]) -> torch.Tensor:
        return torch.tensor([list(tokens)], device=self._model.device)


def _hand_over(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, dict[str, Any]]:
    return input_ids, kwargs
