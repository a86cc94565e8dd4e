"""Steps as CUDA graphs, each of which launches a whole stage in one call.

A graph has fixed shapes and addresses. So a step is padded to the next captured size, and stages
hand their values on in buffers that all graphs share. The head has graphs of its own, by the number
of rows that need logits.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from serve_app.backends.torch.checks import mismatch, probe_chunk, require_no
from serve_app.backends.torch.devices import Devices
from serve_app.backends.torch.inputs import StepInputs
from serve_app.backends.torch.layout import StepFormat, has_adapters
from serve_app.backends.torch.stages import Forward, Layouts, Stage, run_stages
from serve_app.engine.batch import Batch, Ints
from serve_app.engine.cache_spec import BLOCK_SIZE

# Beyond the last, launching is a small part of a step.
_SIZES = (1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 1024, 64), *range(1024, 2049, 128))


def bucket_sizes(most: int) -> list[int]:
    """The sizes to capture, for steps of up to `most` rows."""
    return list(_SIZES[: bisect_left(_SIZES, most) + 1])


class _BufferedStage:
    """A stage whose inputs and outputs are at fixed addresses, outside the graphs' memory."""

    def __init__(self, stage: Stage, sources: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.stage = stage
        self.outputs = outputs
        self._sources = sources
        self._inputs = [source.to(stage.device) for source in sources]

    def fetch(self, rows: int) -> list[Tensor]:
        """Bring the outputs of the stage before to this one's device."""
        for source, own in zip(self._sources, self._inputs, strict=True):
            if own is not source:
                own[:rows].copy_(source[:rows])
        return self._inputs

    def compute(self, layouts: Layouts, rows: int) -> None:
        results = self.stage.run(layouts, [values[:rows] for values in self._inputs])
        for output, result in zip(self.outputs, results, strict=True):
            output[: len(result)].copy_(result)


class StepGraphs:
    """A captured step for each of some token counts. Steps with adapters have a second set."""

    def __init__(
        self,
        forward: Forward,
        formats: Sequence[StepFormat],  # ascending
        inputs: Mapping[torch.device, StepInputs],
        max_batch: int,
        devices: Devices,
    ) -> None:
        self.sizes = [step_format.size for step_format in formats]
        self._formats = dict(zip(self.sizes, formats, strict=True))
        self._head_sizes = bucket_sizes(min(2 * max_batch, self.sizes[-1]))
        self._max_logit_rows = self.sizes[-1] if forward.is_native else self._head_sizes[-1]
        self._forward = forward
        self._inputs = inputs
        self._devices = devices
        *self._layers, self._head = self._buffer_stages()
        self._replays = {False: self._capture_layers(with_adapters=False)}
        self._head_replays = {
            size: devices.capture(partial(self._head.compute, {}, size), forward.head.device)
            for size in reversed(self._head_sizes)
        }

    def capture_adapters(self) -> None:
        self._replays[True] = self._capture_layers(with_adapters=True)

    def drop_adapters(self) -> None:
        self._replays.pop(True, None)

    def can_run(self, batch: Batch) -> bool:
        fits = len(batch.tokens) <= self.sizes[-1] and len(batch.logit_rows) <= self._max_logit_rows
        return fits and not batch.pictures and has_adapters(batch) in self._replays

    def run(self, batch: Batch) -> Tensor:
        size = self.sizes[bisect_left(self.sizes, len(batch.tokens))]
        self._send(batch, size)
        self._replay_layers(size, has_adapters(batch))
        return self._run_head(len(batch.logit_rows))

    def check(self, vocabulary: int) -> None:
        """On other tokens and positions than at the capture, which shows if any were baked in."""
        errors = []
        for size in self.sizes:
            count = min(size, BLOCK_SIZE - 1)
            tokens = [(vocabulary // 2 + index) % vocabulary for index in range(count)]
            self._send(Batch.pack([probe_chunk(tokens, start=1)]), size)
            got, want = self._layers_both_ways(size, with_adapters=False)
            errors.append(mismatch(got, want))
            if size in self._head_sizes:
                self._head.outputs[0].fill_(torch.nan)
                [logits] = self._forward.head.run({}, [want.to(self._forward.head.device)])
                errors.append(mismatch(self._run_head(len(want)), logits))
        require_no(errors)  # only now, since the other ranks go through all sizes

    def check_adapters(self, vocabulary: int) -> None:
        """On padding, since by now the cache may be in use."""
        errors = []
        for size in self.sizes:
            self._send_padding(self._formats[size].padding(vocabulary // 2, adapter=0))
            errors.append(mismatch(*self._layers_both_ways(size, with_adapters=True)))
        require_no(errors)

    def _send(self, batch: Batch, size: int) -> None:
        table_rows = self._inputs[self._layers[0].stage.device].table_rows(batch)
        numbers = self._formats[size].pack(batch, table_rows)
        for inputs in self._inputs.values():
            inputs.send(batch, numbers)

    def _send_padding(self, numbers: Ints) -> None:
        for inputs in self._inputs.values():
            inputs.numbers[: len(numbers)].copy_(torch.from_numpy(numbers))

    def _layers_both_ways(self, size: int, with_adapters: bool) -> tuple[Tensor, Tensor]:
        """What the graphs make of the step that was sent, and what the layers do without them."""
        [chosen] = self._layers[-1].outputs
        chosen.fill_(torch.nan)
        self._replay_layers(size, with_adapters)
        [want] = run_stages(self._forward.layers, self._layouts(size, with_adapters))
        return chosen[: len(want)], want

    def _replay_layers(self, size: int, with_adapters: bool) -> None:
        for stage, replay in zip(self._layers, self._replays[with_adapters][size], strict=True):
            stage.fetch(size)
            replay()

    def _run_head(self, rows: int) -> Tensor:
        [chosen] = self._head.fetch(rows)
        if rows > self._head_sizes[-1]:  # as when a prompt is scored: too many for a buffer
            return self._forward.head.run({}, [chosen[:rows]])[0].float().contiguous()
        if rows:
            self._head_replays[self._head_sizes[bisect_left(self._head_sizes, rows)]]()
        return self._head.outputs[0][:rows]

    def _layouts(self, size: int, with_adapters: bool) -> Layouts:
        logit_rows = min(size, self._max_logit_rows)
        return {
            device: self._formats[size].layout(inputs, logit_rows, with_adapters)
            for device, inputs in self._inputs.items()
        }

    def _buffer_stages(self) -> list[_BufferedStage]:
        """The smallest step shows what each stage leaves."""
        self._send_padding(self._formats[self.sizes[0]].padding())
        layouts = self._layouts(self.sizes[0], with_adapters=False)
        stages = *self._forward.layers, self._forward.head
        row_counts = [self.sizes[-1]] * (len(stages) - 2)
        row_counts += [self._max_logit_rows, self._head_sizes[-1]]
        buffered = []
        values: Sequence[Tensor] = ()
        sources: Sequence[Tensor] = ()
        for stage, rows in zip(stages, row_counts, strict=True):
            values = run_stages([stage], layouts, values)
            dtype = torch.float32 if stage is self._forward.head else None
            outputs = [value.new_zeros(rows, value.shape[1], dtype=dtype) for value in values]
            buffered.append(_BufferedStage(stage, sources, outputs))
            sources = outputs
        return buffered

    def _capture_layers(self, with_adapters: bool) -> dict[int, list[Callable[[], object]]]:
        replays = {}
        # The largest first, so that the others fit in the memory that it took.
        for size in reversed(self.sizes):
            self._send_padding(self._formats[size].padding())
            layouts = self._layouts(size, with_adapters)
            replays[size] = [
                self._devices.capture(partial(own.compute, layouts, size), own.stage.device)
                for own in self._layers
            ]
        return replays
