"""From a family's graph to the table of instructions that the CPU kernel walks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.backends.cpu.columns import Columns
from serve_app.backends.cpu.packing import part_starts
from serve_app.backends.cpu.weights import CpuWeights
from serve_app.kernels.cpu.instructions import INSTRUCTION, NONE, Instruction, Opcode
from serve_app.kernels.cpu.matrix import Matrix, padded
from serve_app.kernels.cpu.program import Program
from serve_app.models.graph import Graph, Node, Value
from serve_app.models.ops import (
    Activation,
    Attention,
    Embedding,
    Experts,
    Head,
    Linear,
    Norm,
    Rotary,
)

_ACTIVATIONS = {
    Activation.SWIGLU: Opcode.SWIGLU,
    Activation.CLAMPED_SWIGLU: Opcode.CLAMPED_SWIGLU,
    Activation.GEGLU: Opcode.GEGLU,
    Activation.GELU: Opcode.GELU,
    Activation.GELU_TANH: Opcode.GELU_TANH,
}


class Compiler:
    """Translates each node in turn. Embeddings are looked up before the program runs."""

    def __init__(self, graph: Graph, weights: CpuWeights) -> None:
        self.columns = Columns()
        self.embedding_columns: dict[Embedding, int] = {}
        self._weights = weights
        self._instructions: list[Instruction] = []
        self._matrices: list[Matrix] = []
        self._constants: list[NDArray[np.float32]] = []
        self._angles: dict[Rotary, int] = {}
        self._lora_indices = {linear: index for index, linear in enumerate(weights.lora)}
        self._is_gathered = False
        last_readers = {value: node for node in graph.nodes for value in node.inputs}
        last_attention = [node for node in graph.nodes if isinstance(node.op, Attention)][-1]
        for node in graph.nodes:
            self._translate(node)
            if graph.hidden in node.outputs:
                self.hidden_column = self.columns[graph.hidden]
            for value in self.columns.live:
                if last_readers.get(value, node) is node:
                    self.columns.free(value)
            if node is last_attention:  # the cache is complete, and other rows are of no use
                self._gather()
        self.program = Program(
            instructions=np.array(self._instructions, INSTRUCTION),
            matrices=np.array([matrix.descriptor() for matrix in self._matrices]),
            constants=np.concatenate(self._constants),
            adapters=np.array(list(weights.lora.values())),
        )

    def _translate(self, node: Node) -> None:
        inputs = [self.columns[value] for value in node.inputs]
        if isinstance(node.op, Head):
            self._multiply(Opcode.LOGITS, inputs[0], [self._weights.head], NONE)
            return
        outputs = [
            self.columns.allocate(value, writer=(type(node.op).__name__, index))
            for index, value in enumerate(node.outputs)
        ]
        match node.op:
            case Embedding():
                self.embedding_columns[node.op] = outputs[0]
            case Norm():
                self._norm(node.op, node.scale, inputs, outputs)
            case Linear():
                self._linear(node.op, inputs[0], outputs[0])
            case Attention():
                self._attention(node.op, inputs[0], outputs[0])
            case Activation():
                width = padded(*node.outputs[0].parts)
                self._emit(_ACTIVATIONS[node.op], input=inputs[0], output=outputs[0], width=width)
            case Experts():
                self._experts(node.op, inputs[0], inputs[1], outputs[0])

    def _norm(self, norm: Norm, scale: float, inputs: list[int], outputs: list[int]) -> None:
        adds = len(inputs) > 1
        self._emit(
            Opcode.LAYER_NORM if norm.centered else Opcode.RMS_NORM,
            input=inputs[0],
            output=outputs[0],
            residual=inputs[1] if adds else NONE,
            total=outputs[1] if adds else NONE,
            weight=self._constant(self._weights.norms[norm]),
            width=norm.width,
            scale=scale,
            epsilon=norm.epsilon,
        )

    def _linear(self, linear: Linear, x: int, output: int) -> None:
        column = output
        for matrix in self._weights.linears[linear]:
            self._multiply(Opcode.MULTIPLY, x, [matrix], column)
            column += matrix.rows
        if self._weights.lora[linear]["tiles"].any():
            self._emit(Opcode.ADAPT, input=x, output=output, lora=self._lora_indices[linear])

    def _experts(self, op: Experts, x: int, scores: int, output: int) -> None:
        shapes = (op.width,), (op.inner, op.inner), (op.inner,), (op.width,)
        spread, gate_up, activated, down = (
            self.columns.allocate(Value(parts), writer=(Opcode.SPREAD, index))
            for index, parts in enumerate(shapes)
        )
        top_k = op.top_k
        by_choice = {"by_choice": True, "top_k": top_k}
        *first_products, downs = zip(*self._weights.experts[op], strict=True)
        self._emit(
            Opcode.CHOOSE, input=scores, width=op.count, top_k=top_k, normalized=op.normalized
        )
        self._emit(Opcode.SORT, **by_choice)
        self._emit(Opcode.SPREAD, input=x, output=spread, width=padded(op.width), **by_choice)
        column = gate_up
        for matrices in first_products:
            self._multiply(Opcode.MULTIPLY, spread, matrices, column, width=op.count, **by_choice)
            column += matrices[0].rows
        self._emit(
            _ACTIVATIONS[op.activation],
            input=gate_up,
            output=activated,
            width=padded(op.inner),
            cap=op.limit,
            **by_choice,
        )
        self._multiply(Opcode.MULTIPLY, activated, downs, down, width=op.count, **by_choice)
        self._emit(Opcode.COMBINE, input=down, output=output, width=padded(op.width), top_k=top_k)

    def _multiply(
        self, opcode: Opcode, x: int, matrices: Sequence[Matrix], output: int, **operands: Any
    ) -> None:
        """By one matrix, or by one of each expert."""
        index = len(self._matrices)
        self._matrices += matrices
        last = self._instructions[-1] if self._instructions else None
        if last and last.opcode < Opcode.ATTEND and last.output == x:  # saves the threads a barrier
            self._instructions[-1] = last._replace(matrix=index)
        else:
            self._emit(Opcode.PACK, output=x, matrix=index, **operands)
        self._emit(opcode, output=output, matrix=index, **operands)

    def _attention(self, attention: Attention, qkv: int, output: int) -> None:
        _, key_start, value_start, _ = part_starts(attention.qkv_widths)
        if not attention.causal:
            self._emit(
                Opcode.ATTEND_ALL,
                input=qkv,
                keys=qkv + key_start,
                values=qkv + value_start,
                output=output,
                width=attention.shape.head_dim,
                scale=attention.scale,
            )
            return
        self._emit(
            Opcode.CACHE_KV,
            input=qkv,
            keys=qkv + key_start,
            values=qkv + value_start,
            width=attention.shape.head_dim,
            layer=attention.layer,
            **self._head_operands(attention),
        )
        sinks = self._weights.sinks.get(attention, np.empty(0, np.float32))
        self._emit(
            Opcode.ATTEND,
            input=qkv,
            output=output,
            layer=attention.layer,
            window=attention.window,
            scale=attention.scale,
            cap=attention.cap,
            weight=self._constant(sinks),
            width=len(sinks),
        )

    def _head_operands(self, attention: Attention) -> dict[str, Any]:
        """For what is done to queries and keys before they meet."""
        operands: dict[str, Any] = {}
        if attention.head_norms:
            query_norm, key_norm = attention.head_norms
            operands["weight"] = self._constant(self._weights.norms[query_norm])
            operands["key_weight"] = self._constant(self._weights.norms[key_norm])
            operands["epsilon"] = query_norm.epsilon
        if attention.rotary:
            operands["angles"] = self._angles_of(attention.rotary)
            operands["pairs"] = len(attention.rotary.frequencies)
        if attention.query_growth:
            operands["scale"], operands["period"] = attention.query_growth
        return operands

    def _angles_of(self, rotary: Rotary) -> int:
        """They are computed once a step, for all layers."""
        if rotary not in self._angles:
            pairs = len(rotary.frequencies)
            self._angles[rotary] = self.columns.reserve(Value((2 * pairs,)))
            self._emit(
                Opcode.ANGLES,
                output=self._angles[rotary],
                weight=self._constant(rotary.all_frequencies),
                pairs=pairs,
                scale=rotary.scale,
            )
        return self._angles[rotary]

    def _gather(self) -> None:
        self._is_gathered = True
        for value in self.columns.live:
            source = self.columns[value]
            self.columns.free(value)
            # Into a place of its own, since a row that one thread writes, another may be reading.
            target = self.columns.allocate(value, writer=Opcode.GATHER)
            width = part_starts(value.parts)[-1]
            self._emit(Opcode.GATHER, input=source, output=target, width=width)

    def _constant(self, values: NDArray[np.float32]) -> int:
        start = sum(map(len, self._constants))
        self._constants.append(values.ravel())
        return start

    def _emit(self, opcode: Opcode, **operands: Any) -> None:
        self._instructions.append(Instruction(opcode, self._is_gathered, **operands))
