"""Reading on several ranks: each reads only its own part, and an error on one is raised on all."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..backend import Recent
from ..ops import Array, Shape
from ..ops.base import require
from ..ops.boxes import block, region, whole
from ..parallel.agreement import digest, mismatch
from ..parallel.data import Local, Rows, Share, exchange
from ..ranks.comm import Communicator
from ..schedule import Engine, Request
from ..schedule.compile.request import sample_count
from ..schedule.runtime.stored import Stored
from .forms import LocalBatch
from .reader import END, Arrays, Job, Reader

#: Every rank gets the whole of an integer input with so few entries in a batch, and can check all its values.
FEW = 1 << 20


class Offer(NamedTuple):
    """What a rank tells the others about the data that it was given."""

    form: str  # "whole", "local", or "no more"
    samples: int
    dims: tuple[Shape, ...]
    #: The origin of each stored array.
    stored: dict[str, Any]


class Dealer(Reader):
    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        super().__init__(engine, requests)
        self.comm: Communicator = engine.placement.comm  # type: ignore[attr-defined]
        self._known = Recent(4)

    def together(self, job: Job) -> Any:
        """The result of ``job``, if it has succeeded on every rank."""
        result = failure = None
        try:
            result = job()
        except Exception as error:
            failure = error
        if not self.engine.placement.totals([failure is not None])[0]:
            return result
        errors = self.comm.share(b"" if failure is None else _portable(failure))
        if failure is None:
            rank = next(rank for rank, error in enumerate(errors) if error)
            failure = pickle.loads(errors[rank])
            failure.add_note(f"Rank {rank} raised this while it read its data.")
        raise failure

    def open(self, get: Job) -> Arrays | None:
        def offer() -> tuple[Arrays, Offer]:
            data = get()
            if data is END:
                return {}, Offer("no more", 0, (), {})
            arrays = self.arrays(data)
            stored = {name: x.origin() for name, x in arrays.items() if isinstance(x, Stored)}
            form = "local" if isinstance(data, LocalBatch) else "whole"
            return arrays, Offer(
                form, sample_count(arrays), tuple(x.shape[1:] for x in arrays.values()), stored
            )

        self.engine.placement.agree("reading a loader, a file or a local_batch", {}, self.engine.state)
        arrays, mine = self.together(offer)
        offers = self.comm.share(mine)
        forms = {offer.form for offer in offers}
        if forms == {"no more"}:
            return None
        if "whole" not in forms:  # a rank whose loader has ended adds no samples
            counts = [offer.samples for offer in offers]
            positions = sum(counts[: self.comm.rank]) + np.arange(mine.samples)
            dims = next((offer.dims for offer in offers if offer.samples), None) or max(
                x.dims for x in offers
            )
            own = arrays if mine.samples else {x: np.empty((0, *d)) for x, d in zip(self.inputs, dims)}
            if any(offer.samples and offer.dims != dims for offer in offers):
                raise mismatch(self.comm, {"samples": {name: x.shape[1:] for name, x in own.items()}})
            return {name: Rows.of(x, positions, sum(counts)) for name, x in own.items()}
        if len({(*offer[:3], *offer.stored) for offer in offers}) > 1:
            facts = {
                "data": f"{mine.form}, with {mine.samples} samples of {mine.dims}",
                "read from files": list(mine.stored),
            }
            raise mismatch(self.comm, {"batch": facts})
        for name in mine.stored:
            if any(offer.stored[name] != mine.stored[name] for offer in offers):
                self._require_copies(name, arrays[name])
        return arrays

    def _require_copies(self, name: str, x: Stored) -> None:
        """The ranks have other files, which may be copies. Only now are a few values read to be compared."""
        samples = np.unique(np.linspace(0, x.shape[0] - 1, min(x.shape[0], 16), dtype=int))
        middle = [slice(max(size // 2 - 8, 0), size // 2 + 8) for size in x.shape[1:]]
        own = self.together(lambda: digest(x[samples, *middle]))
        if len(set(self.comm.share(own))) > 1:
            raise mismatch(self.comm, {"batch": {name: f"{own} in {x.origin()[0]}"}})

    def check(self, arrays: Arrays) -> None:
        if not any(isinstance(x, Rows) for x in arrays.values()):
            super().check(arrays)

    def rows(self, x: Any, samples: Array | slice) -> Any:
        # All of a batch's labels are checked, so of the arrays in memory only real ones are copied in part.
        lazily = not isinstance(samples, slice) and not hasattr(x, "rows") and x.dtype.kind == "f"
        return super().rows(Stored(x) if lazily else x, samples)

    def plan(self, batch: Arrays, augment: Callable[..., Arrays] | None = None) -> Job:
        count = sample_count(batch)
        if dealt := next((x for x in batch.values() if isinstance(x, Rows)), None):
            positions, own = dealt.share.positions, {name: x.values for name, x in batch.items()}
        elif augment:  # it needs whole samples, so each rank takes some, and they are exchanged afterwards
            require(not any(isinstance(x, Local) for x in batch.values()), "augment cannot take an lb.Local")
            positions = np.arange(*block(count, self.comm.size, self.comm.rank))
            own = {name: Reader.rows(self, x, positions) for name, x in batch.items()}
        else:
            return self._own_boxes(batch)

        def job() -> Arrays:
            arrays = {name: np.asarray(x) for name, x in own.items()}
            arrays = augment(arrays, positions) if augment else arrays
            return {name: Rows.of(x, positions, count) for name, x in arrays.items()}

        return job

    def _own_boxes(self, batch: Arrays) -> Job:
        stored = {name: x for name, x in batch.items() if isinstance(x, Stored)}
        needs = self._needs({name: x.shape for name, x in batch.items()}) if stored else {}

        def read(x: Stored, share: Share) -> Rows:
            return Rows(x[share.positions, *region(share.box)], share, x.shape, placed=True)

        return lambda: batch | {name: read(x, needs[name][self.comm.rank]) for name, x in stored.items()}

    def deliver(self, job: Job) -> Arrays:
        batch = self.together(job)
        parts = {name: x for name, x in batch.items() if isinstance(x, Rows)}
        labels = {name for name in parts if self.inputs[name].integer}
        moving = {
            name: (x.share, x.shape, x.dtype)
            for name, x in parts.items()
            if not x.placed or (name in labels and prod(x.shape) <= FEW)
        }
        if moving:
            batch |= self._exchanged(batch, self.comm.share(moving))
        if any(prod(batch[name].shape) > FEW for name in labels):
            self.together(lambda: Reader.check(self, batch))
        return batch

    def _exchanged(self, batch: Arrays, facts: list[dict[str, Any]]) -> Arrays:
        """``facts`` has every rank's share, shape and dtype of the inputs that must move."""
        held, moved = {name: [own[name] for own in facts] for name in facts[0]}, {}
        shapes = {name: _shape(name, held[name]) if name in held else x.shape for name, x in batch.items()}
        needs = dict(self._needs(shapes))
        for name, pieces in held.items():
            shape, integer = shapes[name], self.inputs[name].integer
            if integer and prod(shape) <= FEW:
                needs[name] = [Share(np.arange(shape[0]), whole(shape[1:]))] * self.comm.size
            dtypes = [dtype for share, _, dtype in pieces if len(share.positions)]
            dtype = np.dtype(np.int64) if integer else np.result_type(*dtypes or [np.float32])
            shares = [share for share, _, _ in pieces]
            moved[name] = exchange(self.comm, batch[name].values, shares, needs[name], shape, dtype)
        return moved

    def moved(self, batch: Mapping[str, Any]) -> Arrays:
        loose = {name: Rows(x.values, x.share, x.shape) for name, x in batch.items() if isinstance(x, Rows)}
        return self.deliver(lambda: {**batch, **loose})

    def _needs(self, shapes: dict[str, Shape]) -> dict[str, list[Share]]:
        """What each rank reads of each input, in all its micro-batches."""
        return self._known.find(tuple(shapes.items()), lambda: self._shares(shapes))

    def _shares(self, shapes: dict[str, Shape]) -> dict[str, list[Share]]:
        engine, parts = self.engine, {name: list[Any]() for name in shapes}
        for request in self.requests:
            with engine.state.lock:
                graphs = engine.schedule(
                    request, {x: shapes[x] for x in engine.inputs(request)}
                ).micro_batches
            parts |= {x: [(first, g.inputs[x].partition) for first, g in graphs] for x in graphs[0][1].inputs}
        ranks = range(self.comm.size)
        return {name: [Share.of(own, rank, shapes[name]) for rank in ranks] for name, own in parts.items()}


def _shape(name: str, pieces: list[Any]) -> Shape:
    """That of the whole batch. A rank without samples has no say in it."""
    shapes = {rank: shape for rank, (share, shape, _) in enumerate(pieces) if len(share.positions)}
    dims = {rank: shape[1:] for rank, shape in shapes.items()}
    require(len(set(dims.values())) <= 1, f"{name}: all ranks' samples must have one shape, got {dims}")
    return next(iter(shapes.values()), pieces[0][1])


def _portable(error: Exception) -> bytes:
    """For the other ranks to raise: the error itself if it survives pickling, or else its text."""
    try:
        pickle.loads(data := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(repr(error)))
    return data
