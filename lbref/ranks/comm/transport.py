"""The little that a way of moving bytes must offer. Nothing here blocks, except `connect` and `idle`."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

Buffer = Any  # a NumPy or CuPy array

REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class Signature(NamedTuple):
    """What all ranks must have in common in a collective."""

    kind: str  # "allreduce", "reduce_scatter", "allgather" or "gather"
    counts: tuple[int, ...]  # the entries in each rank's piece, or in an allreduce's one buffer
    dtype: np.dtype[Any]
    op: str = ""
    root: int = 0


class Transport(Protocol):
    """Letters are small or occasional Python objects; buffers are flat arrays that both sides have ready."""

    rank: int
    size: int

    def post(self, letter: object, peer: int) -> Any:
        """Send a copy of `letter`, and return a handle. Letters between two ranks keep their order."""

    def announce(self, letter: object, urgent: bool) -> None:
        """Post to all other ranks a letter that nobody will change. Only an urgent one must wake them."""

    def collect(self) -> list[tuple[int, Any]]:
        """The (sender, letter) pairs that have arrived since the last call."""

    def send(self, buffer: Buffer, peer: int, tag: int) -> Any:
        """Offer a buffer. The handle is done once the matching receive has taken it."""

    def receive(self, buffer: Buffer, peer: int, tag: int) -> Any:
        """Ask for a buffer. The handle is done once it is filled."""

    def connect(self, members: tuple[int, ...]) -> Any:
        """Make a context for these ranks' collectives. It may block until all of them have called it."""

    def offers(self, signature: Signature, buffer: Buffer) -> bool:
        """Whether `collective` gives NumPy's result for buffers like this one."""

    def collective(
        self, context: Any, signature: Signature, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
    ) -> Any:
        """Start a context's next collective. Inputs, and outputs, count as one array laid end to end."""

    def done(self, handles: list[Any]) -> bool:
        """Whether all have finished. Raises MismatchError if a send and its receive differ in size."""

    def abandon(self) -> None:
        """See the last letters off, since `done` will not be asked about any unfinished handle again."""

    def idle(self, waited: float) -> None:
        """Let others use the core for a moment, having already waited this many seconds."""


def on_device(array: Buffer) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def array_module(array: Buffer) -> Any:
    return sys.modules["cupy"] if on_device(array) else np


def on_host(array: Buffer) -> Buffer:
    return array.get() if on_device(array) else array


def spread(whole: Buffer, outputs: Sequence[Buffer]) -> None:
    """Fill flat buffers, in turn, from one array on the host."""
    start = 0
    for output in outputs:
        part, start = whole[start : start + output.size], start + output.size
        if on_device(output):
            output.set(part)
        else:
            output[...] = part
