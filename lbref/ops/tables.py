"""Along one dim, padding, tiling, striding and resizing are each a product with a sparse matrix: a table.

reflect by 1            every other one       linear, 2 to 4
. 1 .                   1 . . .               1    .
1 . .                   . . 1 .               .75 .25
. 1 .                                         .25 .75
. . 1                                         .    1
. 1 .
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from .base import Array, Range, require, require_range


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """y[rows[t]] += weights[t] * x[columns[t]] for each term t. ``rows`` ascends, and no weight is 0."""

    outputs: int
    inputs: int
    rows: Array
    columns: Array
    weights: Array

    @classmethod
    def of(cls, inputs: int, columns: Any, weights: Any = 1.0) -> "Table":
        """From the input that each output reads, or as (outputs, taps) from several and their weights."""
        columns, weights = np.broadcast_arrays(np.asarray(columns, np.int64), np.asarray(weights, float))
        rows, used = np.indices(columns.shape)[0], weights != 0
        return cls(len(columns), inputs, rows[used], columns[used], weights[used])

    @cached_property
    def transposed(self) -> "Table":
        """The adjoint: each input collects from the outputs that read it."""
        order = np.argsort(self.columns, kind="stable")
        return Table(self.inputs, self.outputs, self.columns[order], self.rows[order], self.weights[order])

    @property
    def starts(self) -> Array:
        """Row i has the terms ``starts[i]:starts[i + 1]``, as in the CSR format."""
        return np.searchsorted(self.rows, np.arange(self.outputs + 1))

    @property
    def selects(self) -> bool:
        """Whether every output is a copy of one input, or of none."""
        return bool(np.all(self.weights == 1) and np.all(np.diff(self.rows)))

    def reach(self, outputs: Range) -> Range:
        """The inputs that a range of outputs reads. If that is none, one stands in."""
        read = self.columns[slice(*np.searchsorted(self.rows, outputs))]
        return (int(read.min()), int(read.max()) + 1) if read.size else (0, 1)

    def part(self, outputs: Range) -> "Table":
        """The table that makes a range of outputs from its ``reach``."""
        (start, stop), (low, high) = outputs, self.reach(outputs)
        own = slice(*np.searchsorted(self.rows, outputs))
        return Table(
            stop - start, high - low, self.rows[own] - start, self.columns[own] - low, self.weights[own]
        )

    def kron(self, inner: "Table") -> "Table":
        """The table for this dim and the next, as one dim."""
        rows = np.add.outer(self.rows * inner.outputs, inner.rows).ravel()
        columns = np.add.outer(self.columns * inner.inputs, inner.columns).ravel()
        weights, order = np.outer(self.weights, inner.weights).ravel(), np.argsort(rows, kind="stable")
        sizes = self.outputs * inner.outputs, self.inputs * inner.inputs
        return Table(*sizes, rows[order], columns[order], weights[order])

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        return self.outputs, self.inputs, self.rows.tobytes(), self.columns.tobytes(), self.weights.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<{self.inputs} to {self.outputs}>"


def identity(size: int) -> Table:
    return Table.of(size, np.arange(size))


def taking(size: int, indices: Any) -> Table:
    """The entries at ``indices``. Negative ones count from the end."""
    indices = np.asarray(indices, np.int64).ravel()
    require_range("indices", indices, -size, size - 1)
    return Table.of(size, indices % max(size, 1))


def tiling(size: int, count: int) -> Table:
    """y[i] = x[i mod size]."""
    require(size or not count, f"there is nothing to repeat to {count} entries")
    return Table.of(size, np.arange(count) % max(size, 1))


PADDINGS = ("constant", "reflect", "edge", "wrap", "symmetric")


def padding(size: int, before: int, after: int, mode: Any = "constant") -> Table:
    """As ``np.pad``. A negative amount crops, and does so first."""
    require(mode in PADDINGS, f"mode must be one of {PADDINGS}, got {mode!r}")
    start, stop = max(-before, 0), size - max(-after, 0)
    require(start < stop + (mode == "constant"), f"padding {(before, after)} leaves none of {size} entries")
    kept, amounts = np.arange(start, stop), (max(before, 0), max(after, 0))
    return Table.of(size, np.pad(kept, amounts, mode), np.pad(np.ones(len(kept)), amounts, mode))


#: Where output ``i`` lies among the inputs, when those are stretched by the factor p / q. ONNX's names.
COORDINATES: dict[str, Callable[..., Array]] = {
    "asymmetric": lambda i, p, q, size, count: i * q / p,
    "half_pixel": lambda i, p, q, size, count: (i + 0.5) * q / p - 0.5,
    "pytorch_half_pixel": lambda i, p, q, size, count: (i + 0.5) * q / p - 0.5 if count > 1 else 0.0 * i,
    "tf_half_pixel_for_nn": lambda i, p, q, size, count: (i + 0.5) * q / p,
    "align_corners": lambda i, p, q, size, count: i * (size - 1) / max(count - 1, 1),
}
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def _cubic(distance: Array, a: float = -0.75) -> Array:
    """Keys' cubic convolution kernel, with the ``a`` of PyTorch, ONNX and OpenCV."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, a * (distance - 1) * (distance - 2) ** 2)


#: The taps around the input at or before a place, and a tap's weight by its distance from that place.
FILTERS: dict[str, tuple[Any, ...]] = {"linear": ((0, 1), lambda d: 1 - d), "cubic": ((-1, 0, 1, 2), _cubic)}
INTERPOLATIONS = ("nearest", *FILTERS, "area")


def resizing(
    size: int, count: int, mode: str, coordinates: str, rounding: str = "floor", scale: Fraction | None = None
) -> Table:
    """``count`` samples of ``size`` inputs, whose edges continue. ``scale`` is count / size unless given."""
    require(mode in INTERPOLATIONS, f"mode must be one of {INTERPOLATIONS}, got {mode!r}")
    require(coordinates in COORDINATES, f"coordinates must be one of {(*COORDINATES,)}, got {coordinates!r}")
    require(rounding in ROUNDINGS, f"rounding must be one of {(*ROUNDINGS,)}, got {rounding!r}")
    require(size and count, f"cannot resize {size} entries to {count}")
    i = np.arange(count)[:, None]
    if mode == "area":  # the mean of the inputs that an output overlaps
        start, stop = i * size // count, -(-(i + 1) * size // count)
        taps = start + np.arange((stop - start).max())
        return Table.of(size, taps, (taps < stop) / (stop - start))
    # One division of exact numbers, so that a place which should be whole is not just under it.
    places = COORDINATES[coordinates](i, *(scale or Fraction(count, size)).as_integer_ratio(), size, count)
    if mode == "nearest":
        return Table.of(size, ROUNDINGS[rounding](places).clip(0, size - 1))
    offsets, weight = FILTERS[mode]
    places = places.clip(0, size - 1) if mode == "linear" else places
    taps = np.floor(places) + offsets
    return Table.of(size, taps.clip(0, size - 1), weight(np.abs(taps - places)))
