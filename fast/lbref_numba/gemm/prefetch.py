"""Asking for the next block of A while this one is multiplied.

It is then in the level-2 cache when its turn comes. The requests are spread evenly over the steps of k,
since a burst of them would stall the core for as long as the loads themselves.
"""

import functools
from math import gcd
from typing import Any

import numpy as np

from lbref.ops import Array

from ..jit import LANES
from ..jit.unrolled import Floats, Int, Sum, Table, when
from ..memory import LINE

#: One in so many steps of k asks for a piece of so many entries.
PERIOD, PIECE = 16, 4 * LINE
#: The pace, in pieces a request, is a fraction of this.
UNIT = 1 << 16
#: In the level-2 cache, addresses so many entries apart share a set, which holds so many of them.
WAY, WAYS = 1 << 14, 16 if LANES > 8 else 8


def collide(starts: Array) -> bool:
    """Whether runs with these offsets fall into too few of the cache's sets to stay there together."""
    return len(starts) > 1 and len(starts) * gcd(int(starts[1] - starts[0]), WAY) > WAYS * WAY


def requests(block: tuple[Array, Array, Array], steps: int) -> list[Any]:
    """A ``Prefetcher``'s words for a block of a scatter matrix, in at most so many steps of k.

    There are none unless the block is evenly spaced runs.
    """
    array, rows, columns = block
    for starts, run in (rows, columns), (columns, rows):
        if len(starts) > 1 and len(run) > 1 and run[-1] - run[0] == len(run) - 1:
            stride = int(starts[1] - starts[0])
            if starts[-1] - starts[0] == stride * (len(starts) - 1) and not collide(starts):
                pieces = _pieces(len(starts), stride, len(run))
                pace = min(len(pieces) * UNIT // (steps // PERIOD + 1), UNIT)
                return [array, int(starts[0] + run[0]), pieces, pace]
    return []


@functools.lru_cache(256)
def _pieces(runs: int, stride: int, length: int) -> Array:
    return np.add.outer(np.arange(runs) * stride, np.arange(0, length, PIECE)).ravel()


class Prefetcher:
    def __init__(self, words: Table) -> None:
        self.block, self.pieces = Floats.at(words[0].value) + words[1], Table.at(words[2].value)
        self.pace, self.steps = words[3], Sum(Int.of(0, np.int64))

    def step(self) -> None:
        for _ in when(self.steps.total % PERIOD == 0):
            piece = self.block + self.pieces[self.steps.total // PERIOD * self.pace // UNIT]
            for lane in range(0, PIECE, LINE):
                (piece + lane).prefetch()
        self.steps.add(1)
