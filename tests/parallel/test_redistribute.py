"""The communication op against plain indexing and its own adjoint, and its kernel against the op."""

from dataclasses import replace

import numpy as np
import pytest

import lbref as lb
from lbref.backend import Binding, Problem, Spec
from lbref.parallel import Grid, Partition, Redistribute, kernels
from lbref.parallel.local import AddBorders, MergeMoments, StackMoments

SHAPE, SIZE = (3, 2, 7, 5), 4


def cut(**groups):
    return Grid.of(lb.ParallelStrategy(**groups), SIZE).activation(SHAPE)


SAMPLES, TILES = cut(), cut(height_groups=2, width_groups=2)
HALOS = cut(height_groups=4).map(SHAPE, lambda b: (*b[:2], (max(b[2][0] - 3, 0), min(b[2][1] + 1, 7)), b[3]))
COPIES, ROOT = Partition.copies(SHAPE, range(SIZE), SIZE), Partition.copies(SHAPE, [1], SIZE)
TERMS = replace(COPIES, partial=True)
PATTERNS = {
    "shuffle": ((SAMPLES,), (TILES,)),
    "scatter": ((ROOT,), (TILES,)),
    "gather": ((TILES,), (ROOT,)),
    "halo": ((cut(height_groups=4),), (HALOS,)),
    "allgather": ((TILES,), (COPIES,)),
    "reduce-scatter": ((TERMS,), (SAMPLES,)),
    "allreduce": ((TERMS,), (COPIES,)),
    "from copies": ((Partition.copies(SHAPE, [0, 2], SIZE),), (TILES,)),
    "with a gap": ((TILES.only(lambda rank: rank),), (SAMPLES,)),
    "several": ((SAMPLES, ROOT), (TILES, HALOS, TILES)),
}


def draw(rng, partitions):
    """Each rank's part of each tensor, and the sum of the tensors that these parts stand for."""
    parts, total = [[] for _ in range(SIZE)], np.zeros(SHAPE)
    for partition in partitions:
        shared = rng.normal(size=SHAPE)
        for rank in range(SIZE):
            part = (rng.normal(size=SHAPE) if partition.partial else shared)[partition.region(rank)]
            parts[rank].append(part)
            total[partition.region(rank)] += part * (partition.partial or partition.counts(rank))
    return parts, total


@pytest.mark.parametrize("pattern", PATTERNS)
def test_forward_backward_and_kernel(pattern, rng):
    sources, targets = PATTERNS[pattern]
    x, total = draw(rng, sources)
    dy = [[rng.normal(size=target.local_shape(rank)) for target in targets] for rank in range(SIZE)]

    def run(comm):
        op = Redistribute(sources, targets, comm.rank).on(comm)
        y, saved = op.forward(*x[comm.rank])
        assert comm.traffic.bytes_to == [8 * op.messages().get(peer, 0) for peer in range(SIZE)]
        dx = op.backward(saved, *dy[comm.rank])

        problem = Problem.of(op, [Spec(part.shape, part.dtype) for part in x[comm.rank]])
        binding = Binding(kernels.plan(problem, lb.get_backend("reference"), comm), x[comm.rank])
        comm.traffic.reset()
        planned = [*binding.forward(), *binding.backward(*dy[comm.rank])]
        assert comm.traffic.messages == len(op.messages()) + len(op.messages(backward=True))
        added = binding.backward(*dy[comm.rank], onto={0: x[comm.rank][0]})[0]
        for got, expected in zip([*planned, added], [*y, *dx, dx[0] + x[comm.rank][0]], strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-13)
        return y, dx

    y, dx = zip(*lb.simulate(SIZE, run))
    for rank in range(SIZE):
        for got, target in zip(y[rank], targets):
            np.testing.assert_allclose(got, total[target.region(rank)], atol=1e-13)

    def inner(a, b):
        return sum(np.vdot(i, j) for left, right in zip(a, b) for i, j in zip(left, right))

    assert inner(y, dy) == pytest.approx(inner(x, dx), rel=1e-12)


def test_merged_moments_are_those_of_all_the_values(rng):
    parts = [rng.normal(1e6 * i, size=(count, 3)) for i, count in enumerate((5, 0, 1, 9))]
    table = np.concatenate([StackMoments().forward(*lb.ops.Moments().forward(x)[0])[0] for x in parts])
    (mean, variance), _ = MergeMoments((5, 0, 1, 9)).forward(table)
    np.testing.assert_allclose(
        [mean, variance], [f(np.concatenate(parts), 0) for f in (np.mean, np.var)], 1e-13
    )


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (MergeMoments((3, 0, 5)), [(3, 2, 4)]),
        (StackMoments(), [(3,), (3,)]),
        (AddBorders((((0, 2), (0, 1)), ((1, 2), (0, 3)))), [(2, 3), (2, 1), (1, 3)]),
    ],
)
def test_gradients_of_the_local_ops(op, shapes, rng):
    assert lb.gradcheck(op, *[rng.normal(size=shape) for shape in shapes]).passed
