"""Every algorithm for the collectives, on threads and on MPI."""

import itertools
import time
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import pytest

from lbref.parallel import RankError, simulate
from lbref.ranks.comm.algorithms import ALGORITHMS


def values(rank, shape=(4, 5)):
    return np.random.default_rng(rank).normal(size=shape)


def collectives(comm):
    rank, size, equal = comm.rank, comm.size, np.testing.assert_array_equal
    everyone, root = [values(r) for r in range(size)], size - 1
    x = values(rank)
    np.testing.assert_allclose(total := comm.allreduce(x), sum(everyone), atol=1e-14)
    equal(comm.allreduce(x, op="max"), np.max(everyone, axis=0))
    equal(comm.bcast(x if rank == root else None, root), everyone[root])
    equal(comm.reduce_scatter(x, op="min"), np.array_split(np.min(everyone, axis=0), size)[rank])
    equal(comm.reduce_scatter([np.ones(r) for r in range(size)]), np.full(rank, size))
    equal(comm.scatter([np.arange(r) for r in range(size)] if rank == 0 else None), np.arange(rank))
    assert comm.reduce(rank, root) == (sum(range(size)) if rank == root else None)
    assert comm.allreduce(True) == size
    assert comm.share({"rank": rank}) == [{"rank": r} for r in range(size)]
    uneven = [list(range(r)) for r in range(size)]
    assert [piece.tolist() for piece in comm.allgather(np.arange(rank))] == uneven
    gathered = comm.gather(np.arange(rank), root)
    assert [piece.tolist() for piece in gathered] == uneven if rank == root else gathered is None
    for source, piece in enumerate(comm.alltoall([np.full(dest, rank) for dest in range(size)])):
        equal(piece, np.full(rank, source))
    equal(x, values(rank))
    return total.tobytes()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_collectives_give_the_same_bits_on_every_rank_and_run(run, algorithm):
    def chosen(comm):
        return collectives(comm.using(algorithm))

    bits = {*run(chosen), *run(chosen)}
    assert len(bits) == 1
    assert algorithm in ("auto", "native") or bits == set(simulate(3, chosen))


@pytest.mark.parametrize("size", [1, 2, 4, 7, 16])
def test_collectives_at_other_sizes(size):
    results = simulate(size, lambda comm: [collectives(comm.using(name)) for name in ALGORITHMS])
    assert results == [results[0]] * size


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        ("direct", [0, 2, 2, 2, 2, 2, 2, 2]),
        ("ring", [0, 14, 0, 0, 0, 0, 0, 0]),
        ("tree", [0, 8, 8, 0, 8, 0, 0, 0]),
        ("doubling", [0, 8, 8, 0, 8, 0, 0, 0]),
    ],
)
def test_each_algorithm_takes_its_own_routes(algorithm, expected):
    def talk(comm):
        comm.using(algorithm).group(range(8)).allreduce(np.zeros(8, "u1"))
        return comm.traffic

    first, *_, last = simulate(8, talk)
    assert first.bytes_to == expected
    assert last.messages == {"direct": 14, "ring": 14, "tree": 1, "doubling": 3}[algorithm]


def test_reductions_and_gathers_are_the_transports_own(run):
    def calls(comm):
        transport, seen = comm.endpoint.transport, set()

        def spy(context, signature, *buffers):
            seen.add((signature.kind, signature.op))
            return type(transport).collective(transport, context, signature, *buffers)

        with mock.patch.multiple(transport, collective=spy, send=None, post=None):
            x = values(comm.rank)
            comm.allreduce(x), comm.reduce(x, op="prod"), comm.reduce_scatter(x)
            comm.gather(x), comm.allgather(x[: comm.rank]), comm.bcast(x), comm.share(comm.rank)
        return seen

    assert run(calls)[0] == {
        *[("allreduce", "sum"), ("allreduce", "max"), ("reduce_scatter", "prod"), ("reduce_scatter", "sum")],
        *[("gather", ""), ("allgather", "")],
    }


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "i1", "u2", "i4", "i8"])
def test_reductions_follow_numpy_for_nan_and_overflow(run, dtype):
    terms = np.tile(np.array([[100, 1, 1, 2], [100, 2, 1, 2], [100, 3, 1, 2]], dtype), 64)
    if terms.dtype.kind in "fc":
        terms[[0, 1, 2], [1, 2, 3]] = np.nan

    def reduce(comm):
        with np.errstate(all="ignore"):
            for op, ufunc in ("sum", np.add), ("prod", np.multiply), ("max", np.maximum), ("min", np.minimum):
                expected = ufunc.reduce(terms, dtype=dtype)
                np.testing.assert_array_equal(comm.allreduce(terms[comm.rank], op), expected, strict=True)

    with warnings.catch_warnings(action="ignore"):
        run(reduce)


def test_overlapping_groups_have_collectives_of_their_own(run):
    def pairs(comm):
        groups = [comm.using("native").group(g) for g in ([1, 0], [1, 2], [2, 0, 1]) if comm.rank in g]
        for _ in range(2):
            buffers = [np.full(50_000, comm.rank + 1.0) for _ in groups]
            plans = [group.plan_allreduce(x).start() for group, x in zip(groups, buffers)]
            for plan in reversed(plans):
                plan.wait()
        return [
            (x[-1], np.hstack(g.allgather(np.full(g.rank, comm.rank))).tolist())
            for g, x in zip(groups, buffers)
        ]

    left, right, whole = (3, [0]), (5, [2]), (6, [0, 1, 1])
    assert run(pairs) == [[left, whole], [left, right, whole], [right, whole]]


def test_a_failure_spoils_no_later_run_of_any_group(run):
    def step(comm, culprit, late):
        group, x = comm.group([2, 1, 0]), comm.state.setdefault("x", np.empty(400_000))
        x[:] = 100 if culprit is not None else 1
        if comm.rank == culprit and not late:
            raise KeyError
        plan = group.plan_allreduce(x).start()
        if comm.rank == culprit:
            time.sleep(0.02)
            plan.test()
            raise KeyError
        plan.wait()
        group.barrier()
        return set(x)

    for culprit, late in itertools.product([0, 2], [False, True]):
        with pytest.raises(RankError, match=f"^rank {culprit} raised KeyError"):
            run(step, culprit, late)
        assert run(step, None, False) == [{3}] * 3


def test_a_reduce_scatter_holds_no_memory_between_uses():
    def held(comm):
        plan = comm.plan_reduce_scatter(np.zeros((2, 10**6), "u1"))
        comm.barrier()
        before = tracemalloc.get_traced_memory()[0]
        comm.barrier()
        plan.start().wait()
        comm.barrier()
        return before, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert max(simulate(2, held)[0]) < 4.5e6
    finally:
        tracemalloc.stop()
