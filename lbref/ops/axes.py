"""An op declares its axes, in einsum style. Its FLOPs, its rounding and its legal splits follow from that.

    "...i, oi, o -> ...o"        a fully connected layer: x, matrix, bias -> y

A letter that is in an output is *parallel*: each index along it is computed apart from the others. One that
is not is *summed*: results for parts of it add up. ``Signature`` marks the *whole* and *windowed* ones. An
axis of size 1 broadcasts, "..." stands for any number of axes, and "(gc)" is one axis of g blocks of c.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from math import prod
from string import ascii_lowercase
from typing import Any, NamedTuple

from .base import Op, Range, Shape, require, require_count
from .tables import Table
from .window import Window

TERM = re.compile(r"[A-Za-z]|\.\.\.|\((?:[A-Za-z]|\.\.\.)+\)")
#: What the axes of "..." are called, counted from the last.
UNNAMED = "".join(map(chr, range(0x2460, 0x24A0)))


@dataclass(frozen=True)
class Signature:
    """``text`` has the letters of each input and each output. The keywords name letters:

    whole: axes whose entries interact, as a softmax's classes do. They are never split. "..." may be one.
    mean: summed axes over which the op averages.
    halo: {letter: r} for a stencil: output i reads inputs i - r to i + r, or as many of them as there are.
    sizes: the size of a letter in parentheses that no other axis gives away.
    """

    text: str
    _: KW_ONLY
    whole: str = ""
    mean: str = ""
    halo: Mapping[str, int] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    #: The geometry of the last axes of the first input and the output, if the op has a ``padding`` to
    #: match. A ``transposed`` window slides over the output, and the op has an ``output_padding`` too.
    window: Window = field(default_factory=Window)
    transposed: bool = False
    #: For an op that only adds up its inputs: a letter, and the index along it at which each one lands.
    offsets: tuple[str, tuple[int, ...]] | None = None
    #: For a letter along which the first input is resampled: the table that says which inputs are read.
    reads: Mapping[str, Table] = field(default_factory=dict)
    #: The letters of each matrix product and the positions of its factors, where the text cannot show them.
    products: Mapping[str, tuple[int, ...]] | None = None

    def bind(self, inputs: Sequence[Shape | None], outputs: Sequence[Shape] | None = None) -> "Axes":
        """For these shapes. Without ``outputs``, theirs follow from the inputs'."""
        sides = [side.split(",") for side in "".join(self.text.split()).split("->")]
        require(len(sides) == 2, f'the signature "{self.text}" needs one "->"')
        require(
            len(inputs) <= len(sides[0]) and len(outputs or ()) <= len(sides[1]),
            f'the signature "{self.text}" has too few terms for {len(inputs)} inputs and its outputs',
        )
        pairs = [(term, x) for term, x in zip(sides[0], inputs) if x is not None]
        pairs += zip(sides[1], outputs or ())
        # An ellipsis in parentheses takes its length from one that stands alone.
        spare = max([len(x) - len(_parse(term)) + 1 for term, x in pairs if "..." in _parse(term)], default=0)
        named = [(_expand(term, len(x), spare), x) for term, x in pairs]
        sizes = self._sizes(named)
        if outputs is None:
            groups = [
                _expand(term, len(_parse(term)) + (spare - 1) * ("..." in term), spare) for term in sides[1]
            ]
            sizes = {letter: 1 for own in groups for letter in "".join(own)} | sizes
            named += [(own, tuple(prod(map(sizes.__getitem__, group)) for group in own)) for own in groups]
        operands = iter([Operand.of(groups, shape, sizes) for groups, shape in named])
        given: Any = tuple(None if x is None else next(operands) for x in inputs)
        if self.reads:
            given = (given[0]._replace(tables=tuple(self.reads.items())), *given[1:])
        whole, mean = (frozenset(x.replace("...", UNNAMED[:spare])) for x in (self.whole, self.mean))
        axes = Axes(self, given, tuple(operands), sizes, whole, mean)
        for letter, reach in self.halo.items():
            require_count(f"the halo of {letter}", reach, least=0)
            require(
                all(letter in y.along for y in axes.outputs), f"{letter} has a halo, so every output needs it"
            )
        return axes

    def _sizes(self, named: Sequence[tuple[list[str], Shape]]) -> dict[str, int]:
        """The size of each letter. Where an op resizes an axis, that is its size in the output."""
        sizes, resized = dict(self.sizes), {*self.reads, *(self.offsets[0] if self.offsets else "")}
        resized.update(named[0][0][len(named[0][0]) - len(self.window) :] if self.window else ())
        axes = [(group, size) for groups, shape in named for group, size in zip(groups, shape)]
        for group, size in sorted(axes, key=lambda axis: len(axis[0])):
            unknown = [letter for letter in group if letter not in sizes]
            known = prod(sizes[letter] for letter in group if letter in sizes)
            require(len(unknown) < 2, f'the signature "{self.text}" needs sizes= for ({group})')
            if unknown or group in resized or (len(group) == 1 and known == 1):
                sizes[(unknown or group)[0]] = size // max(known, 1) if unknown else size
            else:
                shapes = ", ".join(str(shape) for _, shape in named)
                require(
                    size in (1, known), f'shapes {shapes} do not fit "{self.text}": {size} is not {known}'
                )
        return sizes


def _parse(term: str) -> list[str]:
    tokens = TERM.findall(term)
    require("".join(tokens) == term, f'"{term}" must be made of letters, "..." and parentheses')
    return tokens


def _expand(term: str, ndim: int, spare: int) -> list[str]:
    """The letters of each axis of an array."""
    tokens = _parse(term)
    own = ndim - len(tokens) + 1
    require(own >= 0 if "..." in tokens else own == 1, f'"{term}" does not describe an array of {ndim} axes')
    nested = [
        UNNAMED[:own][::-1] if t == "..." else [t.strip("()").replace("...", UNNAMED[:spare])] for t in tokens
    ]
    return list(itertools.chain(*nested))


class Operand(NamedTuple):
    """An input or an output. Axis i has ``units[i]`` entries for each index of the letter ``along[i]``."""

    shape: Shape
    letters: frozenset[str]
    along: tuple[str, ...]  # "" where it broadcasts
    units: Shape
    #: The letters that are not the first of their parentheses, and so do not stand for contiguous blocks.
    minor: frozenset[str]
    #: The letters along which its part is what a range of outputs reads, each with its table.
    tables: tuple[tuple[str, Table], ...] = ()

    @classmethod
    def of(cls, groups: list[str], shape: Shape, sizes: Mapping[str, int]) -> "Operand":
        along = tuple(
            "" if n == 1 and prod(map(sizes.__getitem__, group)) != 1 else group[:1]
            for group, n in zip(groups, shape)
        )
        units = tuple(prod(map(sizes.__getitem__, group[1:])) for group in groups)
        return cls(shape, frozenset("".join(groups)), along, units, frozenset("".join(g[1:] for g in groups)))

    def box(self, ranges: Mapping[str, Range]) -> tuple[Range, ...]:
        """Its part for some ranges of some letters."""
        ranges = {**ranges, **{x: table.reach(ranges[x]) for x, table in self.tables if x in ranges}}
        return tuple(
            (ranges[letter][0] * unit, ranges[letter][1] * unit) if letter in ranges else (0, size)
            for letter, unit, size in zip(self.along, self.units, self.shape)
        )


@dataclass(frozen=True, eq=False)
class Axes:
    """A signature, bound to shapes."""

    signature: Signature
    inputs: tuple[Any, ...]  # operands, and None for an absent input
    outputs: tuple[Operand, ...]
    sizes: Mapping[str, int]
    whole: frozenset[str]
    mean: frozenset[str]

    @cached_property
    def operands(self) -> list[Operand]:
        return [*filter(None, self.inputs), *self.outputs]

    @cached_property
    def read(self) -> set[str]:
        """The letters of the inputs."""
        return {letter for x in self.inputs if x for letter in x.letters}

    @cached_property
    def splittable(self) -> set[str]:
        """A letter that an operand has twice, as a trace does, pairs its indices up and so is whole too."""
        twice = {letter for x in self.operands for letter in x.along if x.along.count(letter) > 1}
        return set(self.sizes).difference(self.whole, twice, *[x.minor for x in self.operands])

    @property
    def windowed(self) -> tuple[str, ...]:
        return self.outputs[0].along[len(self.outputs[0].along) - len(self.signature.window) :]

    @property
    def plain(self) -> set[str]:
        """The splittable letters along which the op's own settings serve for any part."""
        return self.splittable.difference(self.windowed, self.signature.offsets or ())

    @cached_property
    def products(self) -> Mapping[str, tuple[int, ...]]:
        """A matrix product is two inputs that share a summed letter, and have other letters of their own."""
        if self.signature.products is not None:
            return self.signature.products
        for (i, a), (j, b) in itertools.combinations(enumerate(self.inputs), 2):
            crossed = a and b and a.letters - b.letters and b.letters - a.letters
            if crossed and a.letters & b.letters - self.outputs[0].letters - self.whole:
                return {"".join(a.letters | b.letters): (i, j)}
        return {}

    @property
    def factors(self) -> list[int]:
        """The positions of the inputs that are multiplied as matrices, which is what bfloat16 rounds."""
        positions = {i for factors in self.products.values() for i in factors}
        return [i for i, x in enumerate(self.inputs) if x and i in positions]

    @property
    def biases(self) -> list[int]:
        """The other inputs of a matrix product are added to it, so only one part of a sum may have them."""
        return [i for i, x in enumerate(self.inputs) if x and self.products and i not in self.factors]

    def multiply_adds(self, letters: str) -> int:
        """Those of one of its ``products``. A transposed window is applied once for each input."""
        sizes = dict(self.sizes)
        if self.signature.transposed:
            sizes |= zip(self.windowed, self.signature.window.outputs)
        return prod(sizes[letter] for letter in letters)

    def terms(self) -> int:
        """About how many terms the op adds up in all. Over a tensor's size, that is its summation length."""
        if self.products:
            return sum(map(self.multiply_adds, self.products))
        y = self.outputs[0]
        taps = prod(self.sizes[letter] for letter in y.letters & self.whole & self.read)
        taps *= self.signature.window.size * prod(2 * reach + 1 for reach in self.signature.halo.values())
        return max(prod(y.shape) * taps, *[prod(x.shape) for x in self.operands])

    def with_halo(self, ranges: Mapping[str, Range]) -> dict[str, Range]:
        """The ranges that must be read to compute these."""
        halo = self.signature.halo
        return {
            letter: (max(start - halo.get(letter, 0), 0), min(stop + halo.get(letter, 0), self.sizes[letter]))
            for letter, (start, stop) in ranges.items()
        }

    def share(self, ranges: Mapping[str, Range]) -> float:
        """What the result for these ranges counts in a mean."""
        return prod((b - a) / self.sizes[x] for x, (a, b) in ranges.items() if x in self.mean)


def axes_of(op: Op, inputs: Sequence[Shape | None], outputs: Sequence[Shape] | None = None) -> Axes | None:
    """What ``op`` declares, if anything.

    A subclass of an op may define other maths, so it inherits a declaration only from a family that has no
    ``forward`` of its own, such as ``Entrywise``.
    """
    kind = type(op)
    own = "declare_axes" in vars(kind) or not any(hasattr(base, "forward") for base in kind.__bases__)
    declared = op.declare_axes(*inputs) if own else None
    return None if declared is None else as_signature(declared).bind(inputs, outputs)


def as_signature(declared: Any) -> Signature:
    if not isinstance(declared, Signature | str):
        raise TypeError(f"declare_axes must return a string or a Signature, got {declared!r}")
    return Signature(declared) if isinstance(declared, str) else declared


def letters(count: int, unused: str = "") -> str:
    """So many letters for a signature, other than those in ``unused``."""
    return "".join(letter for letter in ascii_lowercase if letter not in unused)[:count]
