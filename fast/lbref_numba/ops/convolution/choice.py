"""Which algorithm takes each pass. By default that follows from the shapes alone, so that runs repeat."""

import functools
import itertools
import timeit
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from lbref.backend import Reference, Spec
from lbref.ops import Array
from lbref.ops.window import Axis

from ...gemm.macrokernel import NO_EPILOGUE, Epilogue
from ...jit import LANES, threads
from ..linear.fully_connected import MatrixGradient, MatrixProduct, Sizes
from .cost import Work, direct_cycles, has_few_columns
from .depthwise import SlidingGradient, SlidingProduct, slides
from .geometry import Geometry
from .implicit_gemm import Cached, direct_gradient, direct_product
from .multiplier import MultiplierGradient, MultiplierProduct, widened
from .winograd.passes import WinogradGradient, WinogradProduct
from .winograd.tiling import Tiling, tile_axis
from .winograd.toom_cook import MOST_POINTS
from .winograd.witnesses import can_vouch

#: Tiles that magnify rounding errors more than this would come too near to Winograd's ``ERROR_BOUND``.
ERROR_GROWTH = 32
#: A transform of more points than this takes long to compile, and its values crowd the cache.
POINTS = 216


def choose(shape: Geometry, role: str, epilogue: Epilogue, training: bool, backend: Any) -> Any:
    """The pass for ``role``: "forward", "adjoint" (from y's side to x's) or "gradient" (of the kernel)."""
    if backend.autotune:
        return _fastest(shape, role, epilogue, training, backend.winograd, threads())
    return next(_candidates(shape, role, epilogue, training, backend.winograd))


def for_images(shape: Geometry, training: bool, backend: Any) -> Geometry:
    """For an x that has its channels first and needs no gradient. With a few, it is read as it is."""
    if not (1 < shape.channels <= 4 and shape.groups == 1):
        return shape
    for role in ("forward", "gradient")[: 1 + training]:
        usual = next(_candidates(shape, role, NO_EPILOGUE, training, backend.winograd))
        if not isinstance(usual, Cached) or has_few_columns(shape, role):
            return shape
    return replace(shape, nchw=True)


@functools.lru_cache(1024)
def _fastest(
    shape: Geometry, role: str, epilogue: Epilogue, training: bool, winograd: bool, threads: int
) -> Any:
    plans = _candidates(shape, role, epilogue, training, winograd)
    return min(plans, key=lambda plan: _seconds(plan, shape, role, epilogue, training))


def _candidates(
    shape: Geometry, role: str, epilogue: Epilogue, training: bool, winograd: bool
) -> Iterator[Any]:
    """The passes that fit, the most promising first."""
    adjoint, gradient = role == "adjoint", role == "gradient"
    if _gains_by_repeating(shape, adjoint, epilogue):
        for plan in _candidates(widened(shape), role, epilogue, training, winograd):
            yield MultiplierGradient(shape, plan) if gradient else MultiplierProduct(shape, plan, adjoint)
    if slides(shape):
        yield SlidingGradient(shape) if gradient else SlidingProduct(shape, adjoint, epilogue.activation)
    if shape.pointwise and min(shape.channels, shape.filters) >= 64:
        sizes = Sizes(shape.x.size // shape.channels, Spec((shape.channels,), np.float32), shape.filters)
        yield (
            MatrixGradient(sizes)
            if gradient
            else MatrixProduct(sizes, adjoint, epilogue.activation, training)
        )
    works = [(Work.of(shape, tiles, role, training), tiles) for tiles in _tilings(shape, role) if winograd]
    works.sort(key=lambda pair: pair[0].cycles())
    kind, more = (WinogradGradient, ()) if gradient else (WinogradProduct, (adjoint, epilogue.activation))
    tiled = (kind(shape, tiles, work, *more) for work, tiles in works[:3])
    if works and works[0][0].cycles() < direct_cycles(shape, role):
        yield from tiled
    yield (
        direct_gradient(shape) if gradient else direct_product(shape, adjoint, epilogue.activation, training)
    )
    yield from tiled  # unless they came first


def _gains_by_repeating(shape: Geometry, adjoint: bool, epilogue: Epilogue) -> bool:
    """Without it, a vector spans the filters of one channel, or in the adjoint that channel alone."""
    times = shape.filters // shape.groups
    if not (shape.groups == shape.channels and 1 < times < LANES <= shape.filters):
        return False
    if adjoint:
        return epilogue == NO_EPILOGUE
    strides = prod(axis.stride for axis in shape.window)  # the copy costs as much, for fewer windows
    return times * max(strides, 2) <= LANES


def _tilings(shape: Geometry, role: str) -> Iterator[tuple[Tiling, ...]]:
    if shape.channels > shape.groups and not shape.nchw and any(a.kernel > a.stride for a in shape.window):
        for axes in itertools.product(*[_choices(axis, role) for axis in shape.window]):
            if prod(a.error_growth for a in axes) <= ERROR_GROWTH and prod(a.points for a in axes) <= POINTS:
                yield axes


def _choices(axis: Axis, role: str) -> list[Tiling]:
    """Tiles of more than 4 would save little more, and leave more of the last tile empty."""
    taps = -(-axis.kernel // axis.stride)
    if axis.stride > min(axis.kernel, 2) or min(axis.stride, axis.dilation) > 1 or taps >= MOST_POINTS:
        return []
    sizes = [m for m in (4, 3, 2) if 1 < taps <= MOST_POINTS + 1 - m and axis.outputs > 1]
    tilings = [tile_axis(axis, m, role == "adjoint") for m in sizes or [1]]
    return list(filter(can_vouch, tilings)) if role == "gradient" else tilings


def _seconds(plan: Any, shape: Geometry, role: str, epilogue: Epilogue, training: bool) -> float:
    backend = Reference()  # for its memory

    def zeros(spec: Spec) -> Array:
        array = backend.empty(spec)
        array.fill(0)
        return array

    x, kernel, y, scratch = map(zeros, (shape.x, shape.kernel, shape.y, plan.scratch))
    source, target = (y, x) if role == "adjoint" else (x, y)
    bias = zeros(Spec(target.shape[1:2], target.dtype)) if epilogue.bias else None
    addend = zeros(shape.x if role == "adjoint" else shape.y) if epilogue.add else None
    if role == "gradient":
        calls = plan.bind(x, y, kernel, scratch)
    else:
        weights = zeros(plan.packed) if plan.packed else kernel
        calls = plan.pack(weights, kernel) if plan.packed and training else []
        calls += plan.bind(source, weights, target, bias, addend, scratch)
    return min(timeit.repeat(backend.replay(calls), number=1, repeat=4))
