"""From a family's graph to the table of instructions that the CPU kernel walks."""

import numpy as np

from serve_app.backends.cpu.assembler import Assembler
from serve_app.backends.cpu.attention import AttentionCompiler
from serve_app.backends.cpu.packing import part_starts
from serve_app.backends.cpu.weights import CpuWeights
from serve_app.kernels.cpu.instructions import NONE, Opcode
from serve_app.kernels.cpu.matrix import padded
from serve_app.models.graph import Elementwise, Graph, Node, Part
from serve_app.models.ops import (
    Activation,
    Attention,
    Embedding,
    Experts,
    GatedDelta,
    Head,
    Linear,
    Norm,
    Scalar,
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
        self._code = Assembler()
        self.columns = self._code.columns
        self.embedding_columns: dict[Embedding, int] = {}
        self._weights = weights
        self._attention = AttentionCompiler(self._code, weights)
        self._lora_indices = {linear: index for index, linear in enumerate(weights.lora)}
        last_readers = {value: node for node in graph.nodes for value in node.inputs}
        last_attention = [
            node for node in graph.nodes if isinstance(node.op, Attention | GatedDelta)
        ][-1]
        for node in graph.nodes:
            self._translate(node)
            if graph.hidden in node.outputs:
                self.hidden_column = self.columns[graph.hidden]
            for value in self.columns.live:
                if last_readers.get(value, node) is node:
                    self.columns.free(value)
            if node is last_attention:  # the cache is complete, and other rows are of no use
                self._gather()
        self.program = self._code.program(np.array(list(weights.lora.values())))

    def _translate(self, node: Node) -> None:
        code = self._code
        inputs = [self.columns[value] for value in node.inputs]
        if isinstance(node.op, Head):
            code.multiply(Opcode.LOGITS, inputs[0], [self._weights.head], NONE)
            return
        outputs = [
            self.columns.allocate(value, writer=(type(node.op).__name__, index))
            for index, value in enumerate(node.outputs)
        ]
        output = outputs[0]
        width = sum(node.outputs[0].parts)
        match node.op:
            case Embedding():
                self.embedding_columns[node.op] = output
            case Norm():
                self._norm(node.op, node.scale, inputs, outputs)
            case Linear():
                self._linear(node.op, inputs[0], output)
            case Attention():
                self._attention.translate(node.op, inputs[0], output)
            case GatedDelta():
                self._attention.translate_delta(node.op, inputs[0], inputs[1], output)
            case Activation():
                code.emit(
                    _ACTIVATIONS[node.op], input=inputs[0], output=output, width=padded(width)
                )
            case Experts():
                self._experts(node.op, inputs[0], inputs[1], output)
            case Elementwise.ADD:
                x, y = inputs
                code.emit(Opcode.ADD, input=x, residual=y, total=output, output=output, width=width)
            case Elementwise.MULTIPLY:
                x, y = inputs
                operands = {"input": x, "values": y, "output": output, "width": width}
                code.emit(Opcode.PRODUCT, scale=node.scale, **operands)
            case Elementwise.GATE:
                x, gate = inputs
                code.emit(Opcode.GATE_ALL, input=x, values=gate, output=output, width=width)
            case Scalar():
                [scale] = self._weights.vectors[node.op]
                code.emit(Opcode.COPY, input=inputs[0], output=output, width=width, scale=scale)
            case Part():
                code.emit(Opcode.COPY, input=inputs[0] + node.op.start, output=output, width=width)

    def _norm(self, norm: Norm, scale: float, inputs: list[int], outputs: list[int]) -> None:
        adds = len(inputs) > 1
        self._code.emit(
            Opcode.LAYER_NORM if norm.centered else Opcode.RMS_NORM,
            input=inputs[0],
            output=outputs[0],
            residual=inputs[1] if adds else NONE,
            total=outputs[1] if adds else NONE,
            weight=self._code.constant(self._weights.norms[norm]),
            width=norm.width,
            scale=scale,
            epsilon=norm.epsilon,
        )

    def _linear(self, linear: Linear, x: int, output: int) -> None:
        column = output
        for matrix in self._weights.linears[linear]:
            self._code.multiply(Opcode.MULTIPLY, x, [matrix], column)
            column += matrix.rows
        if self._weights.lora[linear]["tiles"].any():
            self._code.emit(Opcode.ADAPT, input=x, output=output, lora=self._lora_indices[linear])

    def _experts(self, op: Experts, x: int, scores: int, output: int) -> None:
        code = self._code
        spread = code.temporary("spread", op.width)
        gate_up = code.temporary("experts' gate and up", op.inner, op.inner)
        activated = code.temporary("experts' activation", op.inner)
        down = code.temporary("experts' down", op.width)
        by_choice = {"by_choice": True, "top_k": op.top_k}
        *first_products, downs = zip(*self._weights.experts[op], strict=True)
        code.emit(
            Opcode.CHOOSE,
            input=scores,
            weight=code.constant(self._weights.vectors[op]),
            width=op.count,
            top_k=op.top_k,
            normalized=op.normalized,
        )
        code.emit(Opcode.SORT, **by_choice)
        code.emit(Opcode.SPREAD, input=x, output=spread, width=padded(op.width), **by_choice)
        column = gate_up
        for matrices in first_products:
            code.multiply(Opcode.MULTIPLY, spread, matrices, column, width=op.count, **by_choice)
            column += matrices[0].rows
        code.emit(
            _ACTIVATIONS[op.activation],
            input=gate_up,
            output=activated,
            width=padded(op.inner),
            cap=op.limit,
            **by_choice,
        )
        code.multiply(Opcode.MULTIPLY, activated, downs, down, width=op.count, **by_choice)
        code.emit(Opcode.COMBINE, input=down, output=output, width=padded(op.width), top_k=op.top_k)

    def _gather(self) -> None:
        self._code.is_gathered = True
        # Into places of their own, since a row that one thread writes, another may be reading.
        for value in self.columns.live:
            source = self.columns[value]
            self.columns.free(value)
            target = self.columns.allocate(value, writer=Opcode.GATHER)
            width = part_starts(value.parts)[-1]
            self._code.emit(Opcode.GATHER, input=source, output=target, width=width)
