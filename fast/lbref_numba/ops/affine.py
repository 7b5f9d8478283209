"""What convolution and fully connected kernels share: weights, a bias, and the ops fused after them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Kernel, Problem, Spec, Unsupported
from lbref.backend.generated import require_functions, summary, trace
from lbref.ops import Array
from lbref.ops.tracing import Program, Symbol

from ..gemm.macrokernel import Activation, Epilogue
from ..jit.functions import FUNCTIONS
from ..memory import largest
from ..twins import require_float32, twins
from .base import first
from .channelwise import Columns, traced
from .passes import Product, WeightGradient

X, WEIGHTS, BIAS = range(3)
#: What may follow in one kernel. In training, only an activation whose gradient follows from its output.
FUSED = [
    (*normalize, *add, *activation)
    for normalize in ((), (ops.Normalize,))
    for add in ((), (ops.Sum,))
    for activation in ((), (ops.Formula,))
]


def twin_of(kind: type, tails: Sequence[tuple[type, ...]] = FUSED) -> Callable[[Any], Any]:
    """Register a kernel for an op followed by each of the ``tails``."""

    def register(kernel: Any) -> Any:
        for tail in tails:
            twins.of(kind, *tail)(kernel)
        return kernel

    return register


class Affine(Kernel):
    """y = activation(normalize(W x + bias) + addend). A subclass lays out tensors and plans the passes."""

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        require_float32(problem)
        self._read_chain()
        self.has_bias = len(self.inputs) > BIAS and self.inputs[BIAS] is not None
        self.choose_layouts()
        if self.addend is not None:
            self.inputs[self.addend] = self.outputs[0]

        epilogue = Epilogue(self.has_bias or bool(self.statistics), self.addend is not None, self.activation)
        self.product = self.plan_forward(epilogue)
        self.input_gradient = self.plan_input_gradient() if problem.wanted[X] else None
        self.weight_gradient = self.plan_weight_gradient() if problem.wanted[WEIGHTS] else None
        passes = [each for each in (self.product, self.input_gradient, self.weight_gradient) if each]
        self.name = "+".join(["/".join(dict.fromkeys(each.name for each in passes)), *self.fused])
        self.error_bound = max(each.error_bound for each in passes)
        self._declare_buffers()

    def choose_layouts(self) -> None:
        raise NotImplementedError

    def plan_forward(self, epilogue: Epilogue) -> Product:
        raise NotImplementedError

    def plan_input_gradient(self) -> Product:
        raise NotImplementedError

    def plan_weight_gradient(self) -> WeightGradient:
        raise NotImplementedError

    def scale_outputs(self, weights: Array, gain: Array) -> Array:
        """The weights that make output channel f larger by ``gain[f]``."""
        return weights * gain.reshape(-1, *[1] * (weights.ndim - 1))

    def _read_chain(self) -> None:
        chain = self.op if isinstance(self.op, ops.Chain) else ops.Chain.of(self.op)
        self.op, self.fused = chain.ops[0], [summary([op]) for op in chain.ops[1:]]
        self.addend, self.statistics, self.epsilon = None, list[Any](), 0.0
        self.activation: Activation = None
        dy = Symbol.variable("dy", np.float32)
        for op, positions in zip(chain.ops[1:], chain.split(range(len(self.inputs)))[1:]):
            if self.activation or (isinstance(op, ops.Normalize) and (self.statistics or self.addend)):
                raise Unsupported("a Normalize, a Sum and a formula are fused only in that order")
            if isinstance(op, ops.Normalize):
                if positions[0] is not None:
                    raise Unsupported("the layer's output is not what this Normalize normalizes")
                self.statistics, self.epsilon = positions[1:], op.epsilon
            elif isinstance(op, ops.Sum):
                if len(positions) != 2 or self.addend is not None:
                    raise Unsupported("only one Sum of two terms is fused")
                (self.addend,) = (position for position in positions if position is not None)
            elif len(positions) == 1:
                y, (dy,) = trace(op, [Symbol.variable("x", np.float32)])
                self.activation = Program.of([y])
                require_functions(FUNCTIONS, self.activation, Program.of([dy]))
            else:
                raise Unsupported("only a formula of one input is fused")
        #: What goes on to the passes, and what adds up to the bias gradient.
        self.gate = Program.of([dy, dy])
        if self.problem.training and "x" in self.gate.variables:
            raise Unsupported("this activation's gradient needs the product, which is not stored")
        if self.problem.training and (self.statistics or self.addend is not None):
            raise Unsupported("Normalize and Sum are folded in for inference only")
        if len(chain.ops) > 1 and chain.arities[0] <= BIAS:
            raise Unsupported("the chain leaves out the bias input")

    def _declare_buffers(self) -> None:
        wanted = self.problem.wanted
        self.needs_inputs = [i for i, needed in ((X, wanted[WEIGHTS]), (WEIGHTS, wanted[X])) if needed]
        self.needs_outputs = [0] * ("y" in self.gate.variables)
        gradients = {X: self.input_gradient, WEIGHTS: self.weight_gradient}
        self.accumulates = [i for i, each in gradients.items() if each and each.accumulates] + [
            BIAS
        ] * self.has_bias
        self.forward_scratch["pass"] = self.product.scratch
        if not self.problem.training:
            return
        if self.product.packed:
            self.forward_scratch["packed"] = self.product.packed
        if self.input_gradient and self.input_gradient.packed:
            self.backward_scratch["packed"] = self.input_gradient.packed
        if passes := [each for each in (self.input_gradient, self.weight_gradient) if each]:
            self.backward_scratch["pass"] = largest(*[each.scratch for each in passes])
        y = self.outputs[0]
        if self.activation:
            self.backward_scratch["gated"] = y
        self.columns = Columns(y.size, y.shape[y.order[-1]])
        self.backward_scratch["sums"] = self.columns.sums(1)

    def forward(self, buffers: Buffers) -> list[Call]:
        weights, bias = buffers.inputs[WEIGHTS], buffers.inputs[BIAS] if self.has_bias else None
        calls: list[Call] = []
        if not self.problem.training:
            weights, bias, calls = self.folded(buffers)
        elif self.product.packed:
            calls = self.product.pack(buffers.scratch["packed"], weights)
            weights = buffers.scratch["packed"]
        addend = None if self.addend is None else buffers.inputs[self.addend]
        x, y = buffers.inputs[X], buffers.outputs[0]
        return calls + self.product.bind(x, weights, y, bias, addend, buffers.scratch["pass"])

    def folded(self, buffers: Buffers) -> tuple[Array, Array | None, list[Call]]:
        """For inference: weights packed once, with gain * (W x + bias - mean) + shift as a new W and bias."""
        weights, bias = buffers.inputs[WEIGHTS], buffers.inputs[BIAS] if self.has_bias else None
        product, statistics = self.product, [buffers.inputs[i] for i in self.statistics]
        groups = getattr(self.op, "groups", 1)

        def gain() -> Array:
            return statistics[2] / np.sqrt(statistics[1].astype(np.float64) + self.epsilon)

        def fill_weights(packed: Array) -> None:
            scaled = self.scale_outputs(weights, gain().astype(np.float32)) if statistics else weights
            laid_out = self.backend.empty(self.inputs[WEIGHTS]) if product.packed else packed
            laid_out[...] = scaled
            if product.packed:
                self.backend.replay(product.pack(packed, laid_out))()

        def fill_bias(folded: Array) -> None:
            folded[...] = gain() * ((0 if bias is None else bias) - statistics[0]) + statistics[3]

        def derive(name: str, spec: Spec, fill: Any, sources: list[int]) -> tuple[Array, list[Call]]:
            key: Any = name, type(self.op), groups, type(product), product.key, self.epsilon
            return buffers.pack(key, spec, lambda array: [lambda: fill(array)], sources + self.statistics)

        folded_weights, folded_bias = weights, bias
        calls: list[Call] = []
        if product.packed or statistics:
            spec = product.packed or self.inputs[WEIGHTS]
            folded_weights, calls = derive("weights", spec, fill_weights, [WEIGHTS])
        if statistics:
            folded_bias, more = derive("bias", self.inputs[self.statistics[0]], fill_bias, [BIAS])
            calls = calls + more
        return folded_weights, folded_bias, calls

    def backward(self, buffers: Buffers) -> list[Call]:
        dy, scratch = buffers.doutputs[0], buffers.scratch
        dbias = buffers.dinputs[BIAS] if self.has_bias else None
        calls: list[Call] = []
        if self.activation or dbias is not None:
            arrays, labels = {"dy": dy, "y": buffers.outputs[0]}, self.gate.variables
            operands, gated = [arrays[label] for label in labels], (scratch.get("gated"),)
            calls.append(
                self.columns.sweep(traced(self.gate, labels, 1), operands, (), gated, sums=scratch["sums"])
            )
            if dbias is not None:
                calls.append(self.columns.fold(first, scratch["sums"], (), dbias, BIAS in buffers.accumulate))
            dy = scratch.get("gated", dy)
        if self.weight_gradient:
            x, dweights = buffers.inputs[X], buffers.dinputs[WEIGHTS]
            adding = {"add": True} if WEIGHTS in buffers.accumulate else {}
            calls += self.weight_gradient.bind(x, dy, dweights, scratch["pass"], **adding)
        if self.input_gradient:
            weights, dx = buffers.inputs[WEIGHTS], buffers.dinputs[X]
            if self.input_gradient.packed:
                calls += self.input_gradient.pack(scratch["packed"], weights)
                weights = scratch["packed"]
            addend = dx if X in buffers.accumulate else None
            calls += self.input_gradient.bind(dy, weights, dx, None, addend, scratch["pass"])
        return calls
