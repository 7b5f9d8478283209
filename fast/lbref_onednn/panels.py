"""Cuts a matrix into panels: a few columns wide, and contiguous from top to bottom, as a tile reads them."""

from collections.abc import Iterator
from typing import Any

from lbref.ops import Array

from .simd import LANES
from .transpose import transposed
from .unrolled import Floats, Int, Step, routine, span


def split(columns: int, width: int, *arrays: Any) -> Iterator[tuple[Any, ...]]:
    """The whole panels, then the narrow last one: their numbers, and each array as (panel, ..., column)."""
    whole, rest = divmod(columns, width)
    for first, count, size in (0, whole, width), (whole, 1, rest):
        if count and size:
            yield slice(first, first + count), *[_panels(a, first * width, count, size) for a in arrays]


def _panels(array: Any, start: int, count: int, size: int) -> Any:
    if array is None:
        return None
    parts, axis = (
        array[..., start : start + count * size].reshape(*array.shape[:-1], count, size),
        array.ndim - 1,
    )
    return parts.transpose(axis, *range(axis), axis + 1)


def cut(panels: Array, matrix: Array) -> Iterator[Step]:
    """Fill ``panels[p, k, j]`` from ``matrix[k, p * width + j]``, whose rows or columns are contiguous.

    Unless the width is in whole vectors, each panel needs room for a vector after its last row.
    """
    (depth, columns), width = matrix.shape, panels.shape[2]
    for numbers, source in split(columns, width, matrix):
        target, size = panels[numbers], source.shape[2]
        steps = target.strides[0] // 4, len(target), *[stride // 4 for stride in source.strides]
        if size == 1 or matrix.strides[1] == 4:
            yield _cut_rows(target, source, *steps, depth, width=width, size=size)
            continue
        whole, rest = divmod(depth, LANES)
        for top, squares, rows in (0, whole, LANES), (whole * LANES, 1, rest):
            if squares and rows:
                arrays = target[:, top:], source[:, top:]
                yield _cut_columns(*arrays, *steps, squares, width=width, size=size, rows=rows)


@routine
def _cut_rows(
    target: Floats,
    source: Floats,
    pitch: Int,
    panels: Int,
    panel_step: Int,
    row_step: Int,
    column_step: Int,
    depth: Int,
    *,
    width: int,
    size: int,
) -> None:
    for k in span(depth):
        for p in span(panels):
            for lane in range(0, size, LANES):
                entries = source + k * row_step + p * panel_step + lane
                (entries + 8 * row_step).prefetch()
                (target + p * pitch + k * width + lane).store(entries.load(size - lane))


@routine
def _cut_columns(
    target: Floats,
    source: Floats,
    pitch: Int,
    panels: Int,
    panel_step: Int,
    row_step: Int,
    column_step: Int,
    squares: Int,
    *,
    width: int,
    size: int,
    rows: int,
) -> None:
    for p in span(panels):
        for lane in range(0, size, LANES):
            columns = [
                source + p * panel_step + j * column_step for j in range(lane, min(lane + LANES, size))
            ]
            for k in span(squares):
                square = [(column + k * LANES).load(rows) for column in columns]
                for column in columns:
                    (column + k * LANES + LANES * column_step).prefetch()
                for i, row in enumerate(transposed(square)[:rows]):
                    (target + p * pitch + (k * LANES + i) * width + lane).store(row)
