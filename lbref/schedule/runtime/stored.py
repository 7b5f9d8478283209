"""Arrays that are read only in part: HDF5 data sets, zarr arrays, memory maps and their like."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ops import Array


def is_stored(x: Any) -> bool:
    """Whether it has a shape, a dtype and slicing, and is not known to be in memory."""
    if isinstance(x, np.ndarray):
        return isinstance(x, np.memmap) and x.filename is not None and x.ndim > 0
    in_memory = any(hasattr(x, name) for name in ("strides", "__dlpack__", "iloc"))
    return (
        not in_memory and hasattr(x, "dtype") and hasattr(x, "__getitem__") and bool(getattr(x, "shape", ()))
    )


class Stored:
    """``source.transpose(axes)[samples]``, of which nothing is read until a box is asked for."""

    strides = ()  # a model takes anything that has strides for an array, and does not convert it

    def __init__(self, source: Any, axes: Sequence[int] = (), samples: Array | None = None) -> None:
        self.source, self.dtype, self.ndim = source, np.dtype(source.dtype), len(source.shape)
        self.axes, self.samples = tuple(axes or range(self.ndim)), samples
        count, *dims = (int(source.shape[axis]) for axis in self.axes)
        self.shape = (count if samples is None else len(samples), *dims)

    def transpose(self, axes: Sequence[int]) -> "Stored":
        return Stored(self.source, [self.axes[axis] for axis in axes])

    def rows(self, samples: Array | slice) -> "Stored":
        chosen = np.arange(*samples.indices(self.shape[0])) if isinstance(samples, slice) else samples
        return Stored(self.source, self.axes, chosen if self.samples is None else self.samples[chosen])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self[:]

    def __getitem__(self, index: Any) -> Any:
        """A new array. ``index`` is a slice or some numbers for the samples, then slices."""
        first, *rest = [item for item in (index if isinstance(index, tuple) else [index]) if item is not ...]
        samples: Any = self.rows(first).samples
        rest += [slice(None)] * (self.ndim - 1 - len(rest))
        box = [slice(*item.indices(n)[:2]) for item, n in zip(rest, self.shape[1:])]
        shape = (len(samples), *[item.stop - item.start for item in box])
        if 0 in shape:
            return np.empty(shape, self.dtype)
        if hasattr(self.source, "strides"):
            return self._read(self.source, samples, box)
        if hasattr(type(self.source), "oindex"):  # zarr, which then decodes each chunk once
            return np.asarray(self._read(self.source.oindex, samples, box))
        # Slices are all that the others promise. HDF5 reads them faster than lists, too.
        order = np.argsort(samples)
        runs = np.split(order, np.flatnonzero(np.diff(samples[order]) != 1) + 1)
        result = np.empty(shape, self.dtype)
        for run in runs:
            start = int(samples[run[0]])
            result[run] = self._read(self.source, slice(start, start + len(run)), box)
        return result

    def _read(self, source: Any, samples: Any, box: list[slice]) -> Any:
        index = [item for _, item in sorted(zip(self.axes, [samples, *box]))]
        while len(index) > self.axes[0] + 1 and index[-1] == slice(0, self.source.shape[len(index) - 1]):
            index.pop()
        return np.transpose(source[tuple(index) if index[1:] else index[0]], self.axes)

    def origin(self) -> tuple[Any, ...]:
        """Where the values are, as far as the source says. Nothing is read."""
        source = root = self.source
        if isinstance(source, np.memmap):
            while isinstance(root.base, np.ndarray):
                root = root.base
            start = source.offset + source.ctypes.data - root.ctypes.data
            return str(source.filename), start, source.strides
        file = getattr(getattr(source, "file", None), "filename", None) or getattr(source, "store_path", "")
        return str(file), str(getattr(source, "name", ""))
