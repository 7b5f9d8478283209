"""Arrays of which a rank touches only its own box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ops import Array, Shape
from ..ops.base import require
from ..ops.boxes import Box, extent, intersect, region, relative, shift, whole
from ..ranks.comm import Communicator
from ..schedule.runtime.stored import Stored
from .partition import Partition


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


class Share(NamedTuple):
    """Some samples of a batch, by rising position, and of each the part at ``box``."""

    positions: Array
    box: Box

    @classmethod
    def of(cls, parts: Sequence[tuple[int, Partition]], rank: int, shape: Shape) -> "Share":
        """What ``rank`` holds of micro-batches, each given by its first sample and its partition."""
        boxes = [shift(box, 0, first) for first, partition in parts if extent(box := partition.box(rank))[0]]
        positions = np.concatenate([np.arange(0), *[np.arange(*box[0]) for box in boxes]])
        return cls(positions, boxes[0][1:] if boxes else whole(shape[1:]))


class Rows:
    """Stands in for a batch of ``shape`` of which this rank has only ``values``, the part at ``share``.

    It is ``placed`` if that is the part that the rank needs.
    """

    strides = ()

    def __init__(self, values: Any, share: Share, shape: Shape, placed: bool = False) -> None:
        self.values, self.share, self.shape, self.dtype, self.placed = (
            values,
            share,
            shape,
            values.dtype,
            placed,
        )

    @classmethod
    def of(cls, values: Any, positions: Array, count: int) -> "Rows":
        """Whole samples, of a batch that has ``count``."""
        return cls(values, Share(positions, whole(values.shape[1:])), (count, *values.shape[1:]))

    def rows(self, samples: Array | slice) -> "Rows":
        """For a data set, of which a rank has consecutive samples."""
        chosen = np.arange(*samples.indices(self.shape[0])) if isinstance(samples, slice) else samples
        indices = chosen - self.share.positions[:1].sum()
        (own,) = np.nonzero((indices >= 0) & (indices < len(self.share.positions)))
        cut = self.values.rows if isinstance(self.values, Stored) else self.values.__getitem__
        return Rows.of(cut(indices[own]), own, len(chosen))

    def __getitem__(self, index: tuple) -> Array:
        samples, *box = ((item.start, item.stop) for item in index if item is not ...)
        if 0 in extent((samples, *box)):
            return np.empty(extent((samples, *box)), self.dtype)
        start, stop = np.searchsorted(self.share.positions, samples)
        held = stop - start == samples[1] - samples[0] and intersect(tuple(box), self.share.box) == tuple(box)
        require(held, f"this rank needs the box {(samples, *box)}, but has {self.share}")
        return self.values[start:stop, *region(relative(tuple(box), self.share.box))]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """For the checks on labels, as for ``Local``."""
        array = np.zeros(self.shape, self.dtype)
        array[self.share.positions, *region(self.share.box)] = self.values
        return array


def exchange(
    comm: Communicator,
    values: Array,
    held: Sequence[Share],
    needed: Sequence[Share],
    shape: Shape,
    dtype: Any,
) -> Rows:
    """Each rank has ``values`` for its share in ``held``, and gets its share in ``needed``."""

    def common(source: int, dest: int) -> tuple[tuple, tuple] | None:
        """Where the entries that go from one to the other are, in the arrays of each."""
        have, want = held[source], needed[dest]
        _, here, there = np.intersect1d(have.positions, want.positions, True, return_indices=True)
        box = intersect(have.box, want.box)
        if box is None or not len(here):
            return None
        return (here, *region(relative(box, have.box))), (there, *region(relative(box, want.box)))

    routes = [common(comm.rank, dest) for dest in range(comm.size)]
    pieces = [values[route[0]].astype(dtype, copy=False) if route else np.empty(0, dtype) for route in routes]
    mine = needed[comm.rank]
    result = np.zeros((len(mine.positions), *extent(mine.box)), dtype)
    for source, piece in enumerate(comm.alltoall(pieces)):
        if route := common(source, comm.rank):
            result[route[1]] = piece
    return Rows(result, mine, shape, placed=True)
