import numpy as np

from ...ops import Array, Attention, Rotary
from .base import Bad, Case, Draw, normal, padded


def shapes(samples: int, queries: int, keys: int, width: int, values: int = 0) -> tuple[tuple[int, ...], ...]:
    return (samples, queries, width), (samples, keys, width), (samples, keys, values or width)


def hiding(*shape: int) -> Draw:
    """A bias that hides a third of the keys, and every key from its first row."""

    def draw(rng: np.random.Generator) -> Array:
        bias = np.where(rng.random(shape) < 1 / 3, -np.inf, rng.standard_normal(shape))
        bias.reshape(-1, shape[-1])[0] = -np.inf
        return bias

    return draw


DROPPING = Attention(2, True, keep_prob=0.7, stream=2**62 + 5, origin=(3, 1, 4, 2))

CASES = [
    Case("one head", Attention(), *shapes(2, 3, 3, 4)),
    Case("causal", Attention(2, True), *shapes(2, 5, 5, 6)),
    Case("cross", Attention(3, scale=0.4), *shapes(2, 4, 7, 6, 9)),
    Case("last queries", Attention(2, True, origin=(0, 0, 3, 0)), *shapes(2, 2, 5, 4)),
    Case("more queries than keys", Attention(1, True, origin=(0, 0, -2, 0)), *shapes(2, 5, 3, 2)),
    Case("lengths", Attention(2), (3, 4, 4), *[padded((3, 5, 4), [2, 0, 5])] * 2, [2, 0, 5]),
    Case("bias", Attention(2), *shapes(2, 3, 4, 4), None, (2, 2, 3, 4)),
    Case("bias of keys", Attention(2, True), *shapes(2, 4, 4, 4), None, (2, 4)),
    Case("hidden keys", Attention(2), *shapes(2, 3, 4, 4), None, hiding(2, 3, 4)),
    Case("dropout", DROPPING, *shapes(2, 4, 5, 4), [7, 4], None, [3, 2**33]),
    Case("one entry", Attention(), *shapes(1, 1, 1, 1)),
    Case("empty batch", Attention(2), *shapes(0, 3, 4, 4)),
    Case("no keys", Attention(2), *shapes(2, 3, 0, 4)),
    Case("large scores", Attention(1, True), normal(1, 40, 8, scale=8), *shapes(1, 40, 40, 8)[1:]),
    Case("several tiles", Attention(2, True), *shapes(2, 290, 290, 38, 66), [290, 131]),
    Case(
        "several tiles of everything", DROPPING, *shapes(1, 150, 270, 16), None, hiding(1, 2, 1, 270), [1, 2]
    ),
    Bad("num_heads=3 must divide the 4 features of the queries", Attention(3), *shapes(1, 2, 2, 4)),
    Bad("the values must have shape (1, 3, 4)", Attention(), (1, 2, 4), (1, 3, 4), (1, 2, 4)),
    Bad("lengths must be between 0 and 3, got 4", Attention(), *shapes(1, 2, 3, 4), [4]),
    Bad("dims that broadcast to (1, 2, 3)", Attention(), *shapes(1, 2, 3, 4), None, (1, 3, 2)),
    Bad("dropout needs a counter", DROPPING, *shapes(1, 2, 3, 4)),
    Case("heads", Rotary(3), (2, 5, 12)),
    Case("late start", Rotary(1, 100000, 500.0), (2, 3, 2)),
    Case("empty batch", Rotary(2), (0, 3, 4)),
    Case("large", Rotary(2), (5, 70, 76)),
    Bad("need an even width for each head, got 3", Rotary(2), (1, 2, 6)),
]
