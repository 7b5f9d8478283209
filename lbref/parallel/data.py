"""Arrays of which a rank touches only its own box."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ops import Array, Shape
from ..ops.base import require
from .partition import Box, extent, intersect, region, relative, whole


class Local:
    """Stands in for an array of ``shape`` of which this rank has only ``values``, the part at ``box``.

    ``box`` is a slice for each axis. ``model.box(name, shape)`` says which one the rank needs.
    """

    strides = ()  # a model takes anything that has strides for an array, and does not convert it

    def __init__(self, values: Any, box: Sequence[slice], shape: Shape) -> None:
        self.values, self.shape = np.asarray(values), tuple(map(int, shape))
        self.dtype, self.ndim = self.values.dtype, len(self.shape)
        self.box = self._box(box)
        size = extent(self.box)
        require(
            self.values.shape == size, f"the box has shape {size}, but its values have {self.values.shape}"
        )

    def _box(self, index: Any) -> Box:
        slices = [item for item in (index if isinstance(index, tuple | list) else [index]) if item is not ...]
        plain = all(isinstance(item, slice) and item.step in (None, 1) for item in slices)
        require(plain and len(slices) <= self.ndim, f"a box is a slice for each of {self.shape}, got {index}")
        return (
            *[item.indices(n)[:2] for item, n in zip(slices, self.shape)],
            *whole(self.shape)[len(slices) :],
        )

    def __getitem__(self, index: Any) -> Array:
        box = self._box(index)
        if 0 in extent(box):
            return np.empty(extent(box), self.dtype)
        require(intersect(box, self.box) == box, f"this rank needs the box {box}, but was given {self.box}")
        return self.values[region(relative(box, self.box))]

    def rows(self, samples: Array | slice) -> "Local":
        require(
            self.box[0] == (0, self.shape[0]), "to be cut into batches, a rank's box must span all samples"
        )
        values = self.values[samples]
        return Local(values, (slice(None), *region(self.box[1:])), (len(values), *self.shape[1:]))

    def transpose(self, axes: Sequence[int]) -> "Local":
        box, shape = ([items[axis] for axis in axes] for items in (self.box, self.shape))
        return Local(self.values.transpose(axes), region(tuple(box)), tuple(shape))  # type: ignore[arg-type]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """For the checks on labels. 0 passes them all, and zeros take no memory until they are written."""
        if self.dtype.kind == "f":
            return self[...]
        array = np.zeros(self.shape, self.dtype)
        array[region(self.box)] = self.values
        return array


class Shuffled:
    """``data[samples]``, put off until a rank asks for its box. Of a memory map, only that is read."""

    def __init__(self, data: Any, samples: Array) -> None:
        self.data, self.samples, self.shape = data, samples, (len(samples), *data.shape[1:])

    def __getitem__(self, box: tuple) -> Any:
        return self.data[self.samples[box[0]], *box[1:]]
