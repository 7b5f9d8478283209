"""Testing what an op declares: computed in two parts along a letter, it must give what it gives whole."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...layers import Node, Tensor
from ...ops import Array, Op, Shape
from ...ops.axes import Axes, axes_of
from ...ops.base import as_tuple, require, shapes_of
from ...ops.boxes import block, extent, region, relative
from ...ops.calls import is_ours

#: The most entries along an axis of a trial's tensors.
LONGEST = 32


def contradictions(op: Op, inputs: Sequence[Any], letters: Collection[str] | None = None) -> Iterator[str]:
    """What differs when ``op`` is split along each of ``letters``; by default, along all that it allows."""
    outputs, saved = op.compute(*inputs)
    outputs, rng = [np.array(y) for y in as_tuple(outputs)], np.random.default_rng(0)
    if (axes := axes_of(op, shapes_of(inputs), shapes_of(outputs))) is None:
        return
    dys = [rng.standard_normal(y.shape) for y in outputs]
    whole = [*outputs, *_gradients(op, saved, dys)]
    names = [f"output {i}" for i in range(len(outputs))]
    names += [f"the gradient of {name}" for name in op.input_names(len(inputs))]
    for letter in sorted(x for x in axes.plain if axes.sizes[x] > 1 and (letters is None or x in letters)):
        x = next(x for x in axes.operands if letter in x.along)
        split = f'split along axis {x.along.index(letter)} of {x.shape}, as "{axes.signature.text}" allows'
        try:
            parts = _in_two_parts(op, axes, letter, inputs, dys)
        except Exception as error:  # a user's code, on shapes that it claims to take
            yield f"{split}, it raises {error!r}"
            continue
        changed = [name for name, got, expected in zip(names, parts, whole) if _differ(got, expected)]
        yield from (f"{split}, {name} changes" for name in changed[:1])


def _in_two_parts(op: Op, axes: Axes, letter: str, inputs: Sequence[Any], dys: Sequence[Array]) -> list[Any]:
    """The outputs and the gradients, put together as the distribute pass would."""
    ys, dxs = ([x and np.zeros(x.shape) for x in side] for side in (axes.outputs, axes.inputs))
    for index in range(2):
        owned = {letter: block(axes.sizes[letter], 2, index)}
        read, summed = axes.with_halo(owned), letter not in axes.outputs[0].letters
        skipped = axes.biases if index and summed else ()
        parts = [
            x and np.array(inputs[i][region(x.box(read))] * (i not in skipped), inputs[i].dtype)
            for i, x in enumerate(axes.inputs)
        ]
        own, own_dys = op.on_part(read), []
        outputs, saved = own.compute(*parts)
        for operand, y, part, dy in zip(axes.outputs, ys, as_tuple(outputs), dys):
            box, share = operand.box(owned), 1 if letter in operand.letters else axes.share(owned)
            inside = region(relative(box, operand.box(read)))
            y[region(box)] += share * np.asarray(part)[inside]
            own_dys.append(np.zeros(np.shape(part)))
            own_dys[-1][inside] = share * dy[region(box)]
        for i, (x, dx, part) in enumerate(zip(axes.inputs, dxs, _gradients(own, saved, own_dys))):
            if x and part is not None and i not in skipped:
                dx[region(x.box(read))] += part
    return [*ys, *dxs]


def _gradients(op: Op, saved: Any, dys: Sequence[Array]) -> list[Any]:
    if not op.differentiable or not hasattr(op, "backward"):
        return []
    return [dx if dx is None else np.array(dx) for dx in as_tuple(op.backward(saved, *dys))]


def _differ(got: Array | None, expected: Array | None) -> bool:
    """By more than float32's rounding, which is all that some users' ops compute in."""
    if got is None or expected is None:
        return False
    largest = np.max(np.abs(expected, dtype=float), where=np.isfinite(expected), initial=0)
    return got.shape != expected.shape or not np.allclose(got, expected, 0, 1e-5 * largest, equal_nan=True)


def require_true_axes(node: Node, letters: Collection[str]) -> None:
    """A cheap trial of a user's op, on small random tensors, before it is split along these letters."""
    if not letters or is_ours(node.op) or (axes := node.axes) is None:
        return
    # Each part gets several entries, and more than a halo's worth. Long axes that are not cut are shortened.
    small = {x: (0, min(axes.sizes[x], LONGEST)) for x in axes.splittable}
    small |= {x: (0, 5 + 4 * axes.signature.halo.get(x, 0)) for x in letters if axes.sizes[x] > 1}
    small = {x: size for x, size in small.items() if x not in axes.signature.sizes}
    rng = np.random.default_rng(0)

    def draw(x: Tensor, shape: Shape, low: float, high: float) -> Array:
        values = rng.uniform(low, high, shape) if x.dtype.kind == "f" else rng.integers(2, size=shape)
        return values.astype(x.dtype)

    for bounds in (-20, 20), (0.1, 0.9):  # the second for ops that take only positive numbers
        inputs = [x and draw(x, extent(own.box(small)), *bounds) for x, own in zip(node.inputs, axes.inputs)]
        found = None
        # An op may refuse these values even whole, which says nothing about its axes.
        with np.errstate(all="ignore"), suppress(ValueError, IndexError, AssertionError):
            found = next(contradictions(node.op.on_part(small), inputs, letters), None)
        require(not found, f"the axes that {type(node.op).__name__} declares are false: {found}")
