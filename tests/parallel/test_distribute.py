"""What the pass makes of particular networks: the awkward ones, and what is sent, stored and overlapped."""

import itertools

import numpy as np
import pytest

import lbref as lb
from lbref import ParallelStrategy as Strategy
from lbref import zoo
from lbref.parallel import Distributed, Layout, Redistribute
from lbref.parallel.redistribute import Start, Wait
from lbref.schedule import Engine, MemoryOptions, Placement, Request
from tests.parallel.sweep import assert_same

EXACT = {"backend": "reference", "dtype": "float64"}


def study(comm, outputs, batch, strategy=None, **keywords):
    """The outputs, and the gradients for random error signals."""
    model = lb.Model(outputs, comm=comm, parallel_strategy=strategy, **EXACT | keywords)
    run, rng = model.forward(batch), np.random.default_rng(1)
    gradients = run.backward({name: rng.normal(size=y.shape) for name, y in run.outputs.items()})
    return run.outputs | gradients.weights | gradients.inputs | gradients.running


def assert_serial(size, outputs, batch, strategy=None, **keywords):
    expected = study(None, outputs, batch, **keywords)
    for got in lb.simulate(size, study, outputs, batch, strategy, **keywords):
        assert_same(got, expected)


def schedule(network, samples, placement):
    request = Request((), objective=True, training=True, seeds=(None,))
    shapes = {name: (samples, *layer.dims) for name, layer in request.inputs(network).items()}
    return Engine(network, lb.get_backend("reference"), placement, 0, MemoryOptions()).schedule(
        request, shapes
    )


def schedules(network, samples, size, strategy=None):
    return [schedule(network, samples, Distributed(Layout(network, size, strategy), r)) for r in range(size)]


@pytest.mark.parametrize("kind", [lb.Convolution, lb.Deconvolution])
def test_every_small_window_on_uneven_blocks(kind, rng):
    x = lb.Input((1, 11, 3), name="x")
    settings = itertools.product(range(1, 5), range(1, 4), (1, 2), range(3))
    outputs = [kind(x, 1, (k, 1), (s, 1), (p, 0), (d, 1)) for k, s, d, p in settings]
    assert_serial(3, outputs, rng.normal(size=(1, 1, 11, 3)), Strategy(height_groups=3))


@pytest.mark.parametrize(
    ("dims", "strategy", "settings"),
    [
        ((8, 20), Strategy(height_groups=4), {"kernel_size": 5, "dilation": 2, "padding": 4}),
        ((7, 9), Strategy(height_groups=2, width_groups=2), {"kernel_size": 3, "padding": 1}),
        ((2, 9), Strategy(height_groups=4), {"kernel_size": 3, "padding": 1}),
        ((2, 3), Strategy(height_groups=4), {"kernel_size": 1, "padding": 5}),
    ],
    ids=["halo spans two ranks", "corners", "ranks with nothing", "ranks with only padding"],
)
def test_awkward_halos(dims, strategy, settings, rng):
    y = lb.Convolution(lb.Input((2, *dims)), 1, weights={"bias": 0.5}, **settings)
    assert_serial(4, y, rng.normal(size=(2, 2, *dims)), strategy)


def test_padding_never_wins_a_maximum():
    y = lb.Pooling(lb.Input((1, 4)), "max", 3, 2, 1, name="y")
    for got in lb.simulate(2, study, y, -np.arange(1.0, 5).reshape(1, 1, 4), Strategy(width_groups=2)):
        assert got["y"].tolist() == [[[-1, -2]]]


@pytest.mark.parametrize("strategy", [None, Strategy(height_groups=4), Strategy(channel_groups=2)])
def test_batch_norm_with_shards_whose_means_are_far_apart(strategy, rng):
    batch = rng.normal(size=(5, 3, 7, 4)) + 1e3 * np.arange(5 * 7).reshape(5, 1, 7, 1)
    assert_serial(4, lb.BatchNormalization(lb.Input((3, 7, 4))), batch, strategy)


@pytest.mark.parametrize("variance", ["standard", "lbann"])
@pytest.mark.parametrize(("group", "parts"), [(1, [2, 4, 5]), (2, [4]), (3, [5])])
def test_batch_norm_within_groups(group, parts, variance, rng):
    y = lb.BatchNormalization(lb.Input((2, 3)), statistics_group_size=group, variance=variance, name="y")
    batch = rng.normal(size=(6, 2, 3))
    alone = [study(None, y, part) for part in np.split(batch, parts)]
    for got in lb.simulate(4, study, y, batch):
        np.testing.assert_allclose(got["y"], np.concatenate([each["y"] for each in alone]), atol=1e-12)
        for key in ("y.running_mean", "y.running_variance"):
            mean = sum(each[key] * len(each["y"]) for each in alone) / 6
            np.testing.assert_allclose(got[key], mean, atol=1e-12)


def test_sequences_with_lengths_states_and_empty_shards(rng):
    text, lengths = lb.Input((4,), dtype="int64", name="text"), lb.Input((), dtype="int64", name="lengths")
    start = lb.WeightsLayer((4, 3), weights={"values": 0.1})
    gru = lb.GRU(lb.Embedding(text, 5, 2), 3, 2, True, dropout=0.5, initial_hidden=start, lengths=lengths)
    scores = lb.Sum(lb.ChannelwiseFullyConnected(gru, 5), lb.Constant(1, (4, 5)))
    outputs = [gru.final_hidden, lb.SoftmaxCrossEntropy(scores, text, -1, lengths)]
    batch = {"text": rng.integers(5, size=(3, 4)), "lengths": np.array([4, 0, 2])}
    assert_serial(4, outputs, batch, Strategy(channel_groups=2))


def test_a_weight_shared_by_layers_with_other_strategies(rng):
    x = first = lb.Convolution(lb.Input((4, 6, 6)), 4, 3, padding=1, parallel_strategy={"filter_groups": 4})
    for strategy in (
        {"channel_groups": 2},
        {"height_groups": 2},
        {"sub_branch_tag": 2},
        {"sub_branch_tag": 1},
    ):
        x = lb.Convolution(lb.Tanh(x), 4, 3, padding=1, weights=first, parallel_strategy=strategy)
    assert_serial(4, x, rng.normal(size=(3, 4, 6, 6)))


def test_layers_with_dtypes_and_precisions_of_their_own(rng):
    y = lb.Convolution(lb.Input((4, 6)), 2, 3, padding=1)
    strategy = Strategy(width_groups=2, channel_groups=2)
    batch = rng.normal(size=(2, 4, 6))
    assert_serial(4, y, batch, strategy, precision="bfloat16")
    y = lb.Convolution(y, 2, 3, dtype="float32")
    assert_same(lb.simulate(4, study, y, batch, strategy)[0], study(None, y, batch), tolerance=1e-5)


def test_the_interior_is_computed_while_halos_travel_and_only_halos_do():
    x = lb.Convolution(lb.Input((2, 12, 10)), 3, 1)
    y = lb.Convolution(x, 4, 3, padding=1, name="conv")
    network = lb.Model(y, lb.MeanSquaredError(y, lb.Constant(0, y.dims))).network
    middle = schedules(network, 1, 3, Strategy(height_groups=3))[1]
    for phase, order in (
        ("forward", [Start, lb.ops.Convolution, Wait]),
        ("backward", [Wait, lb.ops.Convolution, Start]),
    ):
        steps = [step for step in middle.steps if (step.phase, step.layer) == (phase, "conv") and step.task]
        kinds = [type(step.task.node.op) for step in steps]
        assert kinds[kinds.index(order[0]) :][:3] == order
    (start,) = (node.op for node in middle.graph.nodes if isinstance(node.op, Start))
    assert start.exchange.messages() == start.exchange.messages(backward=True) == {0: 3 * 10, 2: 3 * 10}


def test_a_unet_split_by_an_uneven_depth_gathers_nothing_and_needs_a_third_of_the_memory():
    network = zoo.unet((1, 61, 32, 32)).network
    serial = schedule(network, 1, Placement())
    for own in schedules(network, 1, 4, Strategy(depth_groups=4)):
        volumes = [y for node in own.graph.nodes for y in node.outputs if len(y.shape) == 5]
        assert all(y.shape[2] <= y.partition.shape[2] / 2 for y in volumes)
        assert own.memory.peak <= 0.35 * serial.memory.peak


@pytest.mark.parametrize("collective", [False, True])
def test_branches_run_without_waiting_for_each_other(collective):
    x = lb.Relu(lb.FullyConnected(lb.Input((6,)), 6))
    arms = [
        lb.FullyConnected(x, 4, name=f"arm{tag}", parallel_strategy={"sub_branch_tag": tag}) for tag in (1, 2)
    ]
    y = lb.Sum(*arms, name="join", parallel_strategy={"collective_join": collective})
    network = lb.Model(y, lb.MeanSquaredError(y, lb.Constant(0, y.dims))).network
    for rank, own in enumerate(schedules(network, 8, 4)):
        nodes = [node for node in own.graph.nodes if node.layer in ("arm1", "arm2", "join")]
        talk = [isinstance(node.op, Redistribute) for node in nodes]
        assert talk == [True, True, False, False, *([True] if collective else [True, True, False])]
        busy = [node.layer for node in nodes if isinstance(node.op, lb.ops.FullyConnected)]
        assert busy == [f"arm{rank // 2 + 1}"]


def test_an_allreduce_starts_when_its_last_gradient_is_finished():
    first = lb.FullyConnected(lb.Input((1024,)), 1024, name="first")
    tied = lb.FullyConnected(first, 1024, weights=first, name="tied")
    y = lb.FullyConnected(tied, 1024, name="last")
    network = lb.Model(y, lb.MeanSquaredError(y, lb.Constant(0, y.dims))).network
    steps = [step for step in schedules(network, 4, 2)[0].steps if step.phase == "backward"]
    found = [(step.task.node.layer or step.label, str(step.writes[0])) for step in steps if step.task]
    assert [(what, slot) for what, slot in found if what in ("comm:start", "comm:wait", "last", "tied")] == [
        ("last", "d(tied:1)"),
        ("comm:start", "d(last.matrix .. last.bias)"),
        ("tied", "d(first:0)"),
        ("comm:start", "d(first.matrix .. first.bias)"),
        ("comm:wait", "d(last.matrix .. last.bias)"),
        ("comm:wait", "d(first.matrix .. first.bias)"),
    ]
    assert found[found.index(("comm:start", "d(first.matrix .. first.bias)")) - 1][0] == "first"


@pytest.mark.parametrize(
    "make", [lambda x: lb.GroupNorm(x, 2), lb.InstanceNorm, lambda x: lb.Upsample(x, 2, "linear")]
)
def test_norms_and_upsampling_split_spatially_without_gathering(make):
    x = lb.Convolution(lb.Input((1, 32, 32)), 4, 1)
    y = make(x)
    model = lb.Model(y, lb.MeanSquaredError(y, lb.Input(y.dims)), backend="reference")
    serial, split = (
        model.estimate(1, lb.parallel.CostModel(), Strategy(height_groups=n), ranks=n) for n in (1, 4)
    )
    assert split.traffic.sum(axis=1).max() <= 4 * 4 * (4 * 32) + 1024  # at most a row each way, in each pass
    assert split.memory[1].arena < 0.35 * serial.memory[0].arena
