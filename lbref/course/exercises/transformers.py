"""Attention, a small GPT, and where the memory goes."""

from math import ceil
from typing import Any

import numpy as np

from ... import ops, zoo
from ...ops import Array
from ..checking import Rng, exercise, expect, expect_close, expect_each, expect_within, normal, sizes


@exercise(
    "Backward needs P, so compute it again first.",
    "c is (dy * y).sum(axis=1, keepdims=True). Both dq and dk are divided by the square root of d.",
)
def attention_backward(answer: Any, rng: Rng) -> None:
    queries, keys, width, value_width = sizes(rng, 4)
    shapes = (queries, value_width), (queries, width), (keys, width), (keys, value_width)
    dy, q, k, v = normal(rng, *shapes)
    op = ops.Attention()
    _, saved = op.forward(q[None], k[None], v[None])
    dq, dk, dv = (np.asarray(gradient)[0] for gradient in op.backward(saved, dy[None])[:3])
    expect_each(answer(dy, q, k, v), dq=dq, dk=dk, dv=dv)


@exercise(
    "Each worker's sums are relative to its own largest score.",
    "Take the larger of the two maxima, and correct both sides by exp(own maximum - that).",
)
def merge_tiles(answer: Any, rng: Rng) -> None:
    queries, half, width = sizes(rng, 3)
    noise, v = normal(rng, (queries, 2 * half), (2 * half, width))
    scores = noise + rng.choice([0, 2000])

    def running(part: slice) -> tuple[Array, Array, Array]:
        largest = scores[:, part].max(axis=1, keepdims=True)
        powers = np.exp(scores[:, part] - largest)
        return largest, powers.sum(axis=1, keepdims=True), powers @ v[part]

    largest, total, weighted = running(slice(None))
    got = answer(running(slice(half)), running(slice(half, None)))
    expect_each(got, largest=largest, total=total, weighted=weighted)


@exercise(
    "Which rows are wrong? Compare the first of them with the tile's size.",
    "np.indices counts from 0 within the tile. Where in the sequence is the tile's first key?",
)
def causal_tiles(answer: Any, rng: Rng) -> None:
    tile, width = sizes(rng, 2)
    q, k, v = normal(rng, *[(3 * tile + 1, width)] * 3)
    y, _ = ops.Attention(causal=True).forward(q[None], k[None], v[None])
    expect_close("y", answer(q, k, v, tile), y[0])


@exercise(
    "A dense layer from m to n has m n + n weights, and a layer norm has 2 D.",
    "Outside the blocks are two embeddings, which have no bias, one more norm, and the layer of scores.",
    trials=3,
)
def gpt_weights(answer: Any, rng: Rng) -> None:
    vocabulary, length, width, depth = *sizes(rng, 3, 5, 40), *sizes(rng, 1)
    tied = zoo.gpt(vocabulary, width, depth, 1, length).model(backend="reference")
    count = sum(array.size for array in tied.weights.values()) + (width + 1) * vocabulary
    got = answer(vocabulary, length, width, depth)
    expect_close(f"the count for {(vocabulary, length, width, depth)}", got, count)


@exercise(
    "np.sort(scores)[-k] is the lowest score that stays. Set those below it to -np.inf.",
    "Subtract the highest score before np.exp, or a low temperature overflows.",
)
def top_k_probabilities(answer: Any, rng: Rng) -> None:
    (k,), temperature = sizes(rng, 1, least=1), float(rng.choice([1e-4, 0.7, 2]))
    (scores,) = normal(rng, (9,))
    kept, expected = scores.argsort()[-k:], np.zeros(9)
    expected[kept] = ops.Softmax().forward(scores[None, kept] / temperature)[0][0]
    expect_close("the result", answer(scores, temperature, k), expected)


@exercise(
    "A reshape never moves an entry. Which positions of x end up in head 0?",
    "Later positions land in earlier rows, past the causal mask. Reshape to (T, H, d), then transpose.",
)
def split_heads(answer: Any, rng: Rng) -> None:
    length, heads, width = sizes(rng, 3)
    (x,) = normal(rng, (length, heads * width))
    expect_close("the result", answer(x, heads), np.stack(np.hsplit(x, heads)))


@exercise("Take x[start : start + most] in a loop.", "The last part may be short: weigh each by its share.")
def accumulate(answer: Any, rng: Rng) -> str:
    most, parts = sizes(rng, 2, least=3)
    (x,), calls = normal(rng, (most * parts - int(rng.integers(most)), 4)), []

    def mean_gradient(part: Array) -> Array:
        expect(0 < len(part) <= most, f"a part must have from 1 to {most} rows, and one had {len(part)}")
        calls.append(len(part))
        return np.sin(part).mean(axis=0)

    expect_close("the gradient", answer(mean_gradient, x, most), np.sin(x).mean(axis=0))
    return expect_within("Calls", len(calls), ceil(len(x) / most))


@exercise(
    "The segments are the pairs in zip([0, *cuts], [*cuts, len(sizes)]).",
    "The inputs of later segments have been freed by then, so they do not count.",
)
def peak_with_cuts(answer: Any, rng: Rng) -> None:
    given = sizes(rng, 9, 1, 20)
    cuts = sorted(rng.choice(range(1, 9), rng.integers(4), replace=False).tolist())
    held, peak = {0, *cuts}, 0
    for layer in reversed(range(len(given))):  # play backward through
        held |= set(range(max(start for start in held if start <= layer), layer + 1))
        peak = max(peak, sum(given[i] for i in held))
        held.remove(layer)
    expect_close(f"the peak for sizes {given} and cuts {cuts}", answer(given, cuts), peak)


@exercise(
    "y is right. Is dx the gradient of that y?",
    "A generator moves on with each draw. Both calls must start from the same seed.",
)
def recomputed_dropout(answer: Any, rng: Rng) -> None:
    (x, dy), seed = normal(rng, (6, 8), (6, 8)), int(rng.integers(1000))
    mask = 2.0 * (np.random.default_rng(seed).random(x.shape) < 0.5)
    expect_each(answer(x, dy, seed), y=np.tanh(mask * x), dx=dy * mask / np.cosh(mask * x) ** 2)
