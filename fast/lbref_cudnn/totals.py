"""Sums over large tensors: in float64, in a fixed order, and in one launch or two."""

from math import prod
from typing import Any

import numpy as np

from lbref.backend import Call, Spec
from lbref.ops import Shape

from .gpu import Gpu
from .loops import Loop, offset, team_for

#: A thread sums this many terms at most, unless there are already enough threads to fill a large GPU.
SERIAL_TERMS, ENOUGH_THREADS = 32, 1 << 18


def summing(name: str, term: str) -> Loop:
    """A loop for ``Total``. ``term`` is an expression in the kept index ``c``, the summed index ``k``
    and their position ``at``.
    """
    body = f"""
    const int c = i % kept, part = i / kept;
    double sum = 0;
    #pragma unroll 4
    for (unsigned k = part * TEAM + member; k < terms; k += parts * TEAM) {{
        const int at = rows ? c * inner + k
                     : columns ? k * kept + c
                     : (k / inner * kept + c) * inner + k % inner;
        sum += {term};
    }}
    sum = TEAM_SUM(sum);
    if (member == 0) total[c * parts + part] = sum * factor / divisor + (add ? total[c] : 0);
    """
    return Loop(name, body)


SUM = summing("sum", "x[at]")


class Total:
    """Sums a tensor whose memory is (outer, kept, inner) down to (kept,). It needs ``scratch``."""

    def __init__(self, outer: int, kept: int, inner: int) -> None:
        self.kept, terms = kept, outer * inner
        self.team = team_for(terms, kept if inner == 1 else 1)
        self.sizes = {"kept": kept, "inner": inner, "terms": terms, "rows": outer == 1, "columns": inner == 1}
        # Each of the parts of a long sum has a team of its own, and a second launch adds up their results.
        team, self.parts = self.team["team"], 1
        if terms > SERIAL_TERMS * team:
            self.parts = max(min(4 * terms // (SERIAL_TERMS * team), ENOUGH_THREADS // (kept * team)), 1)
        self.scratch = {"partial_sums": Spec((kept, self.parts), np.float64)} if self.parts > 1 else {}

    def __call__(
        self,
        gpu: Gpu,
        total: Any,
        scratch: Any,
        loop: Loop = SUM,
        /,
        *,
        factor: float = 1.0,
        divisor: int = 1,
        add: bool = False,
        **variables: Any,
    ) -> list[Call]:
        """total = factor * sum / divisor, or that is added to it. ``variables`` are those of the term."""
        variables |= {"parts": self.parts, **self.team, **self.sizes}
        if self.parts == 1:
            return loop(gpu, self.kept, **variables, total=total, factor=factor, divisor=divisor, add=add)
        partial = scratch["partial_sums"]
        first = loop(
            gpu, self.kept * self.parts, **variables, total=partial, factor=1.0, divisor=1, add=False
        )
        rest = Total(1, self.kept, self.parts)
        return first + rest(gpu, total, {}, factor=factor, divisor=divisor, add=add, x=partial)


class BroadcastTotal:
    """The adjoint of broadcasting: sums a row-major tensor over the axes where ``shape`` has size 1.

    ``entry`` is CUDA C for the function from an offset to the tensor's entry there.
    """

    def __init__(self, whole: Spec, shape: Shape, entry: str = "[&](int j) { return x[j]; }") -> None:
        kept = [axis for axis, size in enumerate(shape) if size > 1]
        summed = [axis for axis, size in enumerate(shape) if size < whole.shape[axis]]
        (of_c, c), (of_k, k) = (
            offset(index, [whole.shape[a] for a in axes], [whole.strides[a] for a in axes])
            for index, axes in (("c", kept), ("k", summed))
        )
        self.loop, self.variables = summing("broadcast_sum", f"({entry})({of_c} + {of_k})"), c | k
        count, terms = prod(shape), whole.size // prod(shape)
        # The term finds its own entries. This only decides which index neighbouring threads differ in.
        self.total = Total(terms, count, 1) if shape[-1] > 1 else Total(1, count, terms)

    def __call__(self, gpu: Gpu, total: Any, scratch: Any, x: Any, add: bool, **variables: Any) -> list[Call]:
        return self.total(gpu, total, scratch, self.loop, add=add, x=x, **variables, **self.variables)
