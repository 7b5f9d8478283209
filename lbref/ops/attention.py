"""Scaled dot-product attention as in the textbook, with every score in memory, and rotary positions."""

from dataclasses import dataclass, replace
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from .axes import Signature
from .base import Array, Range, Shape, aligned, require, require_count, require_range, require_shape, sum_to
from .calls import CheckedOp, checked
from .random import GOLDEN, scramble


@dataclass(frozen=True)
class Attention(CheckedOp):
    """y = softmax(scale * q k^T + bias) v for each sample and head, over the keys that each query sees.

    q: (N, T, H d).  k: (N, S, H d).  v: (N, S, H e).  y: (N, T, H e).  ``scale`` defaults to 1 / sqrt(d).
    lengths: (N,).  bias: (N, H, T, S), or dims that broadcast to those.  counter: (2,), for dropout.

    A key is hidden if it is past its sample's length, if its bias is -inf, or if ``causal`` and it comes
    after the query. A hidden key has no effect, whatever it holds, and a query that sees none gives 0.
    """

    num_heads: int = 1
    causal: bool = False
    scale: float | None = None
    #: Dropout on the probabilities, as in ``DropoutMask``.
    keep_prob: float = 1.0
    stream: int = 0
    #: The positions of the first sample, head, query and key, where the inputs are parts of larger ones.
    origin: tuple[int, int, int, int] = (0, 0, 0, 0)

    backward_needs = ("q", "k", "v", "lengths", "bias", "counter", "y")
    integer_inputs = ("lengths", "counter")

    class Saved(NamedTuple):
        inputs: tuple[Any, ...]
        y: Array
        #: (N, H, T) each: a query's largest score, and the sum of exp(score - largest). They are kept apart
        #: since their log-sum-exp, largest + log(total), would round to ``largest`` under a bias of -1e9.
        largest: Array
        total: Array

    @checked
    def forward(
        self,
        q: Array,
        k: Array,
        v: Array,
        lengths: Array | None = None,
        bias: Array | None = None,
        counter: Array | None = None,
    ) -> tuple[Array, Saved]:
        scores, seen = self.scores(q, k, lengths, bias)
        largest = scores.max(axis=-1, initial=-np.inf)
        total = powers(scores, largest).sum(axis=-1)
        p = probabilities(scores, seen, largest, total) * self.dropout(counter, scores)
        y = join_heads(product(p, split_heads(v, self.num_heads), seen))
        return y, self.Saved((q, k, v, lengths, bias, counter), y, largest, total)

    def backward(self, saved: Saved, dy: Array) -> tuple[Array | None, ...]:
        q, k, v, lengths, bias, counter = saved.inputs
        scores, seen = self.scores(q, k, lengths, bias)
        p, kept = probabilities(scores, seen, saved.largest, saved.total), self.dropout(counter, scores)
        scale = self.scale_for(q.shape)
        q, k, v, y, dy = (split_heads(x, self.num_heads) for x in (q, k, v, saved.y, dy))
        with np.errstate(invalid="ignore"):  # a hidden key may hold anything
            dp = dy @ transposed(v) * kept
            # Softmax gives ds = p (dp - sum(p dp)). That sum is y . dy, so it needs no other key.
            ds = np.where(seen, p * (dp - (y * dy).sum(axis=-1, keepdims=True)), 0)
        dq = scale * product(ds, k, seen)
        dk = scale * product(transposed(ds), q, transposed(seen))
        dv = product(transposed(p * kept), dy, transposed(seen))
        dbias = None if bias is None else sum_to(bias.shape, ds)
        return join_heads(dq), join_heads(dk), join_heads(dv), None, dbias, None

    def scores(self, q: Array, k: Array, lengths: Array | None, bias: Array | None) -> tuple[Array, Array]:
        """(N, H, T, S) each: the scores, with -inf for hidden keys, and which keys each query sees."""
        with np.errstate(invalid="ignore"):
            scores = split_heads(q, self.num_heads) @ transposed(split_heads(k, self.num_heads))
            scores = self.scale_for(q.shape) * scores + (0 if bias is None else aligned(bias, 4))
        _, _, query, key = self.positions(scores.shape)
        seen = np.ones(scores.shape, bool)
        if self.causal:
            seen &= key <= query
        if lengths is not None:
            seen &= key < aligned(lengths, 4)
        if bias is not None:
            seen &= aligned(bias, 4) != -np.inf
        return np.where(seen, scores, -np.inf), seen

    def dropout(self, counter: Any, scores: Array) -> Array | float:
        """0 or 1 / keep_prob for each score: a hash of its position, so any part can be drawn alone."""
        if self.keep_prob == 1:
            return 1.0
        seed, step = counter.astype(np.uint64).reshape(2, 1)
        bits = scramble(scramble(scramble(seed) + step) + np.uint64(self.stream))
        for position in self.positions(scores.shape):
            bits = scramble(bits + position.astype(np.uint64) * np.uint64(GOLDEN))
        return (bits >> np.uint64(32) < self.threshold).astype(scores.dtype) / self.keep_prob

    @property
    def threshold(self) -> int:
        return round(self.keep_prob * 2**32)

    def positions(self, shape: Shape) -> tuple[Array, ...]:
        """The sample, head, query and key of each score, as four arrays that broadcast."""
        return np.ix_(*[np.arange(first, first + size) for first, size in zip(self.origin, shape)])

    def scale_for(self, q: Shape) -> float:
        return 1 / sqrt(q[-1] // self.num_heads) if self.scale is None else self.scale

    def declare_axes(
        self, q: Shape, k: Shape, v: Shape, lengths: Any = None, bias: Any = None, *counter: Any
    ) -> Signature:
        own = "hts"[4 - len(bias) :] if bias else ""
        return Signature(
            f"nt(hd), ns(hd), ns(he), n, n{own}, S -> nt(he)",
            whole="sdeS",
            sizes={"h": self.num_heads},
            products={"nhtsd": (0, 1), "nhtse": (2,)},
        )

    def on_part(self, ranges: dict[str, Range]) -> "Attention":
        origin: Any = tuple(first + ranges.get(letter, (0,))[0] for first, letter in zip(self.origin, "nhts"))
        return replace(self, num_heads=heads_in(ranges, self.num_heads), origin=origin)

    def output_shapes(
        self, q: Shape, k: Shape, v: Shape, lengths: Any = None, bias: Any = None, counter: Any = None
    ) -> tuple[Shape]:
        for name, x in zip(("queries", "keys", "values"), (q, k, v)):
            require_heads(name, x, self.num_heads)
        require_shape("the keys", k, (q[0], k[1], q[2]))
        require_shape("the values", v, (*k[:2], v[2]))
        require_shape("lengths", lengths, q[:1])
        require_shape("counter", counter, (2,))
        if bias is not None:
            dims = (self.num_heads, q[1], k[1])
            fits = all(size in (1, whole) for size, whole in zip(bias[:0:-1], dims[::-1]))
            require(
                fits and len(bias) <= 4 and bias[:1] == q[:1],
                f"bias must have {q[0]} samples and dims that broadcast to {dims}, got shape {bias}",
            )
        require(0 < self.keep_prob <= 1, f"keep_prob must be above 0 and at most 1, got {self.keep_prob}")
        require(self.keep_prob == 1 or counter, "dropout needs a counter")
        return ((*q[:2], v[2]),)

    def check_values(self, q: Array, k: Array, v: Array, lengths: Array | None = None, *others: Any) -> None:
        require_range("lengths", lengths, 0, self.origin[3] + k.shape[1])


def powers(scores: Array, largest: Array) -> Array:
    """exp(score - largest), which cannot overflow."""
    return np.exp(scores - np.where(largest == -np.inf, 0, largest)[..., None])


def probabilities(scores: Array, seen: Array, largest: Array, total: Array) -> Array:
    """The softmax of the scores. ``total`` is at least 1, unless the query sees no key."""
    return np.where(seen, powers(scores, largest) / np.maximum(total, 1)[..., None], 0)


def product(a: Array, b: Array, seen: Array) -> Array:
    """a @ b, where a is 0 outside ``seen``. Those terms are left out, since 0 times NaN would be NaN."""
    finite = np.isfinite(b)
    y = a @ np.where(finite, b, 0)
    for j in np.flatnonzero(~finite.all(axis=(0, 1, 3))):
        counts = seen[..., j, None] & ~finite[..., j, None, :]
        y += a[..., j, None] * np.where(counts, b[..., j, None, :], 0)
    return y


@dataclass(frozen=True)
class Rotary(CheckedOp):
    """Rotary positions: at step t, entries i and i + d/2 of each head turn by the angle t / base^(2i/d).

    x, y: (N, T, H d).  The first step is t = ``start``. The product of a query and a key that were both
    turned depends on their positions only through the distance between them.
    """

    num_heads: int = 1
    start: int = 0
    base: float = 10000.0

    backward_needs = ()

    @checked
    def forward(self, x: Array) -> tuple[Array, None]:
        return self.rotated(x, self.angles(x.shape)), None

    def backward(self, saved: None, dy: Array) -> tuple[Array]:
        return (self.rotated(dy, -self.angles(dy.shape)),)  # a rotation's transpose turns back

    def angles(self, x: Shape) -> Array:
        """(T, d/2), in float64."""
        half = x[2] // self.num_heads // 2
        return np.outer(np.arange(self.start, self.start + x[1]), self.base ** (-np.arange(half) / half))

    def rotated(self, x: Array, angles: Array) -> Array:
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        a, b = np.split(split_heads(x, self.num_heads), 2, axis=-1)
        return join_heads(np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1))

    def declare_axes(self, x: Shape) -> Signature:
        require_heads("input", x, self.num_heads)
        width = x[2] // self.num_heads
        require(width % 2 == 0, f"rotary positions need an even width for each head, got {width}")
        return Signature("nt(hd) -> nt(hd)", whole="d", sizes={"h": self.num_heads})

    def on_part(self, ranges: dict[str, Range]) -> "Rotary":
        start = self.start + ranges.get("t", (0,))[0]
        return replace(self, num_heads=heads_in(ranges, self.num_heads), start=start)


def split_heads(x: Array, heads: int) -> Array:
    """(N, T, H d) as (N, H, T, d)."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    samples, heads, steps, width = x.shape
    return x.swapaxes(1, 2).reshape(samples, steps, heads * width)


def transposed(x: Array) -> Array:
    return x.swapaxes(-1, -2)


def heads_in(ranges: dict[str, Range], heads: int) -> int:
    return len(range(*ranges.get("h", (0, heads))))


def require_heads(name: str, x: Shape, heads: int) -> None:
    require(len(x) == 3, f"the {name} must have dims (time, features), got {x[1:]}")
    divides = x[2] > 0 and x[2] % require_count("num_heads", heads) == 0
    require(divides, f"num_heads={heads} must divide the {x[2]} features of the {name}")
