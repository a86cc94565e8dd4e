"""The generic runner: sequences take turns, each with the model's own cache."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from serve_app.engine.runner import Chunk
from serve_app.engine.transfer import raising_memory_error
from serve_app.errors import SetupError, UnsupportedError, first_line
from serve_app.runners.budget import kv_block_count
from serve_app.runners.generic.decoding import Decoding
from serve_app.runners.gpu.plan import Usage, count_blocks
from serve_app.runners.hf.base import TransformersRunner, rotary_depends_on_length
from serve_app.runners.source import Source

_KEPT_SETTINGS = ("decoder_start_token_id", "forced_bos_token_id", "bos_token_id", "pad_token_id")


class GenericRunner(TransformersRunner):
    name, shares_blocks = "generic", False

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        # Beams, static caches and the like are not for a server to inherit.
        kept = {name: getattr(self.model.generation_config, name, None) for name in _KEPT_SETTINGS}
        self.model.generation_config = transformers.GenerationConfig(**kept)
        if source.card.encoder_decoder:
            self.max_context *= 2
        self.block_count = self._count_blocks()
        try:
            self._takes_chunks = self._can_take_chunks()
        except Exception as error:  # transformers raises many kinds
            raise SetupError(f"transformers cannot run it: {first_line(error)}") from error

    def check_config(self) -> None:
        if self.gpus and len(self.gpus.devices) > 1:
            raise UnsupportedError("only models that the paged runner serves can span GPUs")

    @torch.inference_mode()
    @raising_memory_error()
    def forward(self, batch: Sequence[Chunk]) -> Any:
        rows = [row.float() for chunk in batch for row in self._advance(chunk)]
        logits = torch.stack(rows) if rows else torch.empty(0, 0)
        return logits if self.gpus else logits.numpy()

    def _advance(self, chunk: Chunk) -> list[torch.Tensor]:
        job, state = chunk.job, chunk.state
        self.adapters.rows = {job.adapter: slice(None)} if job.adapter else {}
        pending = state.setdefault("pending", [])
        pending += chunk.tokens
        in_chunks = self._takes_chunks and not job.media
        rows: list[torch.Tensor] = []
        if "decoding" not in state:
            # Otherwise the model needs its whole prompt at once; or, for scoring, what there is.
            if not (in_chunks or chunk.logits or len(pending) >= len(job.prompt)):
                return []
            count = min(len(pending), len(job.prompt))
            wanted = chunk.logits - (len(pending) - count)
            state["decoding"] = Decoding(self.model, pending[:count], job.media, wanted)
            rows += state["decoding"].logits[-max(1, wanted) :]
            del pending[:count]
        size = len(pending) if in_chunks else 1
        while pending:
            state["decoding"].extend(pending[:size], chunk.logits)
            rows += state["decoding"].logits[-max(1, chunk.logits) :]
            del pending[:size]
        return rows[len(rows) - chunk.logits :]

    @torch.inference_mode()
    def _can_take_chunks(self) -> bool:
        """Whether a prompt may be given in pieces, so that it holds up no other stream."""
        tokens = [self.source.card.vocabulary // 2 - i for i in range(8)]
        whole = Decoding(self.model, tokens, {}, 1).logits[-1].float()
        text_config = self.config.get_text_config()
        if self.source.card.encoder_decoder or rotary_depends_on_length(text_config):
            return False
        try:
            pieces = Decoding(self.model, tokens[:5], {}, 1)
            pieces.extend(tokens[5:], 1)
        except Exception:  # many recurrent models take only one token after the prompt
            return False
        exact = self.like.dtype == torch.float32 and not self.source.quantized
        error = (pieces.logits[-1] - whole).norm() / whole.norm()
        return bool(error < (1e-4 if exact else 2e-2))

    def _count_blocks(self) -> int:
        config, block = self.source.config, self._block_bytes()
        if self.device != "cuda" or not self.gpus:
            return kv_block_count(config, block, -(-self.max_context // self.block_size))
        prompt = [0] * min(self.max_step_tokens, self.source.card.max_context - 1)
        [weights] = self.gpus.held()
        with torch.inference_mode(), raising_memory_error():
            [peak] = self.gpus.peak(lambda: Decoding(self.model, prompt, {}, 1))
        usage = Usage(self.gpus.limits[0], weights, peak - weights, block)
        return count_blocks([usage], config.kv_cache_gb, least=1)

    def _block_bytes(self) -> int:
        """An estimate, which bounds how many tokens the sequences' own caches hold together."""
        config = self.config.get_text_config()
        layers, hidden = (
            getattr(config, "num_hidden_layers", 32),
            getattr(config, "hidden_size", 4096),
        )
        heads = getattr(config, "num_attention_heads", None) or 1
        width = hidden * (getattr(config, "num_key_value_heads", None) or heads) // heads
        return int(self.block_size * layers * 2 * width * self.like.element_size())
