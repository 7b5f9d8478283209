"""Operands that are repeated along some axes. The adjoint of repeating is summing over those axes."""

from typing import Any

import numpy as np

from lbref.backend import Call
from lbref.ops import Array

from ..jit.loop import loop
from ..jit.vectors import LANES, load, put, total, vector
from ..memory import axis_tables, merged_axes
from .base import flat


def repeated(x: Array, shape: Any) -> Array:
    """A view of ``x`` with that shape. The batch axes match, and the dims of a sample broadcast."""
    return np.broadcast_to(np.expand_dims(x, tuple(range(1, 1 + len(shape) - x.ndim))), shape)


def sum_to(dx: Array, view: Array, dy: Array, adding: bool) -> Call:
    """The call that fills ``dx`` from ``dy``, where ``view`` is ``dx`` repeated to the shape of ``dy``."""
    axes = merged_axes(dy, view)
    (run, _, step), *outer = axes if axes and axes[0][1:] in ((4, 4), (4, 0)) else [(1, 4, 4), *axes]
    sources, targets = axis_tables([axis for axis in outer if axis[2]], 2)
    terms, _ = axis_tables([axis for axis in outer if not axis[2]], 2)
    arguments = flat(dy), sources, terms, flat(dx), targets, run, adding
    if step:
        return _sum_runs.bind(len(targets) * -(-run // LANES), *arguments, work=dy.size)
    return _sum_entries.bind(len(targets), *arguments, work=dy.size)


@loop
def _sum_runs(
    start: int,
    stop: int,
    dy: Array,
    sources: Array,
    terms: Array,
    dx: Array,
    targets: Array,
    run: int,
    adding: bool,
) -> None:
    vectors = (run + LANES - 1) // LANES
    for task in range(start, stop):
        i, c = task // vectors, task % vectors * LANES
        lanes = vector(0, np.float64)
        for term in terms:
            lanes += load(dy, sources[i] + term + c, run - c)
        put(dx, targets[i] + c, lanes, run - c, adding)


@loop
def _sum_entries(
    start: int,
    stop: int,
    dy: Array,
    sources: Array,
    terms: Array,
    dx: Array,
    targets: Array,
    run: int,
    adding: bool,
) -> None:
    """The contiguous run of ``dy`` is summed too."""
    for i in range(start, stop):
        lanes = vector(0, np.float64)
        for term in terms:
            for c in range(0, run, LANES):
                lanes += load(dy, sources[i] + term + c, run - c)
        put(dx, targets[i], total(lanes), 1, adding)
