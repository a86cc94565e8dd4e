"""The generic runner: sequences take turns, each with the model's own cache."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers

from serve_app.backends.context import LoadContext
from serve_app.backends.torch.transfer import raising_memory_error
from serve_app.engine.batch import NO_ADAPTER, Batch
from serve_app.engine.cache_spec import AttentionShape, CacheSpec, LayerGroup
from serve_app.errors import SetupError, UnsupportedError, first_line
from serve_app.planning.gpu_memory import MemoryUse, count_blocks
from serve_app.runners.hf.base import TransformersRunner, rotary_depends_on_length
from serve_app.runners.hf.decoding import Decoding

_KEPT_SETTINGS = ("decoder_start_token_id", "forced_bos_token_id", "bos_token_id", "pad_token_id")


@dataclass
class _SequenceState:
    """A sequence's own cache, and the tokens that the model has not been given yet."""

    decoding: Decoding | None = None
    held_tokens: list[int] = field(default_factory=list)


class GenericRunner(TransformersRunner):
    """Any transformers model that can generate. Its blocks only count memory."""

    name = "generic"

    def __init__(self, context: LoadContext) -> None:
        super().__init__(context)
        # Beams, static caches and the like are not for a server to inherit.
        kept = {name: getattr(self.model.generation_config, name, None) for name in _KEPT_SETTINGS}
        self.model.generation_config = transformers.GenerationConfig(**kept)
        if context.card.encoder_decoder:
            self.max_context *= 2
        self._states: dict[int, _SequenceState] = {}
        try:
            can_split_prompt = self._can_split_prompt()
        except MemoryError:
            raise
        except Exception as error:  # transformers raises many kinds
            raise SetupError(f"transformers cannot run it: {first_line(error)}") from error
        self.cache_spec = CacheSpec(
            groups=(self._estimated_layers(),),
            can_reuse_prefix=False,
            can_undo_step=False,
            can_split_prompt=can_split_prompt,
        )
        self.block_count = self._count_blocks()

    def check_config(self) -> None:
        if len(self.devices.all) > 1:
            raise UnsupportedError(
                "only models that the fused-gpu or the paged runner serves can span GPUs"
            )

    @torch.inference_mode()
    @raising_memory_error()
    def forward(self, batch: Batch) -> Any:
        sequences = range(len(batch.sequence_ids))
        rows = [row.float() for index in sequences for row in self._advance(batch, index)]
        logits = torch.stack(rows) if rows else torch.empty(0, 0)
        return logits.numpy() if self.device == "cpu" else logits

    def release(self, sequence_id: int) -> None:
        self._states.pop(sequence_id, None)

    def _advance(self, batch: Batch, index: int) -> list[torch.Tensor]:
        """The logits that one of the batch's sequences needs."""
        adapter = int(batch.adapters[index])
        self.adapters.rows = {} if adapter == NO_ADAPTER else {adapter: slice(None)}
        num_logits = int(np.count_nonzero(batch.row_sequences[batch.logit_rows] == index))
        prompt_length = int(batch.prompt_lengths[index])
        media = batch.media[index]
        state = self._states.setdefault(int(batch.sequence_ids[index]), _SequenceState())
        held = state.held_tokens
        held += batch.tokens[batch.row_sequences == index].tolist()
        in_chunks = self.cache_spec.can_split_prompt and not media
        rows: list[torch.Tensor] = []
        if state.decoding is None:
            # Otherwise the model needs its whole prompt at once; or, for scoring, what there is.
            if not (in_chunks or num_logits or len(held) >= prompt_length):
                return []
            count = min(len(held), prompt_length)
            wanted = num_logits - (len(held) - count)
            state.decoding = Decoding(self.model, held[:count], media, wanted)
            rows += state.decoding.logits[-max(1, wanted) :]
            del held[:count]
        size = len(held) if in_chunks else 1
        while held:
            state.decoding.extend(held[:size], num_logits)
            rows += state.decoding.logits[-max(1, num_logits) :]
            del held[:size]
        return rows[len(rows) - num_logits :]

    @torch.inference_mode()
    @raising_memory_error()
    def _can_split_prompt(self) -> bool:
        """Whether a prompt may be given in pieces, so that it holds up no other stream."""
        card = self.context.card
        tokens = [card.vocabulary // 2 - i for i in range(8)]
        whole = Decoding(self.model, tokens, {}, 1).logits[-1].float()
        if card.encoder_decoder or rotary_depends_on_length(self.config.get_text_config()):
            return False
        try:
            pieces = Decoding(self.model, tokens[:5], {}, 1)
            pieces.extend(tokens[5:], 1)
        except Exception:  # many recurrent models take only one token after the prompt
            return False
        error = (pieces.logits[-1] - whole).norm() / whole.norm()
        return bool(error < (1e-4 if self.is_exact else 2e-2))

    def _estimated_layers(self) -> LayerGroup:
        """They bound how many tokens the sequences' own caches hold together."""
        config = self.config.get_text_config()
        layers = getattr(config, "num_hidden_layers", 32)
        if config.is_heterogeneous:  # as Gemma 4's, whose first layer has the most keys
            config = config.per_layer_config[0]
        heads = getattr(config, "num_attention_heads", None) or 1
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_dim = getattr(config, "hidden_size", 4096) // heads
        return LayerGroup(tuple(range(layers)), AttentionShape(heads, kv_heads, head_dim))

    def _count_blocks(self) -> int:
        block_bytes = self.cache_spec.block_bytes(self.dtype.itemsize)
        if self.device != "cuda":
            context_blocks = self.cache_spec.blocks_for(self.max_context)
            return self.context.host_block_count(block_bytes, context_blocks)
        prompt = [0] * min(self.max_step_tokens, self.context.card.max_context - 1)
        [weights] = self.devices.held()
        with torch.inference_mode(), raising_memory_error():
            [peak] = self.devices.peak(lambda: Decoding(self.model, prompt, {}, 1))
        use = MemoryUse(self.devices.limits[0], weights, peak - weights, block_bytes)
        return count_blocks([use], self.context.config.kv_cache_gb, least=1)
