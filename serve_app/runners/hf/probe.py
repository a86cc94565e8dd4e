"""Whether packing sequences into one row gives what the model's plain forward pass gives."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from serve_app.backends.torch.checks import probe_chunk
from serve_app.engine.batch import Batch
from serve_app.engine.cache_spec import NO_WINDOW, AttentionShape, CacheSpec
from serve_app.errors import UnsupportedError
from serve_app.runners.hf.base import rotary_depends_on_length
from serve_app.runners.hf.shapes import linear_shape

_PROBE_TOKENS = 12
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def check_config(config: Any, max_context: int) -> None:
    """Refuse what differs only in contexts longer than the probe."""
    if config.is_encoder_decoder or hasattr(config, "vision_config"):
        raise UnsupportedError("it has an encoder")
    if other := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise UnsupportedError(f"it has layers of type {min(other)}")
    if rotary_depends_on_length(config):
        raise UnsupportedError("its rotary frequencies depend on a sequence's length")
    if (getattr(config, "attention_chunk_size", None) or max_context) < max_context:
        raise UnsupportedError("it attends in chunks")
    if getattr(config, "attn_temperature_tuning", False):
        raise UnsupportedError("its attention's temperature depends on its own cache")


class AttentionSurvey:
    """A `BatchAttention` that only notes what each layer asks for."""

    def __init__(self) -> None:
        self._shapes: set[AttentionShape] = set()
        self._windows: list[int] = []  # of each layer
        self.devices: list[torch.device] = []

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        self._shapes |= {AttentionShape(query.shape[1], *part.shape[1:]) for part in (key, value)}
        self._windows.append(window)
        self.devices.append(query.device)
        return query.new_zeros(*query.shape[:2], value.shape[2])

    def cache_spec(self, config: Any, max_context: int) -> CacheSpec:
        if len(self._shapes) != 1:
            raise UnsupportedError("its attention cannot be replaced, or differs between layers")
        if 0 < (getattr(config, "sliding_window", None) or 0) < max_context:
            all_sliding = ["sliding_attention"] * len(self._windows)
            kinds = getattr(config, "layer_types", None) or all_sliding
            should_slide = [kind == "sliding_attention" for kind in kinds]
            if should_slide != [window != NO_WINDOW for window in self._windows]:
                raise UnsupportedError("its sliding window is known only to its masks")
        [shape] = self._shapes
        return CacheSpec.paged((shape, window) for window in self._windows)


class PlainPass:
    """A record of the model's own forward pass, to compare a packed one with.

    The packed pass has the same tokens in two chunks, each behind another sequence. Every linear
    layer's input is compared with the record, and then replaced by it. So rounding does not build
    up over the layers, and the bound can be tight for quantized models too.
    """

    def __init__(self, model: Any, vocabulary: int) -> None:
        self._model = model
        random = np.random.default_rng(0)
        self._tokens = random.integers(vocabulary // 8, vocabulary // 2, _PROBE_TOKENS).tolist()
        self._inputs: dict[nn.Module, list[Tensor]] = {}
        with self._hooked(lambda module, x: self._inputs.setdefault(module, []).append(x.clone())):
            ids = torch.tensor([self._tokens], device=model.device)
            self._logits = model(input_ids=ids, use_cache=False).logits[0].float().cpu()

    def compare(self, forward: Callable[[Batch], Any], tolerance: float) -> None:
        for start, end in ((0, 7), (7, _PROBE_TOKENS)):
            other = probe_chunk(self._tokens[::-1][start:end], start, block=1)
            own = probe_chunk(self._tokens[start:end], start)
            with self._hooked(self._replacer(start, end, tolerance)):
                logits = forward(Batch.pack([other, own]))
            own_logits = torch.as_tensor(logits[end - start :]).cpu()
            _check_close(own_logits, self._logits[start:end], tolerance)

    def _replacer(
        self, start: int, end: int, tolerance: float
    ) -> Callable[[nn.Module, Tensor], None]:
        count = end - start
        records = {module: iter(inputs) for module, inputs in self._inputs.items()}

        def replace(module: nn.Module, x: Tensor) -> None:
            record = next(records.get(module, iter(())), None)
            if record is not None and len(x) == 2 * count and len(record) == _PROBE_TOKENS:
                _check_close(x[count:], record[start:end], tolerance)
                x[count:] = record[start:end]

        return replace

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
