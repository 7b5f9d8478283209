"""Passes over a data set or a loader. A second thread reads the next batch while this one is used."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import repeat
from operator import length_hint
from time import perf_counter
from typing import Any

import numpy as np

from ..ops.base import require, require_count
from ..schedule import Engine, Request
from ..schedule.compile.request import sample_count
from .forms import copied, is_loader, is_plain
from .reader import END, Arrays, Job, Reader, augmented

#: Batches that are read in fewer seconds are read between the steps. A thread would cost more than that,
#: since it takes a core from the kernels' threads, and they need a few milliseconds to get it back.
QUICK = 0.003


def reader(engine: Engine, requests: Sequence[Request]) -> Reader:
    if engine.placement.size == 1:
        return Reader(engine, requests)
    from .dealer import Dealer

    return Dealer(engine, requests)


def read_now(engine: Engine, request: Request, batch: Any) -> Arrays:
    """One batch in any form. Every rank must call it."""
    if is_plain(batch):
        return engine.read(request, batch)
    source = reader(engine, [request])
    arrays: Any = source.open(lambda: batch)
    return source.deliver(source.plan(arrays))


class ReadAhead:
    """Does ``jobs`` in turn: in a ``thread`` from when they are started, or else when they are taken."""

    def __init__(self, jobs: Iterator[Job], thread: bool) -> None:
        self.jobs, self.pool = jobs, ThreadPoolExecutor(1, "lbref reader") if thread else None
        self.started: Future[Any] | None = None
        #: Those that the last job took.
        self.seconds = 0.0

    def start(self) -> None:
        if self.pool and not self.started and self.seconds > QUICK:
            self.started = self.pool.submit(self._timed, next(self.jobs))

    def take(self) -> Any:
        if not self.started:
            return self._timed(next(self.jobs))
        wait([self.started])  # an interrupt here leaves the batch to be taken later
        done, self.started = self.started, None
        return done.result()

    def _timed(self, job: Job) -> Any:
        start, result = perf_counter(), job()
        self.seconds = perf_counter() - start
        return result

    def settle(self) -> None:
        wait([self.started] if self.started else [])


class Batches:
    """``data`` for these ``requests``. A data set is checked now, and a loader batch by batch."""

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[Request],
        data: Any,
        size: int,
        prefetch: bool = True,
        shuffle: bool = False,
        augment: Callable[..., Any] | None = None,
    ) -> None:
        self.engine, self.reader, self.data = engine, reader(engine, requests), data
        self.size, self.prefetch = require_count("batch_size", size), prefetch
        self.shuffle, self.augment = shuffle, augment
        #: Those of a data set. A loader has none.
        self.arrays: Any = None
        self.plain = is_plain(data)
        if not is_loader(engine.network, self.reader.inputs, data):
            self.arrays = self.reader.arrays(data) if self.plain else self.reader.open(lambda: data)
            if not augment:  # which may change the shapes and the labels
                self.reader.check(self.arrays)

    def steps(self) -> int:
        """The batches in a pass, or 0 if a loader does not say."""
        return length_hint(self.data) if self.arrays is None else -(-sample_count(self.arrays) // self.size)

    def each(self, use: Callable[[Arrays], Any]) -> None:
        """One pass. Every rank must call it."""
        self._from_loader(use) if self.arrays is None else self._from_arrays(use)

    def _from_arrays(self, use: Callable[[Arrays], Any]) -> None:
        state, count, source = self.engine.state, sample_count(self.arrays), self.reader
        # The order depends on how long the model has trained, so a resumed fit equals an unbroken one.
        seed = [state.seed, state.epoch_count]
        order = np.random.default_rng(seed).permutation(count) if self.shuffle else None
        starts = range(0, max(count, 1), self.size)

        def batch(start: int) -> Arrays:
            if count <= self.size and order is None:
                return self.arrays
            samples = slice(start, start + self.size) if order is None else order[start : start + self.size]
            return {name: source.rows(x, samples) for name, x in self.arrays.items()}

        if self.plain and not self.augment:  # there is nothing to read
            for start in starts:
                with state.lock:
                    use(batch(start))
            return
        ahead = ReadAhead((source.plan(batch(i), self._augment(i)) for i in starts), self.prefetch)
        for start in starts:
            self._use(use, source.deliver(ahead.take), ahead if start < starts[-1] else None)

    def _from_loader(self, use: Callable[[Arrays], Any]) -> None:
        engine, source, seen = self.engine, self.reader, 0
        earlier, ahead = engine.unfinished
        if earlier is not self.data:
            batches = iter(self.data)
            ahead = ReadAhead(repeat(lambda: copied(next(batches, END))), self.prefetch)
        if isinstance(self.data, Iterator):
            engine.unfinished = self.data, ahead
        while (arrays := source.open(ahead.take)) is not None:
            if self.augment:
                engine.placement.agree("augment", arrays, engine.state)
            self._use(use, source.deliver(source.plan(arrays, self._augment(seen))), ahead)
            seen += sample_count(arrays)
        if engine.unfinished[1] is ahead:
            engine.unfinished = None, None

    def _use(self, use: Callable[[Arrays], Any], batch: Arrays, ahead: ReadAhead | None) -> None:
        try:
            with self.engine.state.lock:  # so a loader that calls the model finds it after this batch
                if ahead:
                    ahead.start()
                use(batch)
        except Exception:
            if ahead:
                ahead.settle()  # before the user closes the file, or turns to the loader again
            raise

    def _augment(self, first: int) -> Callable[..., Arrays] | None:
        seed = self.engine.state.seed, self.engine.state.epoch_count
        return self.augment and partial(augmented, self.augment, self.reader.inputs, seed, first)


def require_samples(found: object) -> None:
    require(
        found,
        "the data has no samples. If it is a generator or an iterator, one pass has spent it: give a list, "
        "a DataLoader, or another object that starts afresh each time it is iterated",
    )
