"""From data to batches in memory. ``plan`` gives a job that any thread may do, and ``deliver`` ends it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..ops import Array
from ..ops.base import require
from ..schedule import Engine, Request
from ..schedule.compile.request import as_array, check_shapes, sample_count
from ..schedule.runtime.stored import Stored
from .forms import Inputs, LocalBatch, read_arrays

Arrays = dict[str, Any]
Job = Callable[[], Any]
#: What a loader's job gives after the last batch.
END = object()


class Reader:
    """For a model in one process. ``requests`` are all that the data will be used for."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self.engine, self.requests = engine, requests
        self.inputs = {name: x for request in requests for name, x in engine.inputs(request).items()}

    def open(self, get: Job) -> Arrays | None:
        """The arrays of the batch or the data set that ``get`` returns. Stored ones are still unread."""
        data = get()
        return None if data is END else self.arrays(data)

    def arrays(self, data: Any) -> Arrays:
        arrays = read_arrays(
            self.engine.network, self.inputs, data.samples if isinstance(data, LocalBatch) else data
        )
        if len({x.shape[:1] for x in arrays.values()}) > 1:
            check_shapes(self.inputs, {name: x.shape for name, x in arrays.items()})  # for its message
        return arrays

    def check(self, arrays: Arrays) -> None:
        """Refuse a data set now for its shapes, and for its labels and indices if they are in memory."""
        unread = any(isinstance(x, Stored) and self.inputs[name].integer for name, x in arrays.items())
        for request in self.requests:
            own = {name: arrays[name] for name in self.engine.inputs(request)}
            self.engine.value_checks(request, own) if unread else self.engine.check(request, own)

    def rows(self, x: Any, samples: Array | slice) -> Any:
        return x.rows(samples) if hasattr(x, "rows") else x[samples]

    def plan(self, batch: Arrays, augment: Callable[..., Arrays] | None = None) -> Job:
        def job() -> Arrays:
            arrays = {name: x[:] if isinstance(x, Stored) else x for name, x in batch.items()}
            return augment(arrays, range(sample_count(arrays))) if augment else arrays

        return job

    def deliver(self, job: Job) -> Arrays:
        return job()

    def moved(self, batch: Mapping[str, Any]) -> Arrays:
        """A batch that was delivered for another request, for which the ranks may need other parts."""
        return dict(batch)


def augmented(
    hook: Callable[..., Any], inputs: Inputs, seed: Sequence[int], first: int, arrays: Arrays, positions: Any
) -> Arrays:
    """``arrays`` holds the samples at these ``positions`` of a batch that begins at the epoch's ``first``."""
    samples = []
    for i, position in enumerate(positions):
        sample = {name: x[i, ...].copy() for name, x in arrays.items()}
        changed = hook(sample, np.random.default_rng([*seed, 1 + first + position]))
        if not (isinstance(changed, Mapping) and changed.keys() <= inputs.keys()):
            got = list(changed) if isinstance(changed, Mapping) else type(changed).__name__
            raise TypeError(f"augment must return a dict with some of the keys {list(inputs)}, got {got}")
        samples.append({name: as_array(name, x) for name, x in (sample | dict(changed)).items()})
    if not samples:
        return arrays
    for name in inputs:
        shapes = {sample[name].shape for sample in samples}
        require(len(shapes) == 1, f"{name}: augment must give a batch's samples one shape, got {shapes}")
    stacked = {name: np.stack([sample[name] for sample in samples]) for name in inputs}
    return {name: as_array(name, x, inputs[name].integer) for name, x in stacked.items()}
