"""Answers to the parallel exercises that are right but wasteful, or that go round the question."""

import numpy as np
import pytest

import lbref as lb
from lbref import course


def tree_reduce(comm, x):
    return comm.send(x, 0) if comm.rank else x + sum(comm.recv(peer) for peer in range(1, comm.size))


def doubling_allreduce(comm, x):
    return comm.allreduce(x)


def allgather_backward(comm, dy):
    return np.split(comm.allreduce(dy), comm.size)[comm.rank]


def bucketed_allreduce(comm, gradients):
    return [comm.allreduce(gradient) for gradient in gradients]


def sharded_momentum(comm, w, term, velocity):
    whole = 0.9 * np.concatenate(comm.allgather(velocity)) + comm.allreduce(term)
    return w - 0.1 * whole, np.array_split(whole, comm.size)[comm.rank]


def halo_backward(comm, dpadded, width):
    comm.send(dpadded, (comm.rank + 1) % comm.size)


def read_slab(path, rank, size):
    return np.array_split(np.load(path), size)[rank].copy()


def overlap_score(comm, guess, truth):
    guess, truth = (np.concatenate(comm.allgather(x)) for x in (guess, truth))
    return (guess & truth).sum() / (guess | truth).sum()


def paired_layers(comm, x, w1, w2):
    return comm.allreduce(np.maximum((x[:, None] * np.tile(w1, (4, 1, 1))[:, None]).sum(-1)[0], 0) @ w2.T)


def stationary_y_backward(comm, x, w, dy):
    return comm.reduce_scatter(np.split(dy @ w, comm.size, axis=1)).ravel()


def rows_from_samples(comm, x):
    return np.split(np.concatenate(comm.allgather(x)), comm.size, axis=1)[comm.rank]


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (tree_reduce, "over budget. Most messages to one rank"),
        (doubling_allreduce, "comm has no allreduce"),
        (allgather_backward, "over budget. Most bytes"),
        (bucketed_allreduce, "over budget. Most messages"),
        (sharded_momentum, "over budget. Most bytes"),
        (halo_backward, "rank 0 waits for rank 1"),
        (read_slab, "over budget. Bytes of memory"),
        (overlap_score, "over budget. Most bytes"),
        (paired_layers, "over budget. Bytes of memory"),
        (stationary_y_backward, "a list or tuple of 2 arrays"),
        (rows_from_samples, "over budget. Most bytes"),
    ],
)
def test_it_is_refused_with_the_reason(answer, complaint):
    verdict = course.check(answer, seed=0)
    assert not verdict and complaint in verdict.message


@pytest.mark.parametrize("axis", ["sample", "height", "filter"])
def test_no_one_strategy_is_frugal_for_every_shape(axis):
    def frugal_strategy(samples, channels, side):
        return lb.ParallelStrategy(**{f"{axis}_groups": 4})

    assert "over budget" in course.check(frugal_strategy, seed=0).message


def test_a_failure_on_ranks_shows_the_students_lines_and_not_the_judges():
    def tree_reduce(comm, x):
        return np.split(x, 1000)

    def frugal_strategy(samples, channels, side):
        return lb.ParallelStrategy(height_groups=3)

    messages = [course.check(f, seed=0).message for f in (tree_reduce, doubling_allreduce, frugal_strategy)]
    assert "np.split(x, 1000)" in messages[0] and "comm.allreduce(x)" in messages[1]
    assert [message.count("File ") for message in messages] == [1, 1, 0]
    assert "Traceback" not in messages[2] and "4 ranks" in messages[2]
