"""Megatron's split: what it shards, the bytes that it sends, and the faults that others have had."""

import numpy as np
import pytest

import lbref as lb
from lbref.parallel import Layout
from tests.parallel.sweep import assert_same

BY_TENSOR = lb.ParallelStrategy(tensor_groups=2)


def test_columns_and_rows_alternate_and_heads_stay_whole():
    network = lb.zoo.gpt(vocab_size=7, width=12, depth=1, num_heads=3, length=4).model().network
    homes = Layout(network, 2, BY_TENSOR).homes
    first = {key: homes[key].local_shape(0) for key in homes if not homes[key].everywhere}
    columns = {f"block0_attention.{role}": 8 for role in ("query", "key", "value")}
    assert first == {
        "tokens.embeddings": (4, 12),
        **{f"{name}_matrix": (rows, 12) for name, rows in columns.items()},
        **{f"{name}_bias": (rows,) for name, rows in columns.items()},
        "block0_attention.output_matrix": (12, 8),
        "block0_expand.matrix": (24, 12),
        "block0_expand.bias": (24,),
        "block0_project.matrix": (12, 24),
    }


@pytest.mark.parametrize("t", [2, 4])
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_block_sends_eight_activations_and_the_scores_stay_where_they_are(t, dropout):
    b, s, h = 4, 8, 64

    def sent(comm, depth, vocabulary):
        net = lb.zoo.gpt(vocabulary, h, depth, 4, s, dropout)
        model = net.model(backend="reference", comm=comm, parallel_strategy={"tensor_groups": t})
        model.train_step(net.random_batch(b), lb.SGD())
        return comm.traffic.bytes

    one, two, wide = (lb.simulate(t, sent, *settings)[0] for settings in ((1, 8), (2, 8), (1, 64)))
    copied = 6 * h  # two norms and two biases, whose gradients are allreduced
    assert two - one == 4 * (8 * b * s * h + 2 * copied) * (t - 1) // t
    assert wide == one


def test_a_ranks_activations_are_the_serial_ones_over_t_but_for_the_gathered_inputs():
    b, s, h, t = 2, 16, 32, 4

    def kept(comm, depth):
        net = lb.zoo.gpt(8, h, depth, 4, s)
        model = net.model(backend="reference", comm=comm, parallel_strategy=comm and {"tensor_groups": t})
        schedule = model.schedule(net.random_batch(b))
        turn = [step.phase for step in schedule.steps].index("backward")
        return sum(x.nbytes for x in schedule.memory.buffers if x.first < turn <= x.last) / (4 * b * s * h)

    serial = kept(None, 2) - kept(None, 1)
    assert lb.simulate(t, kept, 2)[0] - lb.simulate(t, kept, 1)[0] == 2 + (serial - 2) / t


def test_a_row_parallel_bias_is_added_once():
    x = lb.FullyConnected(lb.Input((3,), name="x"), 4)
    y = lb.FullyConnected(x, 2, weights={"matrix": 0, "bias": 1}, name="y")

    def run(comm):
        return lb.Model(y, backend="reference", comm=comm, parallel_strategy=BY_TENSOR).predict(
            np.ones((3, 3))
        )

    assert all((got["y"] == 1).all() for got in lb.simulate(2, run))


@pytest.mark.parametrize("strategy", [BY_TENSOR, lb.ParallelStrategy(sequence_groups=2)])
@pytest.mark.parametrize(("dtype", "offset", "tolerance"), [("float64", 0, 1e-12), ("float32", 1e4, 1e-6)])
def test_label_smoothing_uses_the_whole_vocabulary(strategy, dtype, offset, tolerance):
    """8 classes, 6 positions, one of them ignored. Large scores must not cancel."""
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    batch = {"x": (offset + rng.normal(size=(1, 6, 8))).astype(dtype), "y": np.array([[0, 7, -100, 3, 4, 4]])}
    scores = lb.ChannelwiseFullyConnected(lb.Input((6, 8), name="x"), 8, False, weights={"matrix": np.eye(8)})
    loss = lb.SoftmaxCrossEntropy(
        scores, lb.Input((6,), "int64", name="y"), -1, ignore_index=-100, label_smoothing=0.3
    )

    def run(comm):
        run = lb.Model(
            loss, loss, backend="reference", dtype=dtype, comm=comm, parallel_strategy=strategy
        ).forward(batch)
        return run.loss, run.backward().inputs["x"]

    x = torch.tensor(batch["x"][0], dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(x, torch.tensor(batch["y"][0]), label_smoothing=0.3)
    expected.backward()
    for got, dx in lb.simulate(2, run):
        assert got == pytest.approx(expected.item(), rel=tolerance)
        np.testing.assert_allclose(dx[0], x.grad, atol=tolerance)


def test_padding_masked_classes_and_unused_rows_may_hold_anything():
    table = np.random.default_rng(0).normal(size=(6, 4))
    table[[0, 3]] = np.nan  # each rank's first row
    bias = np.array([0, 0, -np.inf, -np.inf])  # all of one rank's classes
    x = lb.Embedding(lb.Input((3,), "int64", name="x"), 6, 4, weights={"embeddings": table}, name="table")
    scores = lb.ChannelwiseFullyConnected(x, 4, weights={"bias": bias})
    loss = lb.SoftmaxCrossEntropy(
        scores, lb.Input((3,), "int64", name="y"), -1, lb.Input((), "int64", name="n")
    )
    batch = {"x": [[1, 5, 0]], "y": [[1, 0, 99]], "n": [2]}

    def run(comm=None, strategy=None):
        model = lb.Model(
            loss, loss, backend="reference", dtype="float64", comm=comm, parallel_strategy=strategy
        )
        run = model.forward(batch)
        return {"loss": run.loss, "gradient": run.backward().weights["table.embeddings"]}

    assert_same(lb.simulate(2, run, BY_TENSOR)[0], run())


def test_a_sequence_split_leaves_no_rank_with_all_the_scores():
    def largest(comm):
        scores = lb.ChannelwiseFullyConnected(lb.Input((16, 2), name="x"), 64)
        loss = lb.SoftmaxCrossEntropy(scores, lb.Input((16,), "int64", name="y"), -1, ignore_index=-1)
        model = lb.Model(loss, loss, backend="reference", comm=comm, parallel_strategy={"sequence_groups": 4})
        plan = model.memory_plan({"x": np.ones((1, 16, 2)), "y": np.zeros((1, 16), int)})
        return max(buffer.nbytes for buffer in plan.buffers)

    assert lb.simulate(4, largest) == [4 * 16 * 64 // 4] * 4
