"""Pipelines: timetables against closed forms, and training against the serial result."""

import itertools
from functools import partial

import numpy as np
import pytest

import lbref as lb
from lbref import zoo
from lbref.parallel import Layout, Timetable, gpipe, interleaved
from tests.parallel.sweep import assert_same

SCHEDULES = ("gpipe", "1f1b", "interleaved")
SLOW = pytest.mark.slow


@pytest.mark.parametrize(("p", "m"), list(itertools.product([1, 2, 3, 4], [1, 2, 5, 12])))
def test_bubbles_and_live_micro_batches_equal_the_closed_forms(p, m):
    for schedule, live in ("gpipe", [m] * p), ("1f1b", [min(p - r, m) for r in range(p)]):
        table = Timetable(schedule, p, m)
        assert (table.length, table.live) == (3 * (m + p - 1), live)
        assert table.bubble == pytest.approx((p - 1) / m)
    for v in (2, 3):
        table = Timetable(partial(interleaved, chunks=v), p, m)
        if m % p == 0:
            assert table.bubble == pytest.approx((p - 1) / (v * m))
            assert table.live == [min(m * v, 2 * (p - r - 1) + (v - 1) * p + 1) for r in range(p)]


def backward_first(stage, stages, m):
    return gpipe(stage, stages, m)[::-1]


def one_at_a_time_then_all(stage, stages, m):
    """Stage 0 wants its first error signal before stage 1 has had all that it wants first."""
    in_turn = [(phase, i) for i in range(m) for phase in ("forward", "backward")]
    return gpipe(stage, stages, m) if stage else in_turn


@pytest.mark.parametrize(
    ("schedule", "complaint"),
    [
        (backward_first, "deadlock.*\n.*\n  backward 2 on stage 1 waits for forward 2 on stage 1"),
        (one_at_a_time_then_all, "backward 0 on stage 0 waits for .*\n  forward 1 on stage 1 waits for"),
        (lambda *a: gpipe(*a)[:-1], "backward 2 on stage 0 0 times"),
        (lambda *a: gpipe(*a) * 2, "forward 0 on stage 0 2 times"),
        (lambda s, p, m: gpipe(s, p, m + 1), "of 3 micro-batches"),
        (lambda *a: None, "must return a list"),
        (lambda *a: ["F0"], "not 'F0'"),
        (lambda *a: [("forward", -1)], "must return a list"),
        ("zigzag", "one of"),
    ],
)
def test_a_bad_schedule_is_refused_with_the_reason(schedule, complaint):
    with pytest.raises(ValueError, match=complaint):
        Timetable(schedule, 2, 3)


def test_the_picture_has_a_bar_for_each_piece_of_work():
    assert len(Timetable("interleaved", 2, 4).plot().axes[0].patches) == 2 + 2 * 4 * 2 * 2


def trained(comm, blueprint, batch, strategy=None, **keywords):
    split = {"comm": comm, "parallel_strategy": strategy} if comm else {}
    model = blueprint.model(**{"backend": "reference", "dtype": "float64", **split, **keywords})
    optimizer, found = lb.SGD(0.05, momentum=0.9, clip_norm=0.5), {}
    for step in range(2):
        found[f"loss {step}"], outputs = model.train_step(batch, optimizer, blueprint.outputs)
    found |= {f"evaluated {key}": x for key, x in model.evaluate(batch, blueprint.metrics).items()}
    return found | outputs | model.gather_weights() | {"studied": model.forward(batch).loss}


def check(size, blueprint, batch, strategy, **keywords):
    expected = trained(None, blueprint, batch)
    for found in lb.simulate(size, lambda comm: trained(comm, blueprint, batch, strategy, **keywords)):
        assert_same(found, expected)


def gpt(depth=4, **keywords):
    return zoo.gpt(11, 8, depth, 2, 6, **keywords)


def backward_in_reverse(stage, stages, m):
    return [("forward", i) for i in range(m)] + [("backward", i) for i in reversed(range(m))]


@pytest.mark.parametrize(
    ("size", "stages", "schedule", "count", "more"),
    [
        (2, 2, "1f1b", 3, {}),
        (3, 3, "1f1b", 1, {}),
        (2, 2, "gpipe", 8, {}),
        (2, 2, "interleaved", 3, {}),
        (3, 3, backward_in_reverse, 2, {}),
        (4, 2, "1f1b", 2, {}),
        (4, 2, "1f1b", 2, {"zero_stage": 1}),
        (4, 2, "interleaved", 3, {"zero_stage": 2}),
        (4, 2, "1f1b", 3, {"zero_stage": 3}),
        (4, 2, "gpipe", 2, {"tensor_groups": 2}),
        pytest.param(
            16, 2, "1f1b", 3, {"tensor_groups": 2, "sequence_groups": 2, "zero_stage": 3}, marks=SLOW
        ),
    ],
)
def test_a_gpt_with_tied_weights_trains_as_it_does_serially(size, stages, schedule, count, more):
    blueprint, strategy = (
        gpt(2, dropout=0.1),
        {"pipeline_groups": stages, "pipeline_schedule": schedule, **more},
    )
    batch = blueprint.random_batch(5, steps=6)
    check(size, blueprint, batch, strategy, micro_batches=count, recompute=count != 2)


def test_a_skip_connection_and_a_loss_may_leave_any_stage(backend):
    x = lb.Input(4, name="x")
    first = lb.FullyConnected(x, 4, name="first")
    h = lb.FullyConnected(lb.Tanh(first, name="tanh"), 4, name="middle")
    y = lb.Sum(lb.FullyConnected(h, 4, name="last"), first, x)
    blueprint = zoo.Blueprint((y,), [lb.MeanSquaredError(first, x), lb.MeanSquaredError(y, x)])
    strategy = lb.ParallelStrategy(pipeline_groups=4, pipeline_cuts=["tanh", "middle", "last"])
    batch, keywords = blueprint.random_batch(6), {"backend": backend, "dtype": "float32"}
    expected = trained(None, blueprint, batch, **keywords)
    for found in lb.simulate(
        4, lambda c: trained(c, blueprint, batch, strategy, micro_batches=3, **keywords)
    ):
        assert_same(found, expected, 1e-5)


def chain(layers):
    h = lb.Input(64, name="x")
    for i in range(layers):
        h = lb.Tanh(lb.FullyConnected(h, 64, has_bias=False, name=f"dense{i}"))
    return zoo.Blueprint((h,), lb.MeanSquaredError(h, lb.Input(64, name="y")))


@pytest.mark.parametrize(("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2)])
def test_bytes_weights_and_live_micro_batches_equal_the_closed_forms(schedule, chunks):
    blueprint, p, m = chain(8), 4, 8
    batch, cuts = blueprint.random_batch(16), [f"dense{i}" for i in range(0, 8, 2 // chunks)][1:]

    def on_rank(comm):
        strategy = {"pipeline_groups": p, "pipeline_schedule": schedule, "pipeline_cuts": cuts}
        model = blueprint.model(backend="reference", comm=comm, parallel_strategy=strategy, micro_batches=m)
        trace, plan = model.trace(batch, repeats=1), model.memory_plan(batch)
        # A micro-batch is live in a chunk while the output of that chunk's last Tanh is.
        mine = [f"tanh{i + 1}:" for i in range(8) if (i + 1) % (2 // chunks) == 0]
        outputs = [b for b in plan.buffers if b.nbytes and b.role == "activation"]
        outputs = [b for b in outputs if b.slots[-1].name.startswith(tuple(mine))]
        return trace, max(sum(b.first <= i <= b.last for b in outputs) for i in range(plan.length))

    traces, live = zip(*lb.simulate(p, on_rank))
    expected = np.zeros((p, p))
    for run in range(
        p * chunks - 1
    ):  # each boundary carries every sample's activation up, and its error down
        expected[run % p, (run + 1) % p] += 16 * 64 * 4
    np.testing.assert_array_equal(traces[0].traffic, expected + expected.T)
    assert [memory.weights for memory in traces[0].memory.values()] == [2 * 64 * 64 * 4] * p
    assert list(live) == Timetable(schedule, p, m).live


def test_stages_are_balanced_and_cut_where_little_crosses():
    network = zoo.gpt(64, 128, 8, 4, 64).network
    layout = Layout(network, 4, lb.ParallelStrategy(pipeline_groups=4))
    stages = [layout.grids[f"block{i}_attention"].ranks[0] for i in range(8)]
    assert stages == [0, 0, 1, 1, 2, 2, 3, 3]
    assert all(layout.grids[f"block{i}_gelu"] == layout.grids[f"block{i}_project"] for i in range(8))
    assert [box is not None for box in layout.homes["tokens.embeddings"].boxes] == [True, False, False, True]


@pytest.mark.parametrize(
    ("size", "strategy", "complaint"),
    [
        (3, {}, "multiple of 2 ranks, not 3"),
        (2, {"sample_groups": 2}, "multiple of 4 ranks, not 2"),
        (6, {"sample_groups": 2}, "multiple of 4 ranks, not 6"),
        (2, {"pipeline_cuts": ["dense1", "dense2"]}, "must name 1 layers"),
        (2, {"pipeline_cuts": ["dense9"]}, "no layer is called 'dense9'"),
        (2, {"pipeline_cuts": "x"}, "cannot begin at x"),
        (2, {"pipeline_cuts": ["dense2", "dense1", "dense3"], "pipeline_schedule": "interleaved"}, "order"),
    ],
)
def test_a_strategy_that_does_not_fit_is_refused(size, strategy, complaint):
    with pytest.raises(ValueError, match=complaint):
        Layout(chain(4).network, size, lb.ParallelStrategy(pipeline_groups=2, **strategy))


def test_real_ranks_train_as_one_does(mpiexec):
    blueprint = gpt(2, dropout=0.1)
    batch = blueprint.random_batch(5, steps=6)
    strategies = [{"pipeline_groups": 2, "pipeline_schedule": name} for name in SCHEDULES]
    with lb.Cluster(2) as cluster:
        found = cluster.run(lambda c: [trained(c, blueprint, batch, s, micro_batches=3) for s in strategies])
    for each in itertools.chain(*found):
        assert_same(each, trained(None, blueprint, batch))
