"""Boxes: the parts into which ranks and micro-batches cut a tensor."""

from math import prod

from .base import Range, Shape

Box = tuple[Range, ...]  # a range along each axis


def block(length: int, pieces: int, index: int) -> Range:
    """One of ``pieces`` contiguous blocks. As in LBANN, the first ``length % pieces`` get one entry more."""
    size, longer = divmod(length, pieces)
    return index * size + min(index, longer), (index + 1) * size + min(index + 1, longer)


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def volume(box: Box | None) -> int:
    return 0 if box is None else prod(extent(box))


def intersect(a: Box | None, b: Box | None) -> Box | None:
    if a is None or b is None:
        return None
    common = []
    for (i, m), (j, n) in zip(a, b):
        if not (i < m and j < n and i < n and j < m):
            return None
        common.append((max(i, j), min(m, n)))
    return tuple(common)


def relative(box: Box, to: Box) -> Box:
    """``box``, counted from the corner of the box ``to``."""
    return tuple((start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, to))


def shift(box: Box, axis: int, by: int) -> Box:
    return (*box[:axis], (box[axis][0] + by, box[axis][1] + by), *box[axis + 1 :])


def region(box: Box) -> tuple:
    """The index that views ``box`` in an array, even in one without axes."""
    return (*[slice(*bounds) for bounds in box], ...)
