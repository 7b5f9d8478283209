"""Week 5: splits by position, by channel and by filter."""

import itertools
import tempfile
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from ...ops.boxes import block
from ...ops.window import slide
from ..checking import Rng, exercise, expect, expect_close, expect_within, normal, sizes, with_peak_memory
from ..ranks import run


def _blocks(x: Any, ranks: int, axis: int = 0) -> list[Any]:
    return np.array_split(x, ranks, axis)


def _reaches(n: int, ranks: int, width: int) -> list[slice]:
    """Each rank's block with its halo, in a signal that is padded by ``width``."""
    return [slice(start, stop + 2 * width) for start, stop in (block(n, ranks, r) for r in range(ranks))]


@exercise(
    "Tap u of output i reads i * stride + u * dilation - padding. Take the first tap of "
    "the first output, and the last of the last.",
    "stop is one past the last output. Padding is not fetched: clip both ends to 0..n.",
    trials=30,
)
def needed_inputs(answer: Any, rng: Rng) -> None:
    (k, stride, dilation), n = sizes(rng, 3, 1, 3), int(rng.integers(12, 20))
    padding = int(rng.integers(dilation * (k - 1) + 1))
    (axis,) = slide((n,), k, stride, padding, dilation)
    start, stop = sorted(rng.choice(axis.outputs + 1, 2, replace=False).tolist())
    read = axis.positions()[start:stop]
    what = f"the range for outputs {start}:{stop} with {n=}, {k=}, {stride=}, {padding=}, {dilation=}"
    got = answer(start, stop, n, k, stride, padding, dilation)
    expect_close(what, got, np.clip([read.min(), read.max() + 1], 0, n))


@exercise(
    "Every rank can work out every rank's block, and so what each needs. Send a peer "
    "the overlap of its needs with your block.",
    "Start all the sends with isend, then receive, then wait. Skip the overlaps that are empty.",
)
def wide_halo(answer: Any, rng: Rng) -> str:
    ranks, n, width = *sizes(rng, 1, 5, 8), *sizes(rng, 1, 2, 3), int(rng.integers(1, 7))
    (x,) = normal(rng, (ranks * n,))
    outcome = run(answer, _blocks(x, ranks), [width] * ranks, collectives=False)
    outcome.expect([np.pad(x, width)[reach] for reach in _reaches(len(x), ranks, width)])
    return outcome.within(bytes=16 * width, messages=2 * ceil(width / n))


@exercise(
    "An entry at the edge of a block is used twice: by its owner, and as a neighbour's halo.",
    "What forward shares, backward sums. Look at the assignments.",
)
def halo_backward(answer: Any, rng: Rng) -> str:
    ranks, width = sizes(rng, 2, 2, 4)
    n = ranks * width + int(rng.integers(12))
    reaches, dx = _reaches(n, ranks, width), np.zeros(n + 2 * width)
    dpadded = normal(rng, *[dx[reach].shape for reach in reaches])
    for reach, term in zip(reaches, dpadded):
        dx[reach] += term
    outcome = run(answer, dpadded, [width] * ranks, collectives=False).expect(
        _blocks(dx[width:-width], ranks)
    )
    return outcome.within(bytes=16 * width, messages=2)


@exercise(
    "Exchange rows first. Then exchange the columns of the taller block.",
    "Your left neighbour has by then fetched the corner that you need. Row "
    "neighbours are comm.rank ± columns.",
)
def with_corners(answer: Any, rng: Rng) -> str:
    (rows, columns), (height, width) = sizes(rng, 2, 2, 3), sizes(rng, 2)
    (x,) = normal(rng, (rows * height, columns * width))
    reaches = itertools.product(_reaches(len(x), rows, 1), _reaches(x.shape[1], columns, 1))
    expected = [np.pad(x, 1)[reach] for reach in reaches]
    blocks = [part for band in _blocks(x, rows) for part in _blocks(band, columns, 1)]
    outcome = run(answer, blocks, [columns] * len(blocks), collectives=False).expect(expected)
    return outcome.within(bytes=16 * (height + width + 2), messages=min(rows - 1, 2) + min(columns - 1, 2))


@exercise(
    'np.load(path, mmap_mode="r") reads nothing until it is indexed.',
    "A slice of a memory map is still a view of the file. np.array copies it into memory.",
    trials=3,
)
def read_slab(answer: Any, rng: Rng) -> str:
    ranks, depth = int(rng.integers(4, 8)), int(rng.integers(40, 60))
    rank, volume = int(rng.integers(ranks)), rng.random((depth, 64, 64))
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := str(Path(folder, "volume.npy")), volume)
        answer(path, rank, ranks)  # a first call may import modules
        slab, peak = with_peak_memory(lambda: answer(path, rank, ranks))
        expect_close(f"slab {rank} of {ranks}, from a depth of {depth},", slab, _blocks(volume, ranks)[rank])
        mapped = getattr(slab, "filename", None) or isinstance(slab.base, np.memmap)  # a copy has neither
        expect(slab.flags.writeable and not mapped, "the slab is still a view of the file")
    return expect_within("Bytes of memory", peak, slab.nbytes + 100_000)


@exercise(
    "What does a rank contribute if its slab holds one marked voxel, or none?",
    "A ratio of sums is not the mean of the ratios. Reduce the two counts, in one array, and divide last.",
)
def overlap_score(answer: Any, rng: Rng) -> str:
    (ranks,) = sizes(rng, 1)
    guess, truth = rng.random((2, 13, 6, 6)) < np.linspace(0.4, 0.95, 13)[:, None, None]
    outcome = run(answer, _blocks(guess, ranks), _blocks(truth, ranks))
    outcome.expect([(guess & truth).sum() / (guess | truth).sum()] * ranks)
    return outcome.within(bytes=16 * ranks, messages=2 * (ranks - 1))


@exercise(
    "dw needs all of x, which forward has gathered already. It needs no message.",
    "dy @ w has every channel, but only this rank's filters: it is one term of a "
    "sum. Give reduce_scatter a list of pieces.",
)
def stationary_y_backward(answer: Any, rng: Rng) -> str:
    ranks, samples, channels, filters = sizes(rng, 4)
    shapes = (samples, ranks * channels), (ranks * filters, ranks * channels), (samples, ranks * filters)
    x, w, dy = normal(rng, *shapes)
    outcome = run(answer, [x] * ranks, _blocks(w, ranks), _blocks(dy, ranks, 1))
    outcome.expect(list(zip(_blocks(dy @ w, ranks, 1), _blocks(dy.T @ x, ranks))))
    return outcome.within(bytes=8 * samples * channels * (ranks - 1), messages=ranks - 1)


@exercise(
    "x @ w1.T is a block of the hidden layer's columns, and a ReLU needs nothing else.",
    "Those are just the columns that this rank's w2 reads. Its product is one term of y.",
    trials=3,
)
def paired_layers(answer: Any, rng: Rng) -> str:
    (ranks, n), samples, hidden = sizes(rng, 2, 3, 5), 60, 600
    x, w1, w2 = normal(rng, (samples, n), (ranks * hidden, n), (n, ranks * hidden))
    y = np.maximum(x @ w1.T, 0) @ w2.T
    outcome, peak = with_peak_memory(
        lambda: run(answer, [x] * ranks, _blocks(w1, ranks), _blocks(w2, ranks, 1))
    )
    sent = outcome.expect([y] * ranks).within(
        bytes=16 * y.size * (ranks - 1) // ranks, messages=2 * (ranks - 1)
    )
    held = expect_within("Bytes of memory on all ranks", peak, 3 * 8 * ranks * samples * hidden)
    return f"{sent}\n{held}"


@exercise(
    "Set x to 0. What should come out, and what does?",
    "Each rank's product is a term of a sum. Add the bias to one term only, or its own block after the sum.",
)
def stationary_x_with_bias(answer: Any, rng: Rng) -> str:
    ranks, samples, channels, filters = sizes(rng, 4)
    x, w, bias = normal(
        rng, (samples, ranks * channels), (ranks * filters, ranks * channels), (ranks * filters,)
    )
    outcome = run(answer, _blocks(x, ranks, 1), _blocks(w, ranks, 1), [bias] * ranks)
    outcome.expect(_blocks(x @ w.T + bias, ranks, 1))
    return outcome.within(bytes=8 * samples * filters * (ranks - 1), messages=ranks - 1)
