"""The T5 runner: all sequences share each product, and attend to caches of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from serve_app.backends.context import LoadContext
from serve_app.backends.torch.transfer import raising_memory_error
from serve_app.engine.batch import NO_ADAPTER, Batch
from serve_app.engine.cache_spec import AttentionShape, LayerGroup
from serve_app.errors import UnsupportedError
from serve_app.runners.hf.generic import GenericRunner
from serve_app.runners.registry import T5_TYPES

_LARGEST_FLOAT16 = 64_000.0  # T5's activations can overflow, and transformers clamps them too


@dataclass
class _Text:
    """One sequence's prompt or answer. Keys and values are [2, heads, tokens, head_dim]."""

    adapter: int
    start: int = 0  # the position of the first of `tokens`
    tokens: list[int] = field(default_factory=list)  # those to compute next
    own: dict[int, Tensor] = field(default_factory=dict)  # by layer
    of_prompt: dict[int, Tensor] = field(default_factory=dict)  # what an answer's layers attend to


class T5Runner(GenericRunner):
    """T5, Flan-T5 and mT5, on transformers' modules."""

    name = "t5"

    def __init__(self, context: LoadContext) -> None:
        super().__init__(context)
        self.cache_spec = replace(self.cache_spec, can_undo_step=True)
        self._texts: dict[int, tuple[_Text, _Text]] = {}  # each sequence's prompt and answer

    def check_config(self) -> None:
        super().check_config()
        if self.config.model_type not in T5_TYPES:
            raise UnsupportedError(f"it serves {', '.join(T5_TYPES)}")

    @torch.inference_mode()
    @raising_memory_error()
    def forward(self, batch: Batch) -> Any:
        texts = [self._take(batch, index) for index in range(len(batch.sequence_ids))]
        starting = [pair for pair in texts if pair[1].tokens and not pair[1].start]
        if starting:
            self._encode(*zip(*starting, strict=True))
        counts = np.bincount(batch.row_sequences[batch.logit_rows], minlength=len(texts))
        wanted = {index: int(count) for index, count in enumerate(counts) if texts[index][1].tokens}
        answers = [texts[index][1] for index in wanted]
        logits = self._decode(answers, list(wanted.values())) if answers else torch.empty(0, 0)
        return logits.numpy() if self.device == "cpu" else logits

    def release(self, sequence_id: int) -> None:
        self._texts.pop(sequence_id, None)

    def _take(self, batch: Batch, index: int) -> tuple[_Text, _Text]:
        """Place a chunk in its texts. The prompt's last token stands for the answer's start token.

        It goes by positions alone, so that a step can be run again, or a draft be dropped.
        """
        adapter = int(batch.adapters[index])
        new = _Text(adapter), _Text(adapter)
        prompt, answer = self._texts.setdefault(int(batch.sequence_ids[index]), new)
        rows = batch.row_ranges[index]
        tokens = batch.tokens[rows.start : rows.stop].tolist()
        start = int(batch.positions[rows.start])
        missing = int(batch.prompt_lengths[index]) - start  # of the prompt
        answer.start = max(0, 1 - missing)
        answer.tokens = tokens[max(0, missing) :]
        if missing > 0:
            prompt.tokens[start:] = tokens[:missing]
        if 0 < missing <= len(tokens):
            answer.tokens.insert(0, self.model.generation_config.decoder_start_token_id)
        return prompt, answer

    def _encode(self, prompts: Sequence[_Text], answers: Sequence[_Text]) -> None:
        lengths = [len(prompt.tokens) for prompt in prompts]
        hidden = self._run_stack(self.model.encoder, prompts)
        for layer, block in enumerate(self.model.decoder.block):
            parts = torch.split(
                _keys_and_values(block.layer[1].EncDecAttention, hidden), lengths, 2
            )
            for answer, part in zip(answers, parts, strict=True):
                answer.of_prompt[layer] = part.contiguous()

    def _decode(self, answers: Sequence[_Text], counts: Sequence[int]) -> Tensor:
        """The logits of each answer's last tokens, of which `counts` tells how many."""
        ends = np.cumsum([len(answer.tokens) for answer in answers])
        rows = [row for end, n in zip(ends, counts, strict=True) for row in range(end - n, end)]
        hidden = self._run_stack(self.model.decoder, answers)[rows]
        if getattr(self.config, "scale_decoder_outputs", False):
            hidden = hidden * self.config.d_model**-0.5
        self._choose_adapters(answers, counts)
        logits: Tensor = self.model.lm_head(hidden).float()
        return logits

    def _run_stack(self, stack: Any, texts: Sequence[_Text]) -> Tensor:
        """The encoder's or the decoder's hidden states, for the texts' next tokens."""
        counts = [len(text.tokens) for text in texts]
        self._choose_adapters(texts, counts)
        tokens = [token for text in texts for token in text.tokens]
        hidden: Tensor = stack.embed_tokens(torch.tensor(tokens, device=self.model.device))
        biases = [_position_bias(stack.block[0].layer[0].SelfAttention, text) for text in texts]
        for layer, block in enumerate(stack.block):
            attend = partial(_attend_to_own, block.layer[0].SelfAttention, layer, texts, biases)
            hidden = _add(hidden, block.layer[0], attend)
            if stack.is_decoder:
                attend = partial(_attend_to_prompt, block.layer[1].EncDecAttention, layer, texts)
                hidden = _add(hidden, block.layer[1], attend)
            hidden = _add(hidden, block.layer[-1], block.layer[-1].DenseReluDense)
        normed: Tensor = stack.final_layer_norm(hidden)
        return normed

    def _choose_adapters(self, texts: Sequence[_Text], counts: Sequence[int]) -> None:
        of_rows = torch.tensor(np.repeat([text.adapter for text in texts], counts))
        used = {text.adapter for text in texts} - {NO_ADAPTER}
        self.adapters.rows = {adapter: (of_rows == adapter).nonzero()[:, 0] for adapter in used}

    def _can_split_prompt(self) -> bool:
        return False  # an encoder's tokens see later ones

    def _estimated_layers(self) -> LayerGroup:
        heads = self.config.num_heads
        layers = tuple(range(self.config.num_decoder_layers))
        return LayerGroup(layers, AttentionShape(heads, heads, self.config.d_kv))


def _add(hidden: Tensor, sublayer: Any, compute: Callable[[Tensor], Tensor]) -> Tensor:
    hidden = hidden + compute(sublayer.layer_norm(hidden))
    if hidden.dtype == torch.float16:
        return hidden.clamp(-_LARGEST_FLOAT16, _LARGEST_FLOAT16)
    return hidden


def _position_bias(module: Any, text: _Text) -> Tensor:
    """[heads, next tokens, all tokens]. The first layer's serves them all."""
    count = len(text.tokens)
    bias: Tensor = module.compute_bias(count, text.start + count, past_seen_tokens=text.start)[0]
    if module.is_decoder and count > 1:
        return bias + torch.full_like(bias, -torch.inf).triu(text.start + 1)
    return bias


def _attend_to_own(
    module: Any, layer: int, texts: Sequence[_Text], biases: Sequence[Tensor], hidden: Tensor
) -> Tensor:
    seen = list(torch.split(_keys_and_values(module, hidden), [len(t.tokens) for t in texts], 2))
    if module.is_decoder:
        for index, text in enumerate(texts):
            earlier = [text.own[layer][:, :, : text.start]] if text.start else []
            seen[index] = text.own[layer] = torch.cat([*earlier, seen[index]], dim=2)
    return _attend(module, hidden, texts, seen, biases)


def _attend_to_prompt(module: Any, layer: int, texts: Sequence[_Text], hidden: Tensor) -> Tensor:
    seen = [text.of_prompt[layer] for text in texts]
    return _attend(module, hidden, texts, seen, [None] * len(texts))


def _attend(
    module: Any,
    hidden: Tensor,
    texts: Sequence[_Text],
    seen: Sequence[Tensor],
    biases: Sequence[Tensor | None],
) -> Tensor:
    queries = torch.split(_heads(module, module.q(hidden)), [len(t.tokens) for t in texts], 1)
    parts = [
        scaled_dot_product_attention(query[None], pair[:1], pair[1:], bias, scale=1.0)[0]
        for query, pair, bias in zip(queries, seen, biases, strict=True)
    ]
    result: Tensor = module.o(torch.cat(parts, dim=1).transpose(0, 1).flatten(1))
    return result


def _keys_and_values(module: Any, hidden: Tensor) -> Tensor:
    return torch.stack([_heads(module, module.k(hidden)), _heads(module, module.v(hidden))])


def _heads(module: Any, rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 1, (module.n_heads, -1)).transpose(0, 1)
