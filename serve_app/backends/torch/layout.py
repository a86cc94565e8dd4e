"""A batch as one array of numbers for a device, and as the `Layout` that kernels read there."""

from collections import defaultdict

import numpy as np
import torch

from serve_app.arithmetic import ceil_div
from serve_app.backends.torch.inputs import StepInputs
from serve_app.backends.torch.transfer import upload
from serve_app.backends.torch.work_list import WorkRoom
from serve_app.engine.batch import NO_ADAPTER, Batch, Ints
from serve_app.engine.cache_spec import CacheSpec
from serve_app.kernels.layout import Layout, StateGroup, WorkList

_ALIGNMENT = 4  # numbers, or 16 bytes: Triton compiles anew for a pointer of another alignment


class StepFormat:
    """Where each array lies among the numbers of a step that is padded to `size` tokens."""

    def __init__(
        self, spec: CacheSpec, size: int, max_sequences: int, mostly_decodes: bool
    ) -> None:
        self.size = size
        self._spec = spec
        # Padding is one more sequence.
        self._room = WorkRoom.of(spec, size, max_sequences + 1, mostly_decodes)
        per_token = ["tokens", "positions", "sequences", "logit_rows", "adapters"]
        lengths = dict.fromkeys(per_token, size)
        lengths |= {"items": 4 * self._room.items, "splits": self._room.splits}
        if not spec.causal:
            lengths |= {"ends": size, "token_types": size}
        if spec.images and spec.images.joint_tokens:
            lengths["ends"] = size
        if spec.images and spec.images.grid:
            lengths["rope_positions"] = 3 * size
        if spec.short_context:
            lengths["long_ropes"] = size
        if spec.state_layers:
            lengths["chunks"] = 4 * min(size, max_sequences)
        self._places: dict[str, slice] = {}
        self.length = 0
        for name, length in lengths.items():
            self._places[name] = slice(self.length, self.length + length)
            self.length += ceil_div(length, _ALIGNMENT) * _ALIGNMENT
        self._rows = np.arange(size, dtype=np.int32)
        self._unused = np.zeros(self.length, np.int32)
        for name, value in (("sequences", -1), ("adapters", NO_ADAPTER), ("splits", -1)):
            self._unused[self._places[name]] = value

    def pack(self, batch: Batch, table_rows: Ints) -> Ints:
        sequences = batch.row_sequences
        arrays = {
            "tokens": batch.tokens,
            "positions": batch.positions,
            "sequences": table_rows[sequences],
            "logit_rows": batch.logit_rows,
            "adapters": batch.row_adapters,
        }
        if not self._spec.causal:
            arrays |= {"ends": batch.lengths[sequences], "token_types": batch.token_types}
        elif "ends" in self._places:
            arrays["ends"] = batch.ends
        if "rope_positions" in self._places:
            arrays["rope_positions"] = batch.rope_positions
        if "long_ropes" in self._places:
            arrays["long_ropes"] = batch.long_ropes[sequences]
        if "chunks" in self._places:
            slots = batch.state_slots % (self._spec.state_slots + 2)
            firsts = batch.row_starts[:-1]
            arrays["chunks"] = np.column_stack([firsts, batch.row_starts[1:] - firsts, slots])
        ends = arrays["ends"] if "ends" in arrays else batch.positions + 1
        return self._padded(arrays, batch.row_starts[sequences], ends)

    def padding(self, token: int = 0, adapter: int = NO_ADAPTER) -> Ints:
        """A step of no sequence, which leaves the cache as it is."""
        arrays = {"tokens": np.full(self.size, token), "adapters": np.full(self.size, adapter)}
        return self._padded(arrays, self._rows[:0], self._rows[:0])

    def layout(self, inputs: StepInputs, logit_rows: int, has_adapters: bool) -> Layout:
        """Views of the numbers that `inputs` holds at any time."""
        views = {name: inputs.numbers[place] for name, place in self._places.items()}
        items = views.pop("items").view(-1, 4)
        work = WorkList(items, views.pop("splits"), self._room.run_tokens, self._room.max_parts)
        views["logit_rows"] = views["logit_rows"][:logit_rows]
        for name, width in (("rope_positions", 3), ("chunks", 4)):
            if name in views:
                views[name] = views[name].view(-1, width)
        if not has_adapters:
            del views["adapters"]
        tables = {"tables": inputs.tables, "window_tables": inputs.window_tables}
        return Layout(work=work, **tables, **views)  # type: ignore[arg-type]

    def _padded(self, arrays: dict[str, Ints], chunk_starts: Ints, ends: Ints) -> Ints:
        rows = len(ends)
        offsets = self._rows - rows
        offsets[:rows] = self._rows[:rows] - chunk_starts
        padded_ends = np.zeros(self.size, np.int32)
        padded_ends[:rows] = ends
        arrays["items"], arrays["splits"] = self._room.plan(offsets, padded_ends)
        numbers = self._unused.copy()
        for name, values in arrays.items():
            numbers[self._places[name]][: values.size] = values.ravel()
        return numbers


def lay_out(batch: Batch, spec: CacheSpec, inputs: StepInputs, mostly_decodes: bool) -> Layout:
    """Send a batch as it is, with all that only a step outside a graph can have."""
    step_format = StepFormat(spec, len(batch.tokens), len(batch.adapters), mostly_decodes)
    table_rows = inputs.table_rows(batch)
    inputs.send(batch, step_format.pack(batch, table_rows))
    layout = step_format.layout(inputs, len(batch.logit_rows), has_adapters(batch))
    device = inputs.numbers.device
    starts = batch.positions[batch.row_starts[:-1]]
    spans = np.column_stack([table_rows, starts, np.diff(batch.row_starts)]).tolist()
    layout = layout._replace(spans=spans)
    if spec.state_layers:
        layout = layout._replace(state_groups=_state_groups(batch, device))
    if batch.pictures:
        layout = layout._replace(
            image_rows=upload(batch.image_rows, np.int32, device),
            image_vectors=upload(batch.image_vectors, np.float32, device),
        )
    return layout


def has_adapters(batch: Batch) -> bool:
    return bool(batch.adapters.max() != NO_ADAPTER)


def _state_groups(batch: Batch, device: torch.device) -> list[StateGroup]:
    row_ranges = batch.row_ranges
    by_length = defaultdict(list)
    for sequence, rows in enumerate(row_ranges):
        by_length[len(rows)].append(sequence)
    groups = []
    for sequences in by_length.values():
        arrays = [row_ranges[index] for index in sequences], *batch.state_slots[sequences].T
        groups.append(StateGroup(*(upload(array, np.int64, device) for array in arrays)))
    return groups
