"""The forms that data may take: one batch or data set, a loader of batches, or each rank's own samples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..layers import Input, Network
from ..ops.base import require
from ..schedule.compile.request import read_batch, to_numpy
from ..schedule.runtime.stored import Stored, is_stored

Inputs = Mapping[str, Input]


@dataclass(frozen=True)
class LocalBatch:
    samples: Any


def local_batch(samples: Any) -> LocalBatch:
    """Marks a batch or a data set as this rank's own samples. The whole is all ranks', in rank order.

    Their numbers may differ, and may be 0. Every rank must then give one.
    """
    return samples if isinstance(samples, LocalBatch) else LocalBatch(samples)


def is_plain(data: Any) -> bool:
    """Whether it is only NumPy arrays in memory, which need no reading."""
    return all(type(x) is np.ndarray for x in (data.values() if type(data) is dict else [data]))


def is_loader(network: Network, inputs: Inputs, data: Any) -> bool:
    """Whether it yields batches. A list may hold batches, a lone input's samples, or an array an input."""
    if not isinstance(data, Sequence):
        return isinstance(data, Iterable) and not any(
            hasattr(data, x) for x in ("keys", "shape", "__array__")
        )
    depth, leaf = _first_leaf(data)
    if _has_keys(leaf) or isinstance(leaf, LocalBatch):
        return True
    extra = _extra_axes(data, inputs)
    if extra != 1 or len(inputs) > 1:
        return extra > 1
    one_each = isinstance(data, tuple) and len(data) == len(network.inputs)
    return depth > 1 or (all(_fits(x, *inputs.values()) for x in data) and not one_each)


def read_arrays(network: Network, inputs: Inputs, data: Any) -> dict[str, Any]:
    """An array for each of ``inputs``, batch axis first. Those that are stored stay unread."""
    if _has_keys(data):
        data = {name: data[name] for name in data.keys()}  # noqa: SIM118 (it may be no Mapping)
    elif isinstance(data, list | tuple) and (len(inputs) > 1 or _extra_axes(data, inputs) == 1):
        data = _by_position(network, inputs, data)
    if not isinstance(data, dict):
        return read_batch(network, inputs, Stored(data) if is_stored(data) else data)
    return read_batch(network, inputs, {name: Stored(x) if is_stored(x) else x for name, x in data.items()})


def copied(batch: Any) -> Any:
    """A loader may fill the same arrays again while its last batch is still in use."""
    if isinstance(batch, LocalBatch):
        return LocalBatch(copied(batch.samples))
    if _has_keys(batch):
        return {name: copied(batch[name]) for name in batch.keys()}  # noqa: SIM118
    if isinstance(batch, list | tuple):
        return list(map(copied, batch))
    x = to_numpy(batch)
    return x.copy() if hasattr(x, "flags") and not is_stored(x) else x


def _by_position(network: Network, inputs: Inputs, arrays: Sequence[Any]) -> dict[str, Any]:
    """An array for each of the model's inputs, or each one needed. Labels may follow a lone input."""
    known = list(network.inputs | dict(inputs))
    names = known if len(arrays) == len(known) else [name for name in known if name in inputs]
    lone = names == known[:1] and not any(_fits(x, inputs[names[0]]) for x in arrays[1:])
    require(
        lone or len(arrays) == len(names), f"expected a dict, or {names} in order, got {len(arrays)} items"
    )
    return dict(zip(names, arrays))


def _fits(x: Any, layer: Input) -> bool:
    """Whether it could be a batch of this input."""
    shape = getattr(x, "shape", ())
    dims = *shape[: layer.batch_axis], *shape[layer.batch_axis + 1 :]
    return len(shape) == len(layer.dims) + 1 and all(a in (None, b) for a, b in zip(layer.dims, dims))


def _has_keys(data: Any) -> bool:
    return hasattr(data, "keys") and not hasattr(data, "shape")


def _first_leaf(data: Any) -> tuple[int, Any]:
    depth = 0
    while isinstance(data, Sequence) and not isinstance(data, str | memoryview) and len(data):
        depth, data = depth + 1, data[0]
    return depth, data


def _extra_axes(data: Sequence[Any], inputs: Inputs) -> int:
    """How many levels of lists hold the first input's array. Lists of numbers are themselves an array."""
    depth, leaf = _first_leaf(data)
    axes = len(getattr(leaf, "shape", ()))
    return depth + axes - len(next(iter(inputs.values())).dims) - 1 if inputs and axes else 0
