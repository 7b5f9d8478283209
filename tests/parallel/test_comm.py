"""Every case is a rank function that runs unchanged on threads and on MPI."""

import re
import time
import traceback

import numpy as np
import pytest

from lbref.parallel import Cluster, MismatchError, RankError, simulate
from lbref.ranks.comm import Communicator, PeerFailed
from lbref.ranks.comm.deadlock import Need, Report, find_deadlock
from lbref.ranks.comm.endpoint import REPORT_AFTER, Endpoint
from lbref.ranks.comm.threads import Switchboard, ThreadTransport
from tests.parallel.test_collectives import values


def test_a_long_message_touches_nothing_beyond_its_receiver(run):
    def overrun(comm):
        memory = np.zeros(1 << 17)
        if comm.rank == 0:
            comm.plan_exchange([(1, memory + 1)], []).start().wait()
        if comm.rank == 1:
            with pytest.raises(MismatchError, match="expected 524288 bytes from rank 0, which sent 1048576"):
                comm.plan_exchange([], [(0, memory[: 1 << 16])]).start().wait()
            raise KeyError(f"{memory.sum():.0f} overwritten")

    with pytest.raises(RankError, match="'0 overwritten"):
        run(overrun)


@pytest.mark.slow
def test_messages_of_over_2_gib(mpiexec):
    def talk(comm):
        x = np.zeros(2**31 + 24, "u1")  # untouched pages cost nothing
        x[[0, 2**31 - 1, -1]] = 7 * comm.rank
        pieces = [(1 - comm.rank, x)]
        comm.plan_exchange(pieces * comm.rank, pieces * (1 - comm.rank)).start().wait()
        planned = x[[0, 1, 2**31 - 1, -1]].tolist()
        if comm.rank:
            return comm.send(x, 0)
        del x, pieces
        return planned, comm.recv(1)[[0, 1, 2**31 - 1, -1]].tolist()

    with Cluster(2) as cluster:
        assert cluster.run(talk, timeout=200)[0] == ([7, 0, 7, 7],) * 2


def test_a_late_rank_among_many_costs_one_report_each(monkeypatch):
    letters, post = [], ThreadTransport.post
    monkeypatch.setattr(ThreadTransport, "post", lambda *message: letters.append(1) or post(*message))

    def late(comm):
        time.sleep(2 * REPORT_AFTER * (comm.rank == 0))
        return comm.allreduce(1)

    assert simulate(256, late, timeout=60) == [256] * 256
    assert len(letters) == 2 * 255  # to finish


def test_any_layout_arrives_with_its_values_and_is_writable(run):
    def exchange(comm):
        block = values(0, (3, 4))
        views = [np.asfortranarray(block), block[:, -1:], block[::-1, ::2], np.broadcast_to(block[0], (2, 4))]
        for view in [*views, block.astype(">f4"), block[:0], np.float32(2)]:
            for got in comm.sendrecv(view, (comm.rank + 1) % 3, (comm.rank - 1) % 3), comm.bcast(view):
                np.testing.assert_array_equal(got, view, strict=True)
                got += 1
            np.testing.assert_allclose(comm.allreduce(view), 3 * view, rtol=1e-6)

    run(exchange)


def test_arguments_are_each_ranks_own(run):
    def descend(comm, weights):
        weights["w"] -= comm.rank
        comm.barrier()
        return weights["w"][0]

    weights = {"w": np.ones(100_000)}
    weights["w"].flags.writeable = False
    assert run(descend, weights) == [1, 0, -1]


def test_messages_match_by_tag_and_order(run):
    def talk(comm):
        if comm.rank == 0:
            data = np.zeros(300_000)
            requests = []
            for tag in (7, 7, 3):
                data += 1
                requests.append(comm.isend(data, 1, tag))
            return [request.wait() for request in requests]
        if comm.rank == 1:
            first, second = comm.irecv(0, 7), comm.irecv(0, 7)
            return [comm.recv(0, 3)[-1], second.wait()[-1], first.wait()[-1]]
        return None

    assert run(talk)[1] == [3, 2, 1]


def test_groups_are_made_by_their_members_alone(run):
    def pair(comm):
        if comm.rank == 1:
            return None
        group = comm.group([2, 0])
        assert group is comm.group((2, 0))
        return group.rank, group.allreduce(comm.rank), group.bcast(comm.rank), comm.traffic.bytes_to[1]

    assert run(pair) == [(1, 2, 2, 0), None, (0, 2, 2, 0)]


def test_traffic_matrix(run):
    def talk(comm):
        comm.barrier()
        comm.sendrecv(np.zeros(comm.rank + 1), (comm.rank + 1) % 3, (comm.rank - 1) % 3)
        ring = comm.traffic.copy()
        comm.traffic.reset()
        comm.allreduce(np.zeros(300))
        return ring.bytes_to, comm.traffic.bytes, comm.traffic.messages

    rings, sent, messages = zip(*run(talk))
    assert rings == ([0, 8, 0], [0, 0, 16], [24, 0, 0])
    assert (sent, messages) == ((3200,) * 3, (4,) * 3)  # 2 (P - 1) / P of 2400 bytes


def test_plans_replay_and_may_be_waited_for_in_any_order(run):
    def train(comm):
        rank = comm.rank
        big, small, edge, halo, total = (np.empty(n) for n in (100_001, 2, 5, 5, rank))
        outs, pieces = [np.empty(5) for _ in range(3)], [np.empty(r) for r in range(3)]
        plans = [
            comm.plan_allreduce(big),
            comm.plan_exchange([((rank + 1) % 3, edge)], [((rank - 1) % 3, halo)]),
            comm.plan_allreduce(small, "max"),
            comm.plan_allgather(edge, outs),
            comm.plan_reduce_scatter(pieces, total),
        ]
        for step in range(5):
            for buffer in big, small, edge, *pieces:
                buffer[:] = rank + step
            for plan in plans:
                plan.start()
            for index in np.random.default_rng([rank, step]).permutation(len(plans)):
                plans[index].wait()
            assert (big == 3 + 3 * step).all() and (total == 3 + 3 * step).all() and (small == 2 + step).all()
            assert (halo == (rank - 1) % 3 + step).all()
            assert [out[0] for out in outs] == [step, step + 1, step + 2]

    run(train)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda c: c.allreduce(np.ones(5 + (c.rank == 0), "f4")), r"rank 0: .*\(6,\).*ranks 1, 2: .*\(5,\)"),
        (lambda c: c.allreduce(np.ones(6, "f8" if c.rank == 1 else "f4")), "float32.*rank 1: .*float64"),
        (lambda c: c.barrier() if c.rank else c.bcast(1), "rank 0: bcast.*ranks 1, 2: barrier"),
        (lambda c: c.gather(1, root=c.rank % 2), "root=0.*rank 1: .*root=1"),
        (lambda c: c.scatter([1, 2]), "rank 0: expected one piece for each of the 3 ranks, got 2"),
        (lambda c: c.allgather(None if c.rank == 2 else 1), "rank 2: .*expected an array"),
        (
            lambda c: c.agree(f"a batch of {8 - c.rank // 2}"),
            "ranks 0, 1: a batch of 8.*rank 2: a batch of 7",
        ),
    ],
)
def test_a_mismatch_is_the_same_error_on_all_ranks_before_data_moves(run, call, expected):
    def attempt(comm):
        try:
            call(comm)
        except MismatchError as error:
            return str(error), comm.traffic.bytes, comm.allreduce(1)

    ((message, sent, afterwards),) = set(run(attempt))
    assert re.search(expected, message, re.DOTALL)
    assert (sent, afterwards) == (0, 3)


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (
            lambda c: c.send([1], (c.rank + 1) % 3),
            r"rank 2 waits for rank 0 in send\(dest=0, tag=0\) \(<lambda>",
        ),
        (lambda c: c.rank or c.recv(1), "rank 0 waits for rank 1 in recv.*rank 1 waits .* having returned"),
        (lambda c: c.rank or c.send(1, 0), "rank 0 waits for rank 0 in send"),
        (lambda c: c.send(1, 1, tag=1) if c.rank == 0 else c.rank == 1 and c.recv(0, tag=2), "tag=1.*tag=2"),
        (lambda c: c.rank == 1 or c.allreduce(1), "rank . waits for rank 1 in allreduce"),
        (lambda c: c.rank or (c.isend(1, 1) and None), "isend.* unfinished"),
        (
            lambda c: c.recv(0) if c.rank == 1 else c.plan_allreduce(np.ones(9), name="dw").start().wait(),
            "in dw",
        ),
        (
            lambda c: c.plan_allreduce(np.ones(9 + 3 * c.rank)).start().wait(),
            r"disagree.*allreduce.sum. of \d+ f",
        ),
        (lambda c: c.using("ring").plan_allreduce(np.ones(9 + 3 * c.rank)).start().wait(), r"expected \d+ b"),
        (lambda c: c.plan_allreduce(np.ones(9)).start().wait() if c.rank else c.barrier(), "disagree"),
        (lambda c: c.rank == 1 or c.group([2, 1, 0]).barrier(), "rank 2 waits for rank.* 1 in barrier"),
        (lambda c: c.using("fast"), "algorithm must be one of"),
        (lambda c: c.send(1, 3), "dest=3 must be a rank from 0 to 2"),
        (lambda c: c.plan_allreduce(np.ones((4, 4))[:, 1]), "C-contiguous"),
        (lambda c: c.group([0, 0, 1, 2]), "no rank twice"),
    ],
)
def test_a_mistake_is_explained_and_the_next_run_works(run, mistake, expected):
    with pytest.raises(RankError, match=f"(?s){expected}"):
        run(mistake)
    assert run(lambda comm: comm.allreduce(comm.rank)) == [3, 3, 3]


def test_the_rank_that_raised_is_blamed_with_its_traceback(run):
    def divide(comm):
        share = 1 / (comm.rank - 1)
        return comm.allreduce(share)

    with pytest.raises(RankError, match="^rank 1 raised ZeroDivisionError") as caught:
        run(divide)
    assert caught.value.ranks == (1,)
    assert "share = 1 / (comm.rank - 1)" in str(caught.value) and "PeerFailed" not in str(caught.value)


def test_slow_ranks_are_not_a_deadlock(run):
    def relay(comm):
        for slow in range(3):  # every rank ends up holding an old report of every other
            time.sleep(2 * REPORT_AFTER * (comm.rank == slow))
            total = comm.allreduce(1)
        return total

    assert run(relay) == [3, 3, 3]


def test_only_a_cycle_of_unmet_needs_is_a_deadlock():
    def waiting(me, peer, sent):
        return Report("in recv", [Need((peer,), ("send", me, 0), 1)], {("send", peer, 0): sent})

    assert find_deadlock({0: waiting(0, 1, sent=0), 1: waiting(1, 0, sent=0)}, 0)
    assert not find_deadlock({0: waiting(0, 1, sent=1), 1: waiting(1, 0, sent=0)}, 0)
    assert not find_deadlock({0: waiting(0, 1, sent=0), 1: waiting(1, 2, sent=0)}, 0)


def test_a_timeout_shows_where_each_rank_was(run):
    def dawdle(comm):
        while comm.rank == 1:
            time.sleep(0.01)
        comm.barrier()

    with pytest.raises(RankError, match=r"(?s)timed out.*ranks 0, 2:.*barrier.*rank 1:.*in dawdle"):
        run(dawdle, timeout=1)
    assert run(lambda comm: comm.allreduce(1)) == [3, 3, 3]


def test_all_ranks_are_located_before_any_is_stopped(monkeypatch):
    """One that is stopped takes the others with it, however long it takes to read their source lines."""

    def dawdle(comm):
        while comm.rank == 0:
            time.sleep(0.01)
        comm.barrier()

    extract = traceback.extract_stack
    monkeypatch.setattr(traceback, "extract_stack", lambda frame: (extract(frame), time.sleep(0.1))[0])
    with pytest.raises(RankError, match=r"(?s)rank 0:.*in dawdle.*ranks 1, 2:.*barrier"):
        simulate(3, dawdle, timeout=1)


def test_prints_come_once_in_rank_order(run, capsys):
    def chat(comm, seed):
        for word in "ab":
            time.sleep(np.random.default_rng([seed, comm.rank]).uniform(0, 0.03))
            print(word, comm.rank)

    for seed in range(5):
        run(chat, seed)
        assert capsys.readouterr().out == "a 0\nb 0\na 1\nb 1\na 2\nb 2\n"


@pytest.mark.parametrize("size", [0, -1, 2.0, True, 10**6])
@pytest.mark.parametrize("start", [Cluster, lambda size: simulate(size, print)])
def test_bad_sizes_are_refused(start, size):
    with pytest.raises(ValueError, match="number of ranks"):
        start(size)


def test_a_late_rank_tells_this_runs_failure_from_the_last_ones():
    board = Switchboard(2)
    quick, late = (Endpoint(ThreadTransport(board, rank)) for rank in range(2))
    quick.begin("first")
    quick.fail(KeyError())
    late.begin("first")
    with pytest.raises(PeerFailed, match="rank 0 raised KeyError"):
        Communicator(late).barrier()
    quick.begin("second")
    sending = Communicator(quick).isend(5, 1)
    late.begin("second")
    assert Communicator(late).recv(0) == 5 and sending.test()
