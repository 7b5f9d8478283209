"""Ranks inside this process, for stepping and for tests."""

import bdb
import ctypes
import io
import pickle
import queue
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any, TextIO, TypeVar

import numpy as np

from .communicator import Communicator
from .endpoint import Endpoint
from .errors import Failure, RankError, blame, name_cells, readable, whereabouts
from .threads import Switchboard, ThreadTransport

T = TypeVar("T")

MAX_RANKS = 256
GRACE = 1.0  # seconds that the other ranks get to end by themselves after one has failed


def simulate(
    size: int, function: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
) -> list[T]:
    """Run `function(comm, *args, **kwargs)` on `size` ranks, each a thread, and return their results.

    As on a cluster, each rank gets its own copy of the arguments, prints appear in rank order, and a
    failure raises RankError. Its `__cause__` is the original exception. Globals are shared.
    """
    check_size(size, MAX_RANKS)
    board, ended = Switchboard(size), queue.SimpleQueue[tuple[int, Any, BaseException | None]]()
    copy = _copier((args, kwargs))

    def run(rank: int) -> None:
        endpoint = Endpoint(ThreadTransport(board, rank))
        try:
            own_args, own_kwargs = copy()
            result = function(Communicator(endpoint), *own_args, **own_kwargs)
            endpoint.finish()
            endpoint.ended = True
            ended.put((rank, result, None))
        except BaseException as error:
            ended.put((rank, None, error))
            endpoint.fail(error)

    threads = [
        threading.Thread(target=run, args=[rank], name=f"rank {rank}", daemon=True) for rank in range(size)
    ]
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    with _InRankOrder(sys.stdout, threads[1:]) as stdout, redirect_stdout(stdout):
        try:
            for thread in threads:
                thread.start()
            deadline = None if timeout is None else time.monotonic() + timeout
            with suppress(queue.Empty):
                for _ in threads:
                    rank, result, error = ended.get(timeout=deadline and max(deadline - time.monotonic(), 0))
                    results[rank] = result
                    if error is not None:
                        errors[rank], deadline = error, time.monotonic() + GRACE
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(name_cells(_stop(threads, set(results))))
            raise
        stacks = _stop(threads, set(results))
    if errors:
        failure = blame({rank: Failure.of(error) for rank, error in errors.items()})
        raise failure from errors[failure.ranks[0]]
    if late := [rank for rank in range(size) if rank not in results]:
        raise RankError(f"the run timed out after {timeout} s\n\n{stacks}", late)
    return [results[rank] for rank in range(size)]


def check_size(size: int, limit: int) -> None:
    if isinstance(size, bool) or not isinstance(size, int | np.integer) or not 1 <= size <= limit:
        raise ValueError(f"the number of ranks must be an integer from 1 to {limit}, got {size!r}")


def _stop(threads: list[threading.Thread], ended: set[int]) -> str:
    """Interrupt the ranks that still run, at their next line of Python, and say where they were."""
    frames, stacks = sys._current_frames(), {}
    for rank, thread in enumerate(threads):
        if rank not in ended and thread.is_alive() and thread.ident in frames:
            stack = traceback.extract_stack(frames[thread.ident])
            stacks[rank] = readable(frame for frame in stack if frame.filename != threading.__file__)
    for thread in (threads[rank] for rank in stacks):  # only now, as one that stops makes the others fail
        if thread.is_alive() and thread.ident:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident), ctypes.py_object(KeyboardInterrupt)
            )
    return whereabouts(stacks)


def _copier(value: T) -> Callable[[], T]:
    """Make deep copies that share code, memory maps, and what is marked ``shared_between_threads``."""
    shared: list[Any] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            marked = getattr(type(item), "shared_between_threads", False)
            if marked or isinstance(item, type | types.FunctionType | types.ModuleType | np.memmap):
                shared.append(item)
                return len(shared) - 1
            return None

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    Packer(packed := io.BytesIO(), protocol=4).dump(value)  # protocol 5 would keep arrays read-only
    data = packed.getvalue()
    return lambda: Unpacker(io.BytesIO(data)).load()


class _InRankOrder:
    """Stands in for stdout: holds back what some threads print until the run is over."""

    def __init__(self, stream: TextIO, threads: list[threading.Thread]) -> None:
        self.stream = stream
        self.held = {thread: io.StringIO() for thread in threads}

    def write(self, text: str) -> int:
        debugging = isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb)  # its prompt cannot wait
        return (self.stream if debugging else self.held.get(threading.current_thread(), self.stream)).write(
            text
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.stream.write("".join(text.getvalue() for text in self.held.values()))
