"""Which algorithm takes each pass. By default that follows from the shapes alone, so that runs repeat."""

import functools
import itertools
import timeit
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import prod
from typing import Any

from lbref.backend import Recent, Spec, Unsupported
from lbref.ops import Array
from lbref.ops.window import Axis

from .. import native
from ..passes import BARE, Epilogue, Product, WeightGradient
from ..simd import LANES
from .cost import Work, direct_cycles
from .direct import DirectGradient, DirectProduct
from .geometry import Geometry
from .tiles import Cut, cut
from .toom_cook import MOST_POINTS
from .unfolded import UnfoldedAdjoint, UnfoldedGradient, UnfoldedProduct
from .winograd import WinogradGradient, WinogradProduct

#: Tiles that magnify rounding errors more than this would come too near to ``winograd.ERROR_BOUND``.
ERROR_GROWTH = 32
#: A transform of more points than this takes long to compile, and its values crowd the cache.
POINTS = 216
#: Winograd's algorithm must promise to take at most this share of the direct one's time.
MARGIN = 0.9

_measured = Recent(1024)


def choose(shape: Geometry, role: str, epilogue: Epilogue, training: bool, backend: Any) -> Any:
    """The pass for ``role``: "forward", "adjoint" or "gradient", whose ``epilogue.bias`` asks for dbias too."""
    plans = _candidates(shape, role, epilogue, training, backend.winograd)
    if not backend.autotune:
        return next(plans)
    key = shape, role, epilogue, training, backend.winograd, native.threads()
    return _measured.find(
        key, lambda: min(plans, key=lambda plan: _seconds(plan, shape, role, epilogue, training, backend))
    )


def _candidates(
    shape: Geometry, role: str, epilogue: Epilogue, training: bool, winograd: bool
) -> Iterator[Any]:
    """The passes that fit, the most promising first."""
    adjoint = role == "adjoint"

    def tiled(cuts: tuple[Cut, ...], work: Work) -> Any:
        if work.gradient:
            return WinogradGradient(shape, cuts, work)
        return WinogradProduct(shape, cuts, work, epilogue, adjoint)

    plain: list[Callable[[], Any]]
    if role == "gradient":
        plain = [lambda: DirectGradient(shape, epilogue.bias), lambda: UnfoldedGradient(shape)]
    else:
        unfolded = UnfoldedAdjoint if adjoint else UnfoldedProduct
        plain = [lambda: DirectProduct(shape, epilogue, adjoint), lambda: unfolded(shape, epilogue)]
    if _too_narrow_for_onednn(shape, role):
        plain.reverse()
    direct = MARGIN * direct_cycles(shape, adjoint) * (1.2 if role == "gradient" else 1)
    works = [(Work.of(shape, cuts, role, training), cuts) for cuts in _tilings(shape, adjoint) if winograd]
    tilings = sorted(
        ((work.cycles(), functools.partial(tiled, cuts, work)) for work, cuts in works),
        key=lambda pair: pair[0],
    )
    for _, make in sorted(tilings[:3] + [(direct, make) for make in plain], key=lambda pair: pair[0]):
        with suppress(Unsupported):
            yield make()


def _too_narrow_for_onednn(shape: Geometry, role: str) -> bool:
    channels, filters = shape.channels // shape.groups, shape.filters // shape.groups
    if role == "forward":
        return channels < LANES and (filters > 1 or shape.groups == 1)
    if role == "adjoint":
        return shape.groups == 1 and channels < LANES <= filters and shape.batch > 1
    return shape.groups == 1 and channels < 16


def _tilings(shape: Geometry, adjoint: bool) -> Iterator[tuple[Cut, ...]]:
    if shape.groups == 1:
        for cuts in itertools.product(*[_cuts(axis, adjoint) for axis in shape.window]):
            if prod(c.error_growth for c in cuts) <= ERROR_GROWTH and prod(c.points for c in cuts) <= POINTS:
                yield cuts


def _cuts(axis: Axis, adjoint: bool) -> list[Cut]:
    if axis.stride > min(axis.kernel, 2) or min(axis.stride, axis.dilation) > 1 or axis.kernel > 16:
        return []
    taps = -(-axis.kernel // axis.stride)
    sizes = [m for m in (4, 3, 2) if 1 < taps <= MOST_POINTS + 1 - m and axis.outputs > 1]
    return [cut(axis, m, adjoint) for m in sizes or [1]]


def _seconds(
    plan: Any, shape: Geometry, role: str, epilogue: Epilogue, training: bool, backend: Any
) -> float:
    def zeros(spec: Spec) -> Array:
        array = backend.empty(spec)
        array.fill(0)
        return array

    x, kernel, y, scratch = map(zeros, (shape.x, shape.kernel, shape.y, plan.scratch))
    source, target = (y, x) if role == "adjoint" else (x, y)
    bias = zeros(Spec(target.shape[1:2], target.dtype)) if epilogue.bias else None
    if role == "gradient":
        calls = plan.bind(x, y, kernel, bias if plan.sums_bias else None, scratch)
    else:
        weights = zeros(plan.packed) if plan.packed else kernel
        calls = plan.pack(weights, kernel) if plan.packed and training else []
        calls += plan.bind(source, weights, target, bias, target if epilogue.add else None, scratch)
    return min(timeit.repeat(backend.replay(calls), number=1, repeat=4))
