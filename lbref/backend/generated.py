"""The twin of every formula, but for the loop itself: what is computed, on which tensors, in which layout."""

from collections.abc import Collection, Mapping, Sequence
from itertools import count, groupby
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from .. import ops
from ..ops import Array, Shape
from ..ops.formula import broadcast_shape, padded_shape
from ..ops.tracing import Program, Symbol
from .kernel import Buffers, Call, Kernel, Problem, Unsupported
from .spec import Spec

if TYPE_CHECKING:
    from .base import Backend


class Access(NamedTuple):
    """A dense array in a loop. Its ``shape`` is the loop's, but for a 1 along each axis that it lacks.

    Along such an axis a source is repeated and a target is summed. A target may be added to.
    """

    array: Any
    shape: Shape
    add: bool = False


def trace(op: Any, inputs: Sequence[Symbol], factor: float = 1) -> tuple[Symbol, list[Symbol]]:
    """``factor`` times the output, and each input's gradient. Those may read the variables "y" and "dy"."""
    dtype = op.output_dtypes(*[x.dtype for x in inputs])
    inputs = [x.astype(dtype) for x in inputs]
    try:
        with np.errstate(all="ignore"):
            y = Symbol.of(op.value(*inputs), dtype)
            if dtype.kind != "f":
                return y, []
            shares = op.shares(Symbol.variable("dy", dtype) * factor, inputs, y.known_as("y"))
            return y * factor, [Symbol.of(0 if dx is None else dx, dtype) for dx in shares]
    except (TypeError, AttributeError) as error:
        raise Unsupported(f"{type(op).__name__} cannot be traced: {error}") from None


def require_functions(known: Collection[str], *programs: Program) -> None:
    if missing := {name for program in programs for name in program.functions}.difference(known):
        raise Unsupported(f"it has no code for {', '.join(sorted(missing))}")


def tail(chain: ops.Chain) -> ops.Composite:
    """The formulas that follow a chain's first op, as one: of that op's output, and of their other inputs."""
    others = (f"x{i}" for i in count(1))
    steps = [
        (op, *[next(others) if i != link else f"t{stage - 1}" if stage else "x0" for i in range(arity)])
        for stage, (op, arity, link) in enumerate(zip(chain.ops[1:], chain.arities[1:], chain.links[1:]))
    ]
    return ops.Composite(tuple(steps))


def summary(stages: Sequence[ops.Op]) -> str:
    """What ``describe()`` calls some ops that are fused, as in "exp+multiply"."""

    def spelled(op: ops.Op) -> list[str]:
        if isinstance(op, ops.Composite):
            return [name for step, *_ in op.steps for name in spelled(step)]
        return [type(op).__name__.lower()]

    names = [name for op in stages for name in spelled(op)]
    return "+".join(names if len(names) < 5 else [names[0], f"{len(names) - 2} more", names[-1]])


class GeneratedKernel(Kernel):
    """One loop each way for a formula, and for a sum or mean that follows it. A backend writes ``loop``.

    Backward computes again whatever it needs, from the inputs and the output.
    """

    #: The names of the NumPy functions that the backend has code for.
    functions: ClassVar[Collection[str]]

    def __init__(self, problem: Problem, backend: "Backend") -> None:
        super().__init__(problem, backend)
        stages = self.stages()
        formula, reduce = (*stages, None)[:2]
        if reduce and not (reduce.linear and self.outputs[0].dtype.kind == "f"):
            raise Unsupported("only a sum or a mean of real numbers is fused")
        names = summary(self.op.ops if isinstance(self.op, ops.Chain) else [self.op])
        self.name += f" {names}" * ("+" in names)

        whole = broadcast_shape(*[x.shape for x in self.inputs])
        self._lay_out(whole, reduce.kept(whole) if reduce else whole)
        factor = 1 / reduce.count(whole) if reduce and reduce.mode == "mean" else 1
        y, self.gradients = trace(
            formula, [Symbol.variable(i, x.dtype) for i, x in enumerate(self.inputs)], factor
        )
        self.value, self.unknown = Program.of([y]), ["y"] * bool(reduce)
        wanted = [i for i, flag in enumerate(problem.wanted) if flag]
        back = Program.of([self.gradients[i] for i in wanted], self.unknown)
        require_functions(self.functions, self.value, back)

        self.needs_inputs = [i for i in range(len(self.inputs)) if i in back.variables]
        self.needs_outputs = [0] * ("y" in back.variables)
        self.in_place = self.shapes[0] == self.shapes["y"] == self.whole
        self.accumulates = range(len(self.inputs))
        self.forward_scratch = self.scratch([self.shapes["y"]])
        self.backward_scratch = self.scratch([self.shapes[i] for i in wanted])

    def stages(self) -> Sequence[Any]:
        """The formula, and perhaps a ``Reduce``."""
        return self.op.ops if isinstance(self.op, ops.Chain) else (self.op,)

    def scratch(self, targets: Sequence[Shape]) -> dict[str, Spec]:
        """What ``loop`` needs to sum targets of these shapes."""
        raise NotImplementedError

    def loop(
        self,
        program: Program,
        sources: Sequence[Access],
        targets: Sequence[Access],
        scratch: Mapping[str, Array],
    ) -> list[Call]:
        """Run ``program`` for each index of ``self.whole``. A target may have the memory of a source."""
        raise NotImplementedError

    def _lay_out(self, whole: Shape, y: Shape) -> None:
        """All tensors take the order of the largest input, so that their contiguous runs match."""
        ndim, largest = len(whole), max(self.inputs, key=lambda x: (x.ndim, x.size))
        order = largest.order

        def ordered(spec: Spec, shape: Shape) -> Spec:
            """``shape`` is that of ``spec``, with further axes of size 1."""
            if spec.ndim == ndim:
                return spec.ordered(order)
            there, own = (
                [axis for axis, size in enumerate(sizes) if size != 1] for sizes in (shape, spec.shape)
            )
            rank = {axis: order.index(place) for axis, place in zip(own, there)}
            return spec.ordered(tuple(sorted(range(spec.ndim), key=lambda axis: rank.get(axis, -1))))

        shapes = [*[padded_shape(x.shape, ndim) for x in self.inputs], y]
        *self.inputs, self.outputs[0] = map(ordered, (*self.inputs, self.outputs[0]), shapes)
        # Neighbouring axes are one to the loop, if the same tensors have them.
        long = [axis for axis in order if whole[axis] > 1]
        runs = [list(run) for _, run in groupby(long, lambda axis: [shape[axis] > 1 for shape in shapes])]
        runs = [[]] * (2 - len(runs)) + runs  # there are always rows and columns
        *merged, output, self.whole = (
            tuple(prod(shape[axis] for axis in run) for run in runs) for shape in (*shapes, whole)
        )
        #: The shape in the loop of each of the programs' variables.
        self.shapes: dict[Any, Shape] = dict(enumerate(merged))
        self.shapes |= {"y": output, "dy": output}

    def forward(self, buffers: Buffers) -> list[Call]:
        sources = [Access(buffers.inputs[i], self.shapes[i]) for i in self.value.variables]
        return self.loop(self.value, sources, [Access(buffers.outputs[0], self.shapes["y"])], buffers.scratch)

    def backward(self, buffers: Buffers) -> list[Call]:
        arrays: dict[Any, Any] = dict(enumerate(buffers.inputs))
        arrays |= {"y": buffers.outputs[0], "dy": buffers.doutputs[0]}
        results, targets = [], []
        for i, (gradient, dx) in enumerate(zip(self.gradients, buffers.dinputs)):
            # In place, a gradient that equals dy is there already.
            if dx is not None and not (gradient.label == "dy" and np.may_share_memory(dx, arrays["dy"])):
                results.append(gradient)
                targets.append(Access(dx, self.shapes[i], i in buffers.accumulate))
        program = Program.of(results, self.unknown)
        sources = [Access(arrays[label], self.shapes[label]) for label in program.variables]
        return self.loop(program, sources, targets, buffers.scratch) if targets else []
