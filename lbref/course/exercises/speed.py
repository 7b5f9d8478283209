"""Fast kernels on the CPU and the GPU, and narrow numbers."""

from functools import partial
from typing import Any

import numpy as np

from ... import ops
from ...ops.bfloat16 import to_bfloat16
from ..checking import Rng, exercise, expect, expect_close, expect_within, normal, sizes, with_peak_memory


@exercise(
    "Add one half of the vector to the other, until one entry is left.",
    "terms[::2] and terms[1::2] are halves too.",
)
def pairwise_sum(answer: Any, rng: Rng) -> str:
    depth, results = int(rng.integers(6, 13)), []
    terms = rng.random(2**depth, np.float32)

    def add(a: Any, b: Any) -> Any:
        results.append(np.add(a, b, dtype=np.float32))
        return results[-1]

    total = np.squeeze(answer(terms, add))
    expect_close("the sum", total, terms.sum(dtype=np.float64), depth * 2.0**-24)
    additions = sum(map(np.size, results))
    expect(additions >= len(terms) - 1, f"add made only {additions} of the {len(terms) - 1} additions")
    return expect_within("calls of add", len(results), depth)


@exercise(
    "There are n * k * m terms, at two flop each.",
    "An entry is 4 bytes. Take the larger of the two times.",
    trials=30,
)
def product_seconds(answer: Any, rng: Rng) -> None:
    n, k, m = (2 ** rng.integers(0, 12, 3)).tolist()
    peak, bandwidth = rng.uniform(5e10, 2e11), rng.uniform(1e10, 4e10)
    expected = max(2 * n * k * m / peak, 4 * (n * k + k * m + n * m) / bandwidth)
    expect_close(f"the time for {n=}, {k=}, {m=}", answer(n, k, m, peak, bandwidth), expected)


@exercise(
    "Both terms are about a million. How far apart are float32 numbers there?",
    "Shifting x leaves its variance alone. Shift by the mean, or for a single pass by any typical entry.",
)
def variance(answer: Any, rng: Rng) -> None:
    x = rng.normal(rng.uniform(1000, 3000), 1, 4096).astype(np.float32)
    got = answer(x)
    expect_close("the variance", got, x.var(dtype=np.float64), 1e-4)
    expect(np.asarray(got).dtype == np.float32, f"the result must be float32, got {np.asarray(got).dtype}")


@exercise(
    "Keep the time at which the GPU is next free.",
    "A kernel starts at the later of that time and the end of its own launch.",
)
def finish_time(answer: Any, rng: Rng) -> None:
    durations, launch = rng.exponential(size=rng.integers(5, 20)), rng.uniform(0.5, 1.5)
    # Some kernel is the last to wait for its launch, and from then on the GPU is never idle.
    expected = max((i + 1) * launch + durations[i:].sum() for i in range(len(durations)))
    expect_close("the time", answer(durations.tolist(), launch), expected)


@exercise(
    "One tap is a (F, C) matrix times a shifted view of x. Add up the taps' products.",
    "np.tensordot(kernel[:, :, u, v], x[:, u : u + m, v : v + m], 1) is one tap's share.",
    trials=3,
)
def implicit_gemm(answer: Any, rng: Rng) -> str:
    (channels, filters), (k,), (n,) = sizes(rng, 2, 12, 16), sizes(rng, 1, 4, 5), sizes(rng, 1, 40, 48)
    x, kernel = normal(rng, (channels, n, n), (filters, channels, k, k))
    y, peak = with_peak_memory(partial(answer, x, kernel))
    expect_close("y", y, ops.Convolution().forward(x[None], kernel)[0][0])
    return expect_within("bytes of memory", peak, 3 * (x.nbytes + y.nbytes))


@exercise(
    "The recording holds the array that buffer named at that time, and not the name.",
    "Copy the gradient into the old array.",
    writes=True,
)
def captured_descent(answer: Any, rng: Rng) -> None:
    (start, gradients), replays = normal(rng, (5,), (3, 5)), []

    def record(function: Any, *arguments: Any) -> Any:
        return lambda: replays.append(function(*arguments))

    step = answer(weights := start.copy(), record)
    for gradient in gradients:
        step(gradient)
    expect_close("weights", weights, start - gradients.sum(axis=0))
    expect(len(replays) == len(gradients), f"each of 3 steps must replay once, got {len(replays)} replays")


@exercise(
    "Clearing the low 16 bits rounds towards zero. Add something first.",
    "Add 0x7FFF, and 1 more if bit 16 is set: then a tie carries only when the kept part is odd.",
)
def round_to_bfloat16(answer: Any, rng: Rng) -> None:
    x = (rng.normal(size=100) * 10.0 ** rng.integers(-20, 20, 100)).astype(np.float32)
    ties = (x.view(np.uint32) & 0xFFFF0000 | 0x8000).view(np.float32)
    for what, values in ("ordinary numbers", x), ("ties", ties):
        got = np.asarray(answer(values))
        expect(got.dtype == np.float32, f"the result must be float32, got {got.dtype}")
        expect_close(f"the rounding of {what}", got, to_bfloat16(values), 0)


@exercise("2.25 must become 3 a quarter of the time.", "Add a uniform number from [0, 1), and round down.")
def round_at_random(answer: Any, rng: Rng) -> None:
    x = np.broadcast_to(rng.uniform(-3, 3, 6), (20_000, 6))
    got = np.asarray(answer(x, rng))
    expect(got.shape == x.shape, f"the result must have shape {x.shape}, got {got.shape}")
    expect(
        ((got == np.floor(x)) | (got == np.ceil(x))).all(), "every result must be an integer next to its x"
    )
    # Seven standard errors, so that a right answer all but never fails.
    means = got.mean(axis=0)
    expect(
        np.abs(means - x[0]).max() < 7 * 0.5 / len(x) ** 0.5,
        f"{x[0].round(2)} gave means of {means.round(2)}",
    )


@exercise("What is np.array([3], np.uint8) - 5?", "Widen first, and then subtract.")
def coded_product(answer: Any, rng: Rng) -> None:
    (batch, inputs, outputs), shift = sizes(rng, 3, 4, 9), int(rng.integers(100, 156))
    codes = rng.integers(256, size=(batch, inputs), dtype=np.uint8)
    weights = rng.integers(-127, 128, (outputs, inputs), dtype=np.int8)
    expect_close("the sum", answer(codes, shift, weights), (codes.astype(int) - shift) @ weights.T, 0)
