"""What the kernels without a matrix product share: one pass over memory, given a formula for a vector.

A formula is a ``@helper``. Its operands are numbers, arrays (seen a vector at a time) or tuples of them.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from lbref.backend import Backend, Buffers, Call, Kernel, Problem
from lbref.backend.generated import summary
from lbref.ops import Chain

from ..jit.loop import Loop, helper, loop
from ..jit.vectors import LANES, load, put
from ..twins import require_float32

Formula = Callable[..., Any]


@helper
def same(value: Any) -> Any:
    return value


@helper
def both(a: Any, b: Any) -> Any:
    return a, b


@helper
def first(a: Any, b: Any) -> Any:
    return a


@helper
def product(a: Any, b: Any) -> Any:
    return a * b


@helper
def add_up(*terms: Any) -> Any:
    y = terms[0]
    for i in range(1, len(terms)):
        y += terms[i]
    return y


class LoopKernel(Kernel):
    """A float32 kernel made of loops. Its backward reads no input unless it says so, and can accumulate."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        super().__init__(problem, backend)
        require_float32(problem)
        #: The ops that it stands in for, which are several in a fusion.
        self.stages: Sequence[Any] = self.op.ops if isinstance(self.op, Chain) else [self.op]
        self.name = f"loop {summary(self.stages)}" if len(self.stages) > 1 else "loop"
        self.needs_inputs: Collection[int] = ()
        self.accumulates = range(len(self.inputs))
        self.plan()

    def plan(self) -> None:
        """Fill in the declarations."""

    def lay_out(self, order: Any, inputs: Sequence[int], outputs: Sequence[int] = (0,)) -> None:
        for specs, positions in ((self.inputs, inputs), (self.outputs, outputs)):
            for i in positions:
                specs[i] = specs[i] and specs[i].ordered(order)


def flat(value: Any) -> Any:
    """Dense arrays as vectors, in memory order. Tuples are followed, and anything else is left as it is."""
    if isinstance(value, tuple | list):
        return tuple(map(flat, value))
    return value.ravel("K") if isinstance(value, np.ndarray) else value


def _operands(values: Any) -> Any:
    """Like ``flat``, but a 0-d array stays one: it stands for the same value at every entry."""
    if isinstance(values, tuple | list):
        return tuple(map(_operands, values))
    return flat(values) if np.ndim(values) else values


def gradients(buffers: Buffers, *positions: Any) -> tuple[Any, Any]:
    """Where the gradients of some inputs go, and whether each is added there. A range nests a tuple."""
    pairs = [
        gradients(buffers, *i) if isinstance(i, range) else (buffers.dinputs[i], i in buffers.accumulate)
        for i in positions
    ]
    return tuple(target for target, _ in pairs), tuple(adding for _, adding in pairs)


def entrywise(
    formula: Formula, size: int, operands: Sequence[Any], targets: Any, adding: Any = False
) -> Call:
    """``targets = formula(*operands)``, for tensors of ``size`` entries with the same layout."""
    return _entrywise(formula).bind(
        -(-size // LANES), size, _operands(operands), flat(targets), adding, work=size
    )


@functools.cache
def _entrywise(formula: Formula) -> Loop:
    @loop
    def entrywise(start: int, stop: int, size: int, operands: Any, targets: Any, adding: Any) -> None:
        for i in range(start * LANES, stop * LANES, LANES):
            put(targets, i, formula(*load(operands, i, size - i)), size - i, adding)

    return entrywise
