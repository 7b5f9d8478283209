"""``lbref.gradcheck`` against ``torch.autograd.gradcheck``: which planted bugs each finds, and how fast.

Run it with ``python -m lbref.bench.gradcheck``.
"""

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .. import ops
from ..ops import Op
from ..ops.base import as_tuple
from ..verify import Case, compare, gradcheck
from ..verify.cases.base import weight
from ..verify.cases.recurrent import stack
from ..verify.gallery import BUGS
from ..viz.style import Table

#: Our methods, each with the ``fast_mode`` of PyTorch's that does the same job.
FAST_MODE = {"entries": False, "directions": True}


def torch_gru(x: Any, *others: Any) -> Any:
    *weights, hidden = others
    return torch.gru(x, hidden[None], weights, True, 1, 0.0, True, False, True)


#: Each checker is timed on its own library's op.
WORKLOADS = [
    (
        Case("8 to 32 channels", ops.Convolution(padding=1), (2, 8, 8, 8), weight(32, 8, 3, 3), (32,)),
        partial(torch.conv2d, padding=1),
    ),
    (stack("16 to 24 features", ops.GRU(), (2, 5, 16), 24), torch_gru),
]


def as_tensors(arrays: Sequence[Any], requires_grad: bool = False) -> tuple[Any, ...]:
    return tuple(
        x if x is None else torch.tensor(x.copy(), requires_grad=requires_grad and x.dtype.kind == "f")
        for x in arrays
    )


def as_function(op: Op) -> Callable[..., Any]:
    """An op's own forward and backward as a custom autograd function, on the tensors' own memory."""

    def views(tensors: Sequence[Any]) -> list[Any]:
        return [x if x is None else x.detach().numpy() for x in tensors]

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            outputs, ctx.kept = op.forward(*views(inputs))
            return as_tensors(as_tuple(outputs))

        @staticmethod
        def backward(ctx: Any, *dys: Any) -> Any:
            gradients = op.backward(ctx.kept, *views(dys))
            return as_tensors([dx if needed else None for dx, needed in zip(gradients, ctx.needs_input_grad)])

    return Function.apply


def torch_passes(op: Op, inputs: Sequence[Any], fast_mode: bool) -> bool:
    with np.errstate(all="ignore"):
        tensors = as_tensors(inputs, requires_grad=True)
        return torch.autograd.gradcheck(as_function(op), tensors, raise_exception=False, fast_mode=fast_mode)


def detection() -> Table:
    """Each checker, with its default tolerances, on each planted bug."""
    header = ["bug", "entries", "directions", "compare", "torch", "torch fast_mode"]
    rows = []
    for name, bug in BUGS.items():
        reports = [gradcheck(bug.op, *bug.inputs, method=method, explain=False) for method in FAST_MODE]
        reports += [compare(bug.reference, *bug.inputs, kernel=bug.op, explain=False)]
        found = [report.verdict == "fail" for report in reports]
        found += [not torch_passes(bug.op, bug.inputs, fast_mode) for fast_mode in FAST_MODE.values()]
        rows += [[name, *["found" if flag else "missed" for flag in found]]]
    totals = [column.count("found") for column in zip(*rows)][1:]
    return Table(header, [*rows, [f"found, of {len(BUGS)}", *totals]])


def speed() -> Table:
    """The best of several times that each checker takes to pass a correct op."""
    rows = []
    for case, function in WORKLOADS:
        inputs = [x for x in case.draw() if x is not None]
        tensors = as_tensors(inputs, requires_grad=True)
        for method, fast_mode in FAST_MODE.items():
            checkers = [
                partial(gradcheck, case.op, *inputs, method=method),
                partial(torch.autograd.gradcheck, function, tensors, fast_mode=fast_mode),
            ]
            checkers[0]().require()
            ours, theirs = (min(timeit.repeat(c, number=1, repeat=50 if fast_mode else 2)) for c in checkers)
            rows += [(case.id, sum(x.size for x in inputs), method, ours, theirs, theirs / ours)]
    return Table(["op", "entries", "method", "lbref (s)", "torch (s)", "speed-up"], rows)


if __name__ == "__main__":
    print(detection(), speed(), sep="\n\n")
