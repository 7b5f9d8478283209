"""A strip is two vectors' worth of one head's queries. Its scores are stored with a row for each key.

Each query then has a lane of its own, so that softmax never adds up across lanes, and the products fill
their vectors whatever the width of a head.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lbref.ops.random import GOLDEN, scramble

from ...jit import LANES
from ...jit.unrolled import Floats, Int, Sum, Table, Vector, span, when
from ...jit.vectors import iota, where
from ...memory import LINE
from .matrices import HIDDEN, Matrix, whole_vectors

#: The queries of a strip, and the keys of a tile. A tile of scores stays in the level-1 cache.
STRIP, TILE = 2 * LANES, 96
#: The first lane of each of a strip's vectors.
HALVES = range(0, STRIP, LANES)


class Settings(NamedTuple):
    """What the code is compiled for."""

    d: int  # the width of a head's queries and keys
    e: int  # and of its values
    scale: float
    causal: bool
    keep_prob: float
    lengths: str | None  # their dtype
    bias: str | None  # "queries" if it differs between them, or else "keys"


class Sizes(NamedTuple):
    """What the code reads when it runs."""

    heads: Any
    queries: Any
    keys: Any
    groups: Any  # the tasks that share a head's strips
    stream: Any
    # The op's origin, and the strides of the bias
    first_sample: Any
    first_head: Any
    first_query: Any
    first_key: Any
    by_sample: Any
    by_head: Any
    by_key: Any


def workspace(d: int, e: int, keys: Any) -> dict[str, tuple[Any, int]]:
    """The rows and columns of the matrices that a thread works in. A "t" marks a strip's transposed ones."""
    d, e = whole_vectors(d), whole_vectors(e)
    tiles = {"p": (TILE, STRIP), "ds": (TILE, STRIP), "q": (STRIP, d), "y": (STRIP, e)}
    strips = {"qt": (d, STRIP), "dqt": (d, STRIP), "yt": (e, STRIP), "dyt": (e, STRIP)}
    return tiles | strips | {"k": (keys, d), "v": (keys, e), "dk": (keys, d), "dv": (keys, e)}


def carve(memory: Floats, settings: Settings, keys: Int) -> dict[str, Matrix]:
    matrices = {}
    for name, (rows, columns) in workspace(settings.d, settings.e, keys).items():
        matrices[name], memory = Matrix(memory, columns), memory + rows * columns
    return matrices


class Head:
    """One task: a head of a sample, and every ``groups``-th of its strips."""

    def __init__(self, task: Int, table: Table, settings: Settings, lengths: Table) -> None:
        sizes = self.sizes = Sizes(*[table[i] for i in range(len(Sizes._fields))])
        self.settings, self.index, self.group = settings, task // sizes.groups, task % sizes.groups
        self.sample, self.head = self.index // sizes.heads, self.index % sizes.heads
        #: How many of the keys are within the sample's length.
        self.keys = sizes.keys
        if settings.lengths:
            length = Int.of(Table.at(lengths.value, settings.lengths)[self.sample], np.int64)
            self.keys = clamp(length - sizes.first_key, sizes.keys)

    def of(self, tensor: Floats, steps: Int, width: int, later: int = 0) -> Matrix:
        """Its part of a tensor (N, steps, heads * width), or that of a later head."""
        index, heads = self.index + later, self.sizes.heads
        return Matrix(tensor + (index // heads * steps * heads + index % heads) * width, heads * width)

    def strips(self, bias: Floats, counter: Table) -> Iterator["Strip"]:
        count, groups = (self.sizes.queries + (STRIP - 1)) // STRIP, self.sizes.groups
        for i in span((count - self.group + groups - 1) // groups):
            yield Strip(self, (self.group + i * groups) * STRIP, bias, counter)


class NextHead:
    """Prefetches the next task's rows, a few at each call. They are too far apart for the CPU to foresee."""

    def __init__(self, head: Head, exists: Int, tensors: list[tuple[Floats, Int, int]], rows: int) -> None:
        """``tensors`` are the arguments of ``Head.of`` for each."""
        sizes = head.sizes
        self.parts = [(head.of(x, steps, width, later=1), width) for x, steps, width in tensors]
        self.rows, self.top = rows, Sum(Int.of(0, np.int64))
        self.stop = sizes.keys.at_most(sizes.queries).unless(~exists | (sizes.groups > 1), 0)

    def __call__(self) -> None:
        for _ in when(self.top.total < self.stop):
            for (matrix, width), row in itertools.product(self.parts, range(self.rows)):
                for column in range(0, width, LINE):
                    matrix.at(self.top.total + row, column).prefetch()
            self.top.add(self.rows)


class Strip:
    def __init__(self, head: Head, top: Int, bias: Floats, counter: Table) -> None:
        self.head, self.top, self.settings, sizes = head, top, head.settings, head.sizes
        self.queries = (sizes.queries - top).at_most(STRIP)
        #: For each half: how many of its lanes hold a query.
        self.counts = {lane: clamp(self.queries - lane, LANES) for lane in HALVES}
        #: Under a causal mask, the last key that the first query sees.
        self.diagonal = sizes.first_query + top - sizes.first_key
        self.bias = Matrix(bias + (head.sample * sizes.by_sample + head.head * sizes.by_head), sizes.by_key)
        if self.settings.keep_prob < 1:
            words: Any = [Int.of(x, np.uint64) for x in (counter[0], counter[1], sizes.stream)]
            seed, step, stream = words
            bits = scramble(scramble(scramble(seed) + step) + stream)
            bits = hashed(hashed(bits, sizes.first_sample + head.sample), sizes.first_head + head.head)
            queries = Vector.of(iota(), np.int64) + (sizes.first_query + top)
            self.bits = {lane: hashed(bits, queries + lane) for lane in HALVES}

    def tiles(self) -> Iterator[tuple[Int, Int, bool]]:
        """Loops over the tiles of keys that it sees: the first, the count, and whether any are hidden."""
        keys, masked = self.head.keys, bool(self.settings.bias)
        spans: list[tuple[Any, Any, bool]] = [(0, keys, masked)]
        if self.settings.causal:
            middle, end = clamp(self.diagonal, keys), clamp(self.diagonal + self.queries, keys)
            spans = [(0, end, True)] if masked else [(0, middle, False), (middle, end, True)]
        for start, stop, hides in spans:
            for i in span((stop - start + (TILE - 1)) // TILE):
                first = start + i * TILE
                yield first, (stop - first).at_most(TILE), hides

    def score(self, product: Vector, key: Int, lane: int, hides: bool) -> tuple[Vector, Any]:
        """The scores of a key, and the lanes from which it is hidden, or None if the tile hides nothing."""
        if not hides:
            return product, None
        hidden = iota() < key - self.diagonal - lane if self.settings.causal else iota() < 0
        if self.settings.bias == "queries":
            bias = self.bias.at(key, self.top + lane).load(self.counts[lane])
        elif self.settings.bias:
            bias = self.bias.at(key).broadcast()
        else:
            return product, hidden
        return product + bias, hidden | (bias == -np.inf)

    def mark(self, weights: Matrix, first: Int, count: Int) -> None:
        """Write ``HIDDEN`` for the hidden keys of a tile. Adding 0 turns any other -0 into 0."""
        for j in span(count):
            for lane in HALVES:
                weight = weights.at(j, lane).load() + 0.0
                weights.at(j, lane).store(weight.unless(self.score(weight, first + j, lane, True)[1], HIDDEN))

    def dropout(self, key: Int, lane: int) -> Any:
        """0 or 1 / keep_prob in each lane."""
        keep_prob = self.settings.keep_prob
        if keep_prob == 1:
            return 1.0
        bits = hashed(self.bits[lane], self.head.sizes.first_key + key)
        return where(bits >> 32 < round(keep_prob * 2**32), 1 / keep_prob, 0.0)

    def statistic(self, array: Floats, lane: int) -> Floats:
        """Its place in an array (N, H, T)."""
        return array + (self.head.index * self.head.sizes.queries + self.top + lane)


def hashed(bits: Any, position: Any) -> Any:
    return scramble(bits + position.of(position, np.uint64) * GOLDEN)


def unless(hidden: Any, value: Vector, instead: float) -> Vector:
    return value if hidden is None else value.unless(hidden, instead)


def clamp(value: Int, most: Any) -> Int:
    return value.unless(value < 0, 0).at_most(most)
