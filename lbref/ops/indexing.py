"""Ops that pick entries, by a fixed table or by indices that are data. Each one's adjoint adds them back."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .axes import Signature, letters
from .base import Array, Range, Shape, array_axis, require, require_count, require_range
from .calls import CheckedOp, checked
from .tables import Table


@dataclass(frozen=True)
class Resample(CheckedOp):
    """Multiplies each dim of a sample by its table, or leaves it alone if that is None.

    Padding, tiling, strided slices, cropping and resizing differ only in their ``tables``. An output that
    reads no input gets ``value``.
    """

    tables: tuple[Table | None, ...]
    value: float = 0.0

    backward_needs = ()

    @checked
    def forward(self, x: Array) -> tuple[Array, None]:
        y = x.copy()
        for axis, table in self.along.items():
            terms = np.moveaxis(y, axis, -1)[..., table.columns] * table.weights.astype(x.dtype)
            y = np.zeros_like(terms, shape=(*terms.shape[:-1], table.outputs))
            np.add.at(y, (..., table.rows), terms)  # type: ignore[arg-type]
            y = np.moveaxis(y, -1, axis)
        for axis, table in self.along.items():
            np.moveaxis(y, axis, 0)[np.diff(table.starts) == 0] = self.value
        return y, None

    def backward(self, saved: None, dy: Array) -> tuple[Array]:
        return (self.adjoint.compute(dy)[0],)

    @property
    def along(self) -> dict[int, Table]:
        """The tables, by their axis in an array."""
        return {axis: table for axis, table in enumerate(self.tables, 1) if table}

    @property
    def adjoint(self) -> "Resample":
        return Resample(tuple(table and table.transposed for table in self.tables))

    @property
    def integer_inputs(self) -> tuple[str, ...] | None:  # type: ignore[override]
        """Integers stay integers, if entries are only copied."""
        copies = all(table.selects for table in self.along.values()) and float(self.value).is_integer()
        return None if copies else ()

    def declare_axes(self, x: Shape) -> Signature:
        own = letters(len(x))
        return Signature(f"{own} -> {own}", reads={own[axis]: table for axis, table in self.along.items()})

    def on_part(self, ranges: dict[str, Range]) -> "Resample":
        cut = [ranges.get(letter) for letter in letters(len(self.tables) + 1)[1:]]
        return replace(
            self, tables=tuple(t.part(own) if t and own else t for t, own in zip(self.tables, cut))
        )

    def output_shapes(self, x: Shape) -> tuple[Shape]:
        fits = len(x) == len(self.tables) + 1 and all(x[axis] == t.inputs for axis, t in self.along.items())
        require(fits, f"the tables {self.tables} do not fit the dims {x[1:]}")
        return ((x[0], *[table.outputs if table else size for table, size in zip(self.tables, x[1:])]),)


@dataclass(frozen=True)
class Arange(CheckedOp):
    """A tensor of ``shape`` in which each entry is ``start`` plus its index along the array's ``axis``."""

    shape: Shape
    axis: int
    start: int = 0

    differentiable = False

    @checked
    def forward(self) -> tuple[Array, None]:
        return np.broadcast_to(np.indices(self.shape, sparse=True)[self.axis], self.shape) + self.start, None

    def declare_axes(self) -> str:
        return f"-> {letters(len(self.shape))}"

    def on_part(self, ranges: dict[str, Range]) -> "Arange":
        box = [ranges.get(letter, (0, size)) for letter, size in zip(letters(len(self.shape)), self.shape)]
        return Arange(tuple(stop - start for start, stop in box), self.axis, self.start + box[self.axis][0])

    def output_shapes(self) -> tuple[Shape]:
        return (self.shape,)

    def output_dtypes(self, *dtypes: Any) -> np.dtype:
        return np.dtype(np.int64)


def _located(
    indices: Array, shape: Shape, axis: int, size: int, outside: str
) -> tuple[Array, tuple[Array, ...]]:
    """For an array of ``shape``: which of its entries have a valid index, and where those point."""
    indices = np.broadcast_to(indices, shape).astype(np.int64)
    valid = (indices < size) & (indices >= (0 if outside == "zero" else -size))
    places = list(np.nonzero(valid))
    places[axis] = indices[valid]
    return valid, tuple(places)


def gather(x: Array, indices: Array, axis: int, count: int, outside: str) -> Array:
    y = np.zeros_like(x, shape=(*x.shape[:axis], count, *x.shape[axis + 1 :]))
    valid, places = _located(indices, y.shape, axis, x.shape[axis], outside)
    y[valid] = x[places]
    return y


def scatter(x: Array, indices: Array, axis: int, size: int, outside: str) -> Array:
    y = np.zeros_like(x, shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]))
    valid, places = _located(indices, x.shape, axis, size, outside)
    np.add.at(y, places, x[valid])
    return y


class Indexed(CheckedOp):
    """``indices`` has as many axes as x, and one of size 1 broadcasts. A negative index counts from the end.

    With ``outside="zero"``, as in LBANN, a negative index or one past the end stands for no entry.
    """

    axis: int
    outside: str

    backward_needs = ("indices",)
    integer_inputs = None

    class Saved(NamedTuple):
        indices: Array
        size: int  # of x, along the axis

    def resized(self, x: Shape, indices: Shape, size: int) -> tuple[Shape]:
        """The shape of x with ``size`` entries along the axis."""
        require(self.outside in ("error", "zero"), f'outside must be "error" or "zero", got {self.outside!r}')
        axis = array_axis(self.axis, len(x))
        fits = len(x) == len(indices) and all(indices[i] in (1, x[i]) for i in range(len(x)) if i != axis)
        require(fits, f"indices of dims {indices[1:]} do not fit dims {x[1:]} beside axis {self.axis}")
        return ((*x[:axis], size, *x[axis + 1 :]),)

    def output_dtypes(self, *dtypes: np.dtype) -> np.dtype:
        if dtypes[1].kind == "f":
            raise TypeError(f"indices must hold integers, got {dtypes[1]}")
        return dtypes[0]

    def check_indices(self, indices: Array, size: int) -> None:
        self.output_dtypes(indices.dtype, indices.dtype)
        if self.outside == "error":
            require_range("indices", indices, -size, size - 1)


@dataclass(frozen=True)
class Gather(Indexed):
    """y[n, ..., k, ...] = x[n, ..., indices[n, ..., k, ...], ...], as ``np.take_along_axis``."""

    axis: int = 0
    outside: str = "error"

    @checked
    def forward(self, x: Array, indices: Array) -> tuple[Array, Indexed.Saved]:
        axis = array_axis(self.axis, x.ndim)
        return gather(x, indices, axis, indices.shape[axis], self.outside), self.Saved(indices, x.shape[axis])

    def backward(self, saved: Indexed.Saved, dy: Array) -> tuple[Array, None]:
        return scatter(dy, saved.indices, array_axis(self.axis, dy.ndim), saved.size, self.outside), None

    def declare_axes(self, x: Shape, indices: Shape) -> Signature:
        own = letters(len(x))
        source = own.replace(own[array_axis(self.axis, len(x))], "S")
        return Signature(f"{source}, {own} -> {own}", whole="S")

    def output_shapes(self, x: Shape, indices: Shape) -> tuple[Shape]:
        return self.resized(x, indices, (indices + x[len(indices) :])[array_axis(self.axis, len(x))])

    def check_values(self, x: Any, indices: Array) -> None:
        self.check_indices(indices, x.shape[array_axis(self.axis, len(x.shape))])


@dataclass(frozen=True)
class Scatter(Indexed):
    """The adjoint of ``Gather``: each entry of x is added at its index, among ``size`` zeros."""

    size: int
    axis: int = 0
    outside: str = "error"

    @checked
    def forward(self, x: Array, indices: Array) -> tuple[Array, Indexed.Saved]:
        axis = array_axis(self.axis, x.ndim)
        return scatter(x, indices, axis, self.size, self.outside), self.Saved(indices, x.shape[axis])

    def backward(self, saved: Indexed.Saved, dy: Array) -> tuple[Array, None]:
        return gather(dy, saved.indices, array_axis(self.axis, dy.ndim), saved.size, self.outside), None

    def declare_axes(self, x: Shape, indices: Shape) -> Signature:
        own = letters(len(x))
        target = own.replace(own[array_axis(self.axis, len(x))], "S")
        return Signature(f"{own}, {own} -> {target}", whole="S")

    def output_shapes(self, x: Shape, indices: Shape) -> tuple[Shape]:
        y, axis = self.resized(x, indices, require_count("size", self.size)), array_axis(self.axis, len(x))
        require(indices[axis] == x[axis], f"{x[axis]} entries need as many indices, got {indices[axis]}")
        return y

    def check_values(self, x: Any, indices: Array) -> None:
        self.check_indices(indices, self.size)


@dataclass(frozen=True)
class TopK(CheckedOp):
    """The indices of the ``k`` highest entries along one dim, highest first. A tie goes to the lower index.

    NaN ranks above every number, as in ``np.argmax``.
    """

    k: int
    axis: int = 0

    differentiable = False

    @checked
    def forward(self, x: Array) -> tuple[Array, None]:
        axis = array_axis(self.axis, x.ndim)
        return np.lexsort([-x, ~np.isnan(x)], axis).take(np.arange(self.k), axis), None

    def declare_axes(self, x: Shape) -> Signature:
        own = letters(len(x))
        ranked = own[array_axis(self.axis, len(x))]
        return Signature(f"{own} -> {own.replace(ranked, 'K')}", whole=ranked + "K", sizes={"K": self.k})

    def output_shapes(self, x: Shape) -> tuple[Shape]:
        axis = array_axis(self.axis, len(x))
        require(require_count("k", self.k) <= x[axis], f"k={self.k} is more than the {x[axis]} entries")
        return ((*x[:axis], self.k, *x[axis + 1 :]),)

    def output_dtypes(self, *dtypes: np.dtype) -> np.dtype:
        return np.dtype(np.int64)
