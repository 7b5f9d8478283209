"""Small matrices in the cache, for a routine that copies, transposes and multiplies them as it goes."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...gemm.microkernel import NR, microkernel, row_tiles, tallest
from ...gemm.packing import transposed
from ...gemm.partition import runs
from ...jit import LANES
from ...jit.unrolled import Floats, Int, Sum, Vector, span
from ...jit.vectors import reinterpret

#: The weight of a term that must be left out of a product, even if its other factor is NaN.
HIDDEN = -0.0


class Matrix(NamedTuple):
    """Entry (i, j) is at ``start + i * down + j * across``."""

    start: Floats
    down: Any
    across: Any = 1

    def at(self, row: Any, column: Any = 0) -> Floats:
        return self.start + (row * self.down + column * self.across)

    def below(self, row: Any) -> "Matrix":
        return self._replace(start=self.at(row))

    @property
    def T(self) -> "Matrix":
        return Matrix(self.start, self.across, self.down)


def whole_vectors(size: int) -> int:
    return -(-size // LANES) * LANES


def pieces(size: int, width: int) -> Iterator[tuple[Int, int]]:
    """Loops over the start and the length of each piece of ``range(size)``."""
    for first, count, length in runs(size, width):
        for i in span(count):
            yield (i + first) * width, length


def copy(target: Matrix, source: Matrix, rows: Any, columns: int, factor: float = 1.0) -> Int:
    """target = factor * source. It returns whether all that is finite."""
    found = Sum(Vector.of(0, np.int32))
    for i in span(rows):
        for j, count in pieces(columns, LANES):
            value = source.at(i, j).load(count)
            target.at(i, j).store(value if factor == 1 else value * factor, count)
            found.total |= reinterpret(value - value, np.int32)  # which has no bit set, or is NaN
    return found.total.across(operator.or_).first() == 0


def clear(target: Matrix, rows: Any, columns: int) -> None:
    for i in span(rows):
        for j, count in pieces(columns, LANES):
            target.at(i, j).store(Vector.zero(), count)


def transpose(target: Matrix, source: Matrix, rows: int, columns: int, factor: Any = 1.0) -> None:
    """target = factor * source^T, where ``source`` has so many rows and columns, in whole vectors."""
    for i, _ in pieces(whole_vectors(rows), LANES):
        for j, _ in pieces(whole_vectors(columns), LANES):
            square = [source.at(i + row, j).load() * factor for row in range(LANES)]
            for row, vector in enumerate(transposed(square)):
                target.at(j + row, i).store(vector)


def multiply(
    c: Matrix, a: Matrix, b: Matrix, sizes: tuple[Any, Any, int], add: bool, meanwhile: Callable[[], None]
) -> None:
    """c = a b, or with ``add`` c += a b. ``sizes`` are the rows, the depth and the columns.

    The code of ``meanwhile`` goes before each tile.
    """
    rows, depth, columns = sizes

    def tile(top: Int, height: int, left: Int, lanes: range) -> None:
        lines, panel = Matrix(a.at(top), a.down, a.across), Matrix(b.at(0, left), b.down)
        entry_of_a = functools.cache(lambda i, k: (lines.at(0, k) + i * a.down).broadcast())
        sums = [[Sum(Vector.zero()) for _ in lanes] for _ in range(height)]
        microkernel(
            sums,
            depth,
            lambda i, _, k: entry_of_a(i, k),
            lambda k: [(panel.at(k) + lane).load() for lane in lanes],
        )
        corner = c.at(top, left)
        for i, row in enumerate(sums):
            for lane, total in zip(lanes, row):
                place = corner + (i * c.down + lane)
                place.store(total.total + place.load() if add else total.total)

    for left, width in pieces(whole_vectors(columns), NR):
        for top, height in row_tiles(rows, width // LANES):
            if height == tallest(width // LANES):
                meanwhile()
            tile(top, height, left, range(0, width, LANES))


def add_seen_terms(c: Matrix, a: Matrix, b: Matrix, sizes: tuple[Any, Any, int], hiding: str) -> None:
    """c += a b, slowly, without the terms in which the factor ``hiding``, "a" or "b", is ``HIDDEN``."""
    rows, depth, columns = sizes
    for i in span(rows):
        for k in span(depth):
            for j, _ in pieces(whole_vectors(columns), LANES):
                factors = {"a": a.at(i, k).broadcast(), "b": b.at(k, j).load()}
                hidden = reinterpret(factors[hiding], np.int32) == -(2**31)
                c.at(i, j).store(c.at(i, j).load() + (factors["a"] * factors["b"]).unless(hidden, 0))
