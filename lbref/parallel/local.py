"""The few ops that only a rank's own graph has, apart from communication."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..ops import Array, Op, Shape
from ..ops.boxes import Box, region


@dataclass(frozen=True)
class Idle(Op):
    """Stands for an op in which this rank has no part. Its outputs and gradients are empty, or else 0.

    It keeps the graphs of all ranks alike, so that their backward passes meet in the same exchanges.
    """

    shapes: tuple[Shape, ...]
    dtypes: tuple[np.dtype, ...] = field(repr=False)
    differentiable: bool = field(repr=False)  # type: ignore[misc]

    backward_needs = ()

    def forward(self, *x: Any) -> tuple[tuple[Array, ...], list[Any]]:
        return tuple(map(np.zeros, self.shapes, self.dtypes)), [part is not None and part.shape for part in x]

    def backward(self, shapes: list[Any], *dy: Array) -> tuple[Array | None, ...]:
        return tuple(None if shape is False else np.zeros(shape) for shape in shapes)

    def output_shapes(self, *shapes: Any) -> tuple[Shape, ...]:
        return self.shapes

    def output_dtypes(self, *dtypes: Any) -> tuple[np.dtype, ...]:
        return self.dtypes


@dataclass(frozen=True)
class AddBorders(Op):
    """y = x, plus each border at its box of x. A box of None goes with an empty border.

    Convolution is linear: that of a block with its halo is that of the block plus that of the halo.
    """

    boxes: tuple[Box | None, ...]

    backward_needs = ()
    can_run_inplace = True

    def forward(self, x: Array, *border: Array) -> tuple[Array, list[Shape]]:
        y = x.copy()
        for box, values in zip(self.boxes, border):
            if box:
                y[region(box)] += values
        return y, [values.shape for values in border]

    def backward(self, shapes: list[Shape], dy: Array) -> tuple[Array, ...]:
        return dy, *[dy[region(box)] if box else np.zeros(shape) for box, shape in zip(self.boxes, shapes)]

    def output_shapes(self, x: Shape, *borders: Shape) -> tuple[Shape]:
        return (x,)


@dataclass(frozen=True)
class StackMoments(Op):
    """A mean and a variance, each (C,), as one row (1, 2, C) of the table that ranks share."""

    backward_needs = ()

    def forward(self, mean: Array, variance: Array) -> tuple[Array, None]:
        return np.array([[mean, variance]]), None

    def backward(self, saved: None, drow: Array) -> tuple[Array, Array]:
        return drow[0, 0], drow[0, 1]

    def output_shapes(self, mean: Shape, variance: Shape) -> tuple[Shape]:
        return ((1, 2, *mean),)


@dataclass(frozen=True)
class MergeMoments(Op):
    """The moments of all the data, from those of R parts that have ``counts`` values each.

    table: (R, 2, C).  With each part's share w of the values,
    mean = sum(w * means)  and  variance = sum(w * (variances + (means - mean)^2)).
    """

    counts: tuple[int, ...]

    backward_needs = ()

    class Saved(NamedTuple):
        shares: Array
        offsets: Array

    def forward(self, table: Array) -> tuple[tuple[Array, Array], Saved]:
        shares, means, variances = np.array(self.counts) / max(sum(self.counts), 1), table[:, 0], table[:, 1]
        mean = shares @ means
        offsets = means - mean
        merged = mean.astype(table.dtype), (shares @ (variances + offsets**2)).astype(table.dtype)
        return merged, self.Saved(shares, offsets)

    def backward(self, saved: Saved, dmean: Array, dvariance: Array) -> tuple[Array]:
        # The variance depends on the parts' means through the mean too, but sum(w * offsets) = 0.
        dtable = np.stack(np.broadcast_arrays(dmean + 2 * saved.offsets * dvariance, dvariance), axis=1)
        return ((saved.shares[:, None, None] * dtable).astype(dmean.dtype),)

    def output_shapes(self, table: Shape) -> tuple[Shape, Shape]:
        return table[2:], table[2:]
