"""Traces, predictions and the choice of strategies. No test here depends on how long anything takes."""

import itertools
import json
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import lbref as lb
from lbref.parallel import CostModel, calibrate
from lbref.viz.style import png
from tests.parallel.sweep import Builder

S = lb.ParallelStrategy
#: Only messages take time, or only arithmetic.
WIRES = CostModel(latency=0, bandwidth=1, overhead=0, flop_rate=np.inf, memory_bandwidth=np.inf)
CORES = CostModel(latency=0, bandwidth=np.inf, overhead=0, flop_rate=1, memory_bandwidth=np.inf)


def cnn(size=16, hidden=8, name="conv"):
    x = lb.Convolution(lb.Input((2, size, size), name="image"), 4, 3, padding=1, name="first")
    x = lb.Convolution(lb.Relu(x), 4, 3, padding=1, name=name)
    x = lb.Relu(lb.FullyConnected(lb.Pooling(x, "max", 2), hidden, name="wide"))
    return lb.zoo.classifier(lb.FullyConnected(x, 4, name="scores"))


def traced(comm, net, batch, strategy=None):
    return net.model(backend="reference", comm=comm, parallel_strategy=strategy).trace(batch, repeats=1)


def counted(comm, seed, size):
    builder = Builder(seed, size)
    model = lb.Model(*builder.network(), backend="reference", comm=comm, parallel_strategy=builder.default)
    model.train_step(builder.inputs, lb.SGD())
    return comm.traffic.copy(), model.trace(builder.inputs, repeats=1)


@pytest.mark.parametrize(("seed", "size"), list(enumerate([2, 3, 4, 2, 4] * 3 + [5, 6, 8, 12, 16])))
def test_predicted_bytes_and_messages_are_those_that_the_communicator_counts(seed, size):
    traffic, (trace, *_) = zip(*lb.simulate(size, counted, seed, size, timeout=120))
    builder = Builder(seed, size)
    model = lb.Model(*builder.network(), backend="reference")
    prediction = model.estimate(builder.inputs, CostModel(), builder.default, ranks=size)
    for each in (prediction, trace):
        assert each.traffic.tolist() == [own.bytes_to for own in traffic]
        assert list(each.messages.values()) == [own.messages for own in traffic]
    assert prediction.memory == trace.memory


def test_a_trace_changes_nothing_and_is_the_same_on_all_ranks():
    net = lb.zoo.vgg(dims=(1, 8, 8), widths=(2,))
    batch = net.random_batch(4)

    def run(comm, tracing):
        model = net.model(backend="reference", comm=comm, parallel_strategy=S(height_groups=2))
        optimizer = lb.Adam(0.1)
        model.train_step(batch, optimizer)
        trace = tracing and model.trace(batch, optimizer)
        return trace, model.train_step(batch, optimizer), model.gather_weights()

    (first, *after), (second, *_) = lb.simulate(2, run, True)
    np.testing.assert_equal(after, lb.simulate(2, run, False)[0][1:])
    assert first == second == pickle.loads(pickle.dumps(first))
    for events in first.events.values():
        assert all(a.start <= a.stop == b.start for a, b in itertools.pairwise(events))
        assert {event.kind for event in events} == {"compute", "pack", "communicate"}
    assert "measured" in repr(first)


def test_a_serial_trace_inference_and_kfac():
    net = cnn()
    model, batch = net.model(backend="reference"), net.random_batch(2)
    assert model.trace(batch, lb.KFAC(lb.SGD())).traffic.tolist() == [[0]]
    for trace in (model.trace(batch, training=False), model.estimate(2, CORES, ranks=2, training=False)):
        assert {event.phase for event in trace.events[0]} == {"forward"}
        assert trace.memory[0].gradients == 0


def test_time_by_hand():
    x = lb.Input((3, 8, 8), name="x")
    y = lb.Convolution(x, 5, 3, padding=1, has_bias=False)
    model = lb.Model(y, lb.MeanSquaredError(y, lb.Input(y.dims, name="truth")), backend="reference")
    weights = 5 * 3 * 9
    # Forward and the kernel's gradient; x needs none. Of 5 samples, the slowest rank has 2.
    assert model.estimate(5, CORES, ranks=4).seconds == 2 * (2 * weights * 2 * 64)
    assert model.estimate(3, WIRES, ranks=3).seconds == pytest.approx(2 * (4 * weights) * 2 / 3)
    # Two polls and the two rounds of an allreduce.
    latency = replace(WIRES, latency=1, bandwidth=np.inf)
    assert model.estimate(8, latency, ranks=8).seconds == 4 * 3
    for algorithm, rounds in {"direct": 4 * 7, "ring": 6 + 14, "tree": 6 + 6, "doubling": 6 + 3}.items():
        assert model.estimate(8, replace(latency, algorithm=algorithm), ranks=8).seconds == rounds
    for algorithm, copies in {"ring": 2 * 5 / 6, "tree": 2 * 3, "doubling": 2 + 2}.items():
        seconds = model.estimate(6, replace(WIRES, algorithm=algorithm), ranks=6).seconds
        assert seconds == pytest.approx(copies * 4 * weights, rel=0.03)


def test_branches_on_sub_grids_run_at_the_same_time():
    x = lb.Input((3, 8, 8))
    arms = [lb.Convolution(x, 2, k, padding="same", parallel_strategy={"sub_branch_tag": k}) for k in (1, 3)]
    trace = lb.Model(lb.Sum(*arms), backend="reference").estimate(1, CORES, ranks=2)
    slow = 2 * (2 * 3 * 9) * 64
    assert trace.seconds == trace.spent("compute", 1) == slow
    assert trace.spent("communicate", 0) == slow - slow / 9


def test_predicted_memory_is_what_ranks_allocate():
    net = cnn(32, hidden=2048)
    batch, optimizer = net.random_batch(2), lb.Adam()

    def held(comm, strategy):
        model = net.model(backend="reference", comm=comm, parallel_strategy=strategy)
        model.train_step(batch, optimizer)
        comm.barrier()
        allocated = tracemalloc.get_traced_memory()[0]
        comm.barrier()
        return allocated

    for strategy in (S(), S(filter_groups=2)):
        predicted = net.model(backend="reference").estimate(2, CORES, strategy, ranks=2, optimizer=optimizer)
        tracemalloc.start()
        try:
            allocated = lb.simulate(2, held, strategy)[0]
        finally:
            tracemalloc.stop()
        assert sum(memory.total for memory in predicted.memory.values()) == pytest.approx(allocated, rel=0.05)


def test_thousands_of_ranks():
    model = cnn(64).model(backend="reference")
    trace = model.estimate(128, CostModel(trees=True), S(height_groups=4, width_groups=4), ranks=2048)
    assert "2,048 ranks, predicted" in repr(trace)
    assert trace.traffic.shape == (2, 2048)
    neighbours = {
        rank: next(sorted(e.bytes_to) for e in events if e.label == "halo for conv" and e.bytes_to)
        for rank, events in trace.events.items()
    }
    assert neighbours == {0: [1, 4, 5], 5: [0, 1, 2, 4, 6, 8, 9, 10]}


def test_the_choice_is_as_good_as_an_exhaustive_search():
    model, costs = cnn(32, hidden=1024).model(backend="reference"), CostModel(flop_rate=1e9, bandwidth=1e8)
    choice = model.choose_strategy(8, costs, ranks=2)
    blocks = [["first", "relu1"], ["conv", "pooling1"], ["wide", "relu2"], ["scores"]]
    features = [S(), S(channel_groups=2), S(filter_groups=2)]
    windows = [*features, S(height_groups=2)]
    mixes = [
        {name: strategy for block, strategy in zip(blocks, mix) for name in block}
        for mix in itertools.product(windows, windows, features, features)
    ]
    best = min(model.estimate(8, costs, mix, ranks=2).seconds for mix in mixes)
    assert choice.prediction.seconds <= 1.03 * best
    assert choice.prediction.seconds < min(trace.seconds for trace in choice.alternatives.values())
    assert choice.strategies["first"] == S(sample_groups=2) != choice.strategies["wide"]
    assert model.estimate(8, costs, choice, ranks=2) == choice.prediction


@pytest.mark.slow
def test_a_memory_limit_is_kept_or_refused():
    model, costs = cnn(16, hidden=512).model(backend="reference"), CostModel(latency=1e-2)
    free = model.choose_strategy(16, costs, ranks=4).prediction
    tight = model.choose_strategy(16, costs, ranks=4, memory_limit=0.6 * free.peak_memory).prediction
    assert tight.peak_memory <= 0.6 * free.peak_memory
    assert tight.seconds > free.seconds
    with pytest.raises(ValueError, match="no strategy fits in 1,000 bytes on 4 ranks; the least is"):
        model.choose_strategy(16, costs, ranks=4, memory_limit=1000)


def chosen_loss(comm, seed, size):
    builder = Builder(seed, size)
    network = builder.network()
    serial = lb.Model(*network, backend="reference", dtype="float64")
    choice = serial.choose_strategy(builder.inputs, CostModel(live=comm))
    model = serial.copy(comm=comm, parallel_strategy=choice.strategies)
    assert choice.prediction.source == "predicted from timed kernels"
    assert (choice.prediction.traffic == model.trace(builder.inputs, repeats=1).traffic).all()
    return model.forward(builder.inputs).loss, serial.forward(builder.inputs).loss


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "size"), list(enumerate([2, 2, 3, 2])))
def test_a_choice_made_on_live_ranks_can_be_run(seed, size):
    for split, serial in lb.simulate(size, chosen_loss, seed, size, timeout=120):
        assert split == pytest.approx(serial, rel=1e-10)


def test_from_a_notebook(mpiexec):
    net = cnn()
    model, batch = net.model(backend="reference"), net.random_batch(4)
    with lb.Cluster(2) as cluster:
        costs = calibrate(cluster)
        choice = model.choose_strategy(batch, costs)
        trace = cluster.run(traced, net, batch, choice.strategies)[0]
        assert "timed kernels" in repr(model.estimate(64, costs, S(height_groups=2), ranks=64))
    assert (trace.traffic == choice.prediction.traffic).all()
    kept = pickle.loads(pickle.dumps(costs))
    assert kept == costs != CostModel()
    assert "a flop rate" in repr(model.estimate(batch, kept, ranks=2))


def test_a_cost_model_leaves_its_ranks_behind():
    costs = lb.simulate(2, calibrate)[0]
    with pytest.raises(RuntimeError, match="simulation has ended"):
        costs.live.barrier()
    assert "a flop rate" in repr(cnn().model(backend="reference").estimate(4, costs, ranks=2))


def test_strategies_by_layer_are_exported(tmp_path):
    def export(comm):
        model = cnn().model(comm=comm, backend="reference", parallel_strategy={"conv": S(height_groups=2)})
        lb.export_prototext(model, tmp_path / "model.prototext")

    lb.simulate(2, export)
    assert (tmp_path / "model.prototext").read_text().count("height_groups: 2") == 1


def test_pictures_and_the_chrome_trace(tmp_path):
    name = "<b>$\\nope$"
    net = cnn(name=name)
    trace = lb.simulate(4, traced, net, net.random_batch(1), S(height_groups=2, width_groups=2))[0]
    for drawing in (trace.plot_timeline(), trace.plot_traffic(), trace.splits[name].owned.plot()):
        assert png(drawing).startswith(b"\x89PNG")
    drawing = trace.plot_partition(name, rank=0)
    hatched = {tuple(patch.get_bbox().extents) for patch in drawing.axes[0].patches if patch.get_hatch()}
    assert hatched == {(8, 0, 9, 8), (0, 8, 8, 9), (8, 8, 9, 9)}
    assert png(drawing)
    assert "<b>" not in trace.by_layer()._repr_html_()

    trace.save_chrome_trace(tmp_path / "trace.json")
    spans = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert {span["pid"] for span in spans} == {0, 1, 2, 3}
    assert max(span["ts"] + span["dur"] for span in spans) == pytest.approx(1e6 * trace.seconds)
    assert sum(span["args"]["bytes sent"] for span in spans) == trace.traffic.sum()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.estimate(4, CORES), "for how many ranks"),
        (lambda m: m.estimate(4, None, ranks=2), "must be a CostModel"),
        (lambda m: m.estimate(4, CORES, ranks=0), "ranks must be"),
        (lambda m: m.estimate(4, CORES, ranks=10**9), "at most"),
        (lambda m: m.estimate(2.5, CORES, ranks=2), "batch must be"),
        (lambda m: m.estimate(4, CORES, S(height_groups=3), ranks=4), "multiple of 3"),
        (lambda m: m.estimate(4, CORES, {"cnov": S()}, ranks=4), "no layer is called 'cnov'"),
        (lambda m: m.estimate(4, CORES, ranks=2, optimizer=lb.KFAC(lb.SGD())), "K-FAC"),
        (lambda m: m.estimate(4, CORES, ranks=2).plot_partition("cnov"), "cnov"),
        (lambda m: m.choose_strategy(4, CORES, ranks=2, memory_limit="1GB"), "memory_limit"),
        (lambda m: CostModel(bandwidth=0), "bandwidth must be above 0"),
        (lambda m: CostModel(latency=np.nan), "latency must be finite"),
        (lambda m: calibrate(2), "a cluster or communicator"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(cnn().model(backend="reference"))


TINY_GPT = {"vocab_size": 8, "width": 16, "depth": 1, "num_heads": 2, "length": 16}


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (S(tensor_groups=2, sequence_groups=2, zero_stage=1), {}),
        (S(tensor_groups=2, zero_stage=3), {"micro_batches": 2, "recompute": True}),
        (S(pipeline_groups=2, zero_stage=2), {"micro_batches": 3}),
    ],
)
def test_a_transformers_trace_is_the_predicted_one_but_for_times(strategy, options):
    net, adam = lb.zoo.gpt(**TINY_GPT), lb.Adam()
    batch, model = net.random_batch(6), net.model(backend="reference", **options)
    trace = lb.simulate(
        4, lambda c: model.copy(comm=c, parallel_strategy=strategy).trace(batch, adam, repeats=1)
    )[0]
    prediction = model.estimate(batch, CostModel(), strategy, ranks=4, optimizer=adam)
    assert (prediction.traffic == trace.traffic).all()
    assert (prediction.messages, prediction.memory, prediction.arena) == (
        trace.messages,
        trace.memory,
        trace.arena,
    )
    assert [row[-1] for row in trace.by_kind().rows] == [memory.total for memory in trace.memory.values()]
    assert ("gathered weight" in trace.by_kind().header) == (strategy.zero_stage == 3)
    (panel,) = trace.plot_memory().axes
    assert 1e3 * max(bar.get_bbox().x1 for bar in panel.patches) == pytest.approx(trace.peak_memory)


def test_a_predicted_pipeline_has_the_bubble_of_the_closed_form():
    x = lb.WeightsLayer((8,))  # so that the first matrix, too, has an error signal to pass on
    x = lb.Sum(lb.Input((8,)), x)
    for i in range(4):
        x = lb.FullyConnected(x, 8, False, name=f"fc{i}")
    model = lb.Model(x, lb.MeanSquaredError(x, lb.Input((8,))), backend="reference", micro_batches=8)
    trace = model.estimate(8, CORES, S(pipeline_groups=4, pipeline_cuts=["fc1", "fc2", "fc3"]), ranks=4)
    assert trace.seconds == 33 * (2 * 8 * 8)
    assert {"F0", "B7"} <= {text.get_text() for text in trace.plot_timeline().axes[0].texts}


def slab(sizes):
    x = lb.Input((sizes[0],), name="x")
    for size in sizes[1:]:
        x = lb.Tanh(lb.FullyConnected(x, size))
    return lb.zoo.classifier(x)


@pytest.mark.parametrize(
    ("net", "samples", "costs", "share", "words"),
    [
        (
            lb.zoo.gpt(**TINY_GPT | {"width": 64}),
            1,
            replace(CORES, bandwidth=0.1),
            None,
            "tensor 2",
        ),
        (slab([64] * 4), 256, replace(CORES, bandwidth=0.1), 0.9, "sample 2, ZeRO-1"),
        (slab([4] * 4), 4096, CostModel(), 0.4, "sample 2; 8 micro-batches"),
        (slab([256] * 5), 16, replace(CORES, bandwidth=0.01), None, "pipeline 2; 8 micro-batches"),
    ],
)
def test_a_choice_carries_all_that_was_chosen_into_a_model(net, samples, costs, share, words):
    model, batch, adam = net.model(backend="reference"), net.random_batch(samples), lb.Adam()
    limit = share and share * model.estimate(batch, costs, ranks=2, optimizer=adam).peak_memory
    choice = model.choose_strategy(batch, costs, ranks=2, optimizer=adam, memory_limit=limit)
    assert choice.summary == words
    strategies = pickle.loads(pickle.dumps(choice.strategies))

    def run(comm):
        return net.model(backend="reference", comm=comm, parallel_strategy=strategies).trace(
            batch, adam, repeats=1
        )

    trace = lb.simulate(2, run)[0]
    assert trace.memory == choice.prediction.memory
    assert trace.peak_memory <= (limit or np.inf)
    assert (trace.traffic == choice.prediction.traffic).all()


def test_a_pipeline_is_tried_with_the_quickest_split_that_fits_its_stages():
    """More ranks on a layer would send too much, and more stages would idle too long."""
    net = slab([256] * 9)
    choice = net.planner(backend="reference").choose_strategy(4, replace(CORES, bandwidth=0.02), ranks=8)
    assert choice.summary == "pipeline 2 x channel 2 x filter 2; 4 micro-batches"

    def sent(comm):
        model = net.model(backend="reference", comm=comm, parallel_strategy=choice)
        model.train_step(net.random_batch(4), lb.SGD())
        return comm.traffic.bytes

    assert lb.simulate(8, sent) == choice.prediction.traffic.sum(axis=1).tolist()


def test_a_planner_predicts_what_a_model_would_and_holds_no_weights():
    net, adam, strategy = lb.zoo.gpt(**TINY_GPT), lb.Adam(), S(pipeline_groups=2, zero_stage=1)
    batch, options = net.random_batch(8), {"backend": "reference", "micro_batches": 2, "recompute": True}
    planned, expected = (
        each.estimate(batch, CostModel(), strategy, ranks=4, optimizer=adam)
        for each in (net.planner(**options), net.model(**options))
    )
    assert planned == expected

    terabyte = slab([1 << 19] * 2).planner(backend="reference")
    trace = terabyte.estimate(64, CostModel(), S(zero_stage=1), ranks=64, optimizer=adam)
    assert trace.memory[0].weights == 4 * (2**38 + 2**19) == 32 * trace.memory[0].optimizer
