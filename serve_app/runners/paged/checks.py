"""Whether packing sequences into one row gives what the model's plain forward pass gives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from serve_app.engine.runner import Chunk
from serve_app.errors import UnsupportedError
from serve_app.runners.cpu_cache import NO_WINDOW, AttentionShape
from serve_app.runners.hf.base import rotary_depends_on_length
from serve_app.runners.hf.shapes import linear_shape
from serve_app.runners.paged.attention import Pass, Tensor
from serve_app.types import Job, SamplingParams

PROBE_TOKENS, PROBE_BLOCKS = 12, 2


def probe_chunk(tokens: Sequence[int], start: int = 0, block: int = 0) -> Chunk:
    return Chunk(tokens, start, [block], len(tokens), Job(tokens, SamplingParams()), {})


def check_config(config: Any, max_context: int) -> None:
    """Refuse what differs only in contexts longer than the probe."""
    if config.is_encoder_decoder or hasattr(config, "vision_config"):
        raise UnsupportedError("it has an encoder")
    if other := set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }:
        raise UnsupportedError(f"it has layers of type {min(other)}")
    if rotary_depends_on_length(config):
        raise UnsupportedError("its rotary frequencies depend on a sequence's length")
    if (getattr(config, "attention_chunk_size", None) or max_context) < max_context:
        raise UnsupportedError("it attends in chunks")
    if getattr(config, "attn_temperature_tuning", False):
        raise UnsupportedError("its attention's temperature depends on its own cache")


class Survey:
    """A backend that only notes what each layer asks for."""

    def __init__(self) -> None:
        self._shapes: set[tuple[int, ...]] = set()
        self.windows: list[int] = []  # of each layer
        self.devices: list[torch.device] = []

    def attend(
        self, call: Pass, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        self._shapes |= {(query.shape[1], *tensor.shape[1:]) for tensor in (key, value)}
        self.windows.append(window)
        self.devices.append(query.device)
        return query.new_zeros(*query.shape[:2], value.shape[2])

    def shape(self, config: Any, max_context: int) -> AttentionShape:
        if len(self._shapes) != 1:
            raise UnsupportedError("its attention cannot be replaced, or differs between layers")
        if 0 < (getattr(config, "sliding_window", None) or 0) < max_context:
            kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(
                self.windows
            )
            if [w != NO_WINDOW for w in self.windows] != [k == "sliding_attention" for k in kinds]:
                raise UnsupportedError("its sliding window is known only to its masks")
        return AttentionShape(len(self.windows), *self._shapes.pop())


class Probe:
    """Records a plain pass, then repeats it in two chunks, each behind another sequence.

    Every linear layer's input is compared with the record, and then replaced by it. So rounding
    does not build up over the layers, and the bound can be tight for quantized models too.
    """

    def __init__(self, model: Any, vocabulary: int) -> None:
        self._model = model
        self._tokens = (
            np.random.default_rng(0)
            .integers(vocabulary // 8, vocabulary // 2, PROBE_TOKENS)
            .tolist()
        )
        self._inputs: dict[nn.Module, list[Tensor]] = {}
        with self._hooked(lambda module, x: self._inputs.setdefault(module, []).append(x.clone())):
            ids = torch.tensor([self._tokens], device=model.device)
            self._logits = model(input_ids=ids, use_cache=False).logits[0].float().cpu()

    def compare(self, forward: Callable[[list[Chunk]], Any], tolerance: float) -> None:
        for start, end in ((0, 7), (7, PROBE_TOKENS)):
            other = probe_chunk(self._tokens[::-1][start:end], start, block=1)
            logits = self._replay(
                forward, [other, probe_chunk(self._tokens[start:end], start)], tolerance
            )
            rows = torch.as_tensor(logits[end - start :]).cpu()
            _check_close(rows, self._logits[start:end], tolerance)

    def _replay(
        self, forward: Callable[[list[Chunk]], Any], batch: list[Chunk], tolerance: float
    ) -> Any:
        start, count = batch[1].start, len(batch[1].tokens)
        records = {module: iter(inputs) for module, inputs in self._inputs.items()}

        def replace(module: nn.Module, x: Tensor) -> None:
            record = next(records.get(module, iter(())), None)
            if record is not None and (len(x), len(record)) == (2 * count, PROBE_TOKENS):
                _check_close(x[count:], record[start : start + count], tolerance)
                x[count:] = record[start : start + count]

        with self._hooked(replace):
            return forward(batch)

    @contextmanager
    def _hooked(self, visit: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
        def hook(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            rows = args[0].flatten(0, -2).clone()
            visit(module, rows)
            return (rows.view_as(args[0]), *args[1:])

        with ExitStack() as hooks:
            for module in filter(linear_shape, self._model.modules()):
                hooks.enter_context(module.register_forward_pre_hook(hook))
            yield


def _check_close(got: Tensor, want: Tensor, tolerance: float) -> None:
    error = float((got.float() - want.float()).norm() / (want.float().norm() + 1e-20))
    if not error <= tolerance:
        raise UnsupportedError(f"packed, it differs from its plain forward pass by {error:.2g}")
