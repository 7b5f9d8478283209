"""Week 4: collectives, and data parallelism."""

from math import ceil, log2
from typing import Any

import numpy as np

from ..checking import Rng, exercise, expect_within, normal, sizes
from ..ranks import run


@exercise(
    "Play tree_broadcast backwards: the longest distance first, with every "
    "send a receive, and every copy a sum.",
    "The rank at rank + distance may not exist. A rank that has sent its sum is finished.",
)
def tree_reduce(answer: Any, rng: Rng) -> str:
    ranks, n = sizes(rng, 2, 3, 9)
    x = normal(rng, *[(n,)] * ranks)
    outcome = run(answer, x, collectives=False).expect([sum(x)])
    received = np.sum([traffic.messages_to for traffic in outcome.traffic], axis=0).max()
    depth = expect_within("Most messages to one rank", int(received), ceil(log2(ranks)))
    return f"{outcome.within(bytes=8 * n, messages=1)}\n{depth}"


@exercise(
    "After round i, a rank should hold the sum over a group of 2**i ranks.",
    "At distances 1, 2, 4, ..., swap sums with rank ^ distance. sendrecv cannot deadlock.",
)
def doubling_allreduce(answer: Any, rng: Rng) -> str:
    rounds, n = sizes(rng, 2, 1, 4)
    x = normal(rng, *[(n,)] * 2**rounds)
    outcome = run(answer, x, collectives=False).expect([sum(x)] * len(x))
    return outcome.within(bytes=8 * n * rounds, messages=rounds)


@exercise(
    "How many ranks used a copy of this rank's x? What forward shares, backward sums.",
    "An allreduce and then a slice is right, but sends twice what the matrices above call for.",
)
def allgather_backward(answer: Any, rng: Rng) -> str:
    ranks, n = sizes(rng, 2)
    dy = normal(rng, *[(ranks * n,)] * ranks)
    return run(answer, dy).expect(np.split(sum(dy), ranks)).within(bytes=8 * n * (ranks - 1))


@exercise(
    "Try it on paper with one sample on rank 0 and three on rank 1. What weight does each sample get?",
    "Add up sums, not means, and divide once. A rank does not know the "
    "size of the whole batch until it asks.",
)
def least_squares_gradient(answer: Any, rng: Rng) -> str:
    ranks, n = sizes(rng, 2, 3, 6)
    counts = rng.permutation(ranks) + 1
    x, y = normal(rng, *[(count, n) for count in counts]), normal(rng, *[(count,) for count in counts])
    (w,), all_x, all_y = normal(rng, (n,)), np.concatenate(x), np.concatenate(y)
    outcome = run(answer, x, y, [w] * ranks).expect([all_x.T @ (all_x @ w - all_y) / len(all_x)] * ranks)
    return outcome.within(bytes=16 * (n + 2 * ranks))


@exercise(
    "Flatten the arrays into one, and make a single allreduce.",
    "np.cumsum of the sizes says where to cut the sum up again.",
)
def bucketed_allreduce(answer: Any, rng: Rng) -> str:
    ranks, count = sizes(rng, 2, 3, 6)
    shapes = [tuple(sizes(rng, ndim)) for ndim in sizes(rng, count, 1, 3)]
    gradients = [normal(rng, *shapes) for _ in range(ranks)]
    outcome = run(answer, gradients).expect([[sum(parts) for parts in zip(*gradients)]] * ranks)
    entries = sum(gradient.size for gradient in gradients[0])
    return outcome.within(bytes=16 * (ranks - 1) * ceil(entries / ranks), messages=2 * (ranks - 1))


@exercise(
    "An allreduce is a reduce-scatter and then an allgather. Put the update between them.",
    "comm.reduce_scatter cuts an array as np.array_split does. Cut w in the same way.",
)
def sharded_momentum(answer: Any, rng: Rng) -> str:
    ranks, n = *sizes(rng, 1), int(rng.integers(40, 80))
    w, velocity, *terms = normal(rng, *[(n,)] * (2 + ranks))
    after = 0.9 * velocity + sum(terms)
    outcome = run(answer, [w] * ranks, terms, np.array_split(velocity, ranks))
    outcome.expect([(w - 0.1 * after, shard) for shard in np.array_split(after, ranks)])
    return outcome.within(bytes=16 * (ranks - 1) * ceil(n / ranks), messages=2 * (ranks - 1))
