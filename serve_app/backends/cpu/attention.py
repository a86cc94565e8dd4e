"""The instructions of attention layers, linear ones too."""

from typing import Any

import numpy as np

from serve_app.backends.cpu.assembler import Assembler
from serve_app.backends.cpu.packing import part_starts
from serve_app.backends.cpu.weights import CpuWeights
from serve_app.kernels.cpu.instructions import NONE, Opcode
from serve_app.kernels.cpu.matrix import padded
from serve_app.models.graph import Value
from serve_app.models.ops import Attention, GatedDelta, Projections, Rotary


class AttentionCompiler:
    """Translates all attention layers of one program, which share their angles."""

    def __init__(self, code: Assembler, weights: CpuWeights) -> None:
        self._code = code
        self._weights = weights
        self._angles: dict[Rotary, int] = {}

    def translate(self, op: Attention, qkv: int, output: int) -> None:
        code = self._code
        keys, values = self._keys_and_values(op, qkv)
        if op.gated:
            qkv, gates = self._unzip(op, qkv)
        heads = {"input": qkv, "keys": keys, "values": values, "width": op.shape.head_dim}
        if not op.causal:
            code.emit(Opcode.ATTEND_ALL, output=output, scale=op.scale, **heads)
            return
        code.emit(Opcode.CACHE_KV, layer=op.layer, **heads, **self._head_operands(op))
        sinks = self._weights.vectors.get(op, np.empty(0, np.float32))
        code.emit(
            Opcode.ATTEND,
            input=qkv,
            output=output,
            layer=op.layer,
            window=op.window,
            scale=op.scale,
            cap=op.cap,
            weight=code.constant(sinks),
            width=len(sinks),
            sees_ahead=op.sees_ahead,
        )
        if op.gated:
            code.emit(Opcode.GATE, input=output, values=gates, output=output, width=op.width)

    def translate_delta(self, op: GatedDelta, x: int, rates: int, output: int) -> None:
        code = self._code
        convolution, decay_rates, biases = map(code.constant, self._weights.deltas[op])
        convolved = code.temporary("convolution", op.channels)
        sizes = {
            "layer": op.layer,
            "key_heads": op.key_heads,
            "width": op.key_dim,
            "value_heads": op.value_heads,
            "value_width": op.value_dim,
            "taps": op.taps,
        }
        code.emit(Opcode.CONVOLVE, input=x, output=convolved, weight=convolution, **sizes)
        code.emit(
            Opcode.DELTA,
            input=convolved,
            output=output,
            values=x + padded(op.channels),
            strengths=rates,
            steps=rates + padded(op.value_heads),
            weight=code.constant(self._weights.norms[op.norm]),
            epsilon=op.norm.epsilon,
            key_weight=decay_rates,
            value_weight=biases,
            **sizes,
        )

    def _unzip(self, op: Attention, qkv: int) -> tuple[int, int]:
        """The columns of its queries, and of its gates."""
        queries = self._code.temporary("queries", op.width)
        gates = self._code.temporary("gates", op.width)
        sizes = {"layer": op.layer, "width": op.shape.head_dim}
        self._code.emit(Opcode.UNZIP, input=qkv, output=queries, values=gates, **sizes)
        return queries, gates

    def _keys_and_values(self, op: Attention, qkv: int) -> tuple[int, int]:
        if op.projections is Projections.Q:
            return NONE, NONE
        starts = part_starts(op.qkv_widths)
        keys = qkv + starts[1]
        if op.projections is Projections.QKV:
            return keys, qkv + starts[2]
        width = op.qkv_widths[1]
        values = self._code.temporary("values", width)
        self._code.emit(Opcode.COPY, input=keys, output=values, width=width)
        return keys, values

    def _head_operands(self, op: Attention) -> dict[str, Any]:
        """For what is done to the heads before they meet."""
        operands: dict[str, Any] = {}
        norms = *(op.head_norms or (None, None)), op.value_norm
        for name, norm in zip(("weight", "key_weight", "value_weight"), norms, strict=True):
            if norm:
                operands[name] = self._code.constant(self._weights.norms[norm])
                operands["epsilon"] = norm.epsilon
        if op.rotary:
            operands["angles"] = self._angles_of(op.rotary)
            operands["pairs"] = len(op.rotary.frequencies)
        if op.query_growth:
            operands["scale"], operands["period"] = op.query_growth
        return operands

    def _angles_of(self, rotary: Rotary) -> int:
        """They are computed once a step, for all layers."""
        if rotary not in self._angles:
            pairs = len(rotary.frequencies)
            self._angles[rotary] = self._code.columns.reserve(Value((2 * pairs,)))
            self._code.emit(
                Opcode.ANGLES,
                output=self._angles[rotary],
                weight=self._code.constant(rotary.all_frequencies),
                key_weight=self._code.constant(np.array(rotary.axes or [0] * pairs, np.float32)),
                pairs=pairs,
                scale=rotary.scale,
            )
        return self._angles[rotary]
