"""Micro-batches and recomputation change memory, and not results."""

from dataclasses import dataclass

import numpy as np
import pytest

import lbref as lb
from lbref import zoo
from tests.networks import Root, TorchClassifier, assert_same, classifier, images


def gpt(depth=2, **keywords):
    return zoo.gpt(11, 8, depth, 2, 6, **keywords)


def recurrent():
    """Dropout, ragged lengths, a fan-out, a weight that the loss misses, and a penalty on weights."""
    x, lengths = lb.Input((None, 3), name="x"), lb.Input((), dtype="int64", name="lengths")
    h = lb.Dropout(lb.GRU(x, 4, lengths=lengths, name="gru"), 0.7)
    h = lb.Sum(h, lb.Tanh(lb.ChannelwiseFullyConnected(h, 4)))
    scores = lb.ChannelwiseFullyConnected(h, 5, name="scores")
    labels = lb.Input((None,), dtype="int64", name="labels")
    loss = lb.SoftmaxCrossEntropy(scores, labels, axis=-1, lengths=lengths, name="loss")
    outputs = (scores, lb.ChannelwiseFullyConnected(h, 2, name="unused"))
    return zoo.Blueprint(outputs, [loss, lb.L2WeightRegularization(0.1)])


def trained(blueprint, batch, steps=2, optimizer=None, **keywords):
    model = blueprint.model(**{"dtype": "float64", "backend": "reference", **keywords})
    optimizer, found = optimizer or lb.SGD(0.1, momentum=0.5, clip_norm=1), {}
    for i in range(steps):
        loss, outputs = model.train_step(batch, optimizer, ["scores"])
        found |= {f"loss {i}": np.array(loss), f"scores {i}": outputs["scores"]}
    return found | {key: x for key, x in model.gather_weights().items() if "key_bias" not in key}


@pytest.mark.parametrize("blueprint", [recurrent(), gpt(dropout=0.2)], ids=["recurrent", "gpt"])
@pytest.mark.parametrize(("samples", "count"), [(6, 3), (3, 2), (7, 4), (2, 5), (1, 2), (0, 2)])
def test_micro_batches_give_the_whole_batchs_result(blueprint, samples, count):
    batch = blueprint.random_batch(samples, steps=5)
    assert_same(trained(blueprint, batch, micro_batches=count), trained(blueprint, batch), 1e-12)


def test_micro_batches_on_a_fast_backend(fast):
    blueprint = recurrent()
    batch = blueprint.random_batch(7, steps=5)
    found = trained(blueprint, batch, micro_batches=3, recompute=True, backend=fast, dtype="float32")
    assert_same(found, trained(blueprint, batch), 1e-5)


def test_fit_averages_metrics_over_micro_batches():
    blueprint = gpt()
    data, histories = blueprint.random_batch(11), []
    for count in (1, 3):
        model = blueprint.model(micro_batches=count, dtype="float64", backend="reference")
        histories.append(model.fit(data, lb.SGD(0.1), 2, 5, metrics=blueprint.metrics, progress=False))
    assert_same(*[{key: np.array(x) for key, x in history.items()} for history in histories], 1e-12)


def test_kfac_measures_every_micro_batch():
    x, label = lb.Input(4, name="x"), lb.Input((), dtype="int64", name="label")
    scores = lb.FullyConnected(lb.Tanh(lb.FullyConnected(x, 5)), 3, name="scores")
    blueprint = zoo.Blueprint((scores,), lb.SoftmaxCrossEntropy(scores, label))
    batch = blueprint.random_batch(7)
    found = trained(blueprint, batch, 3, lb.KFAC(lb.SGD(0.1)), micro_batches=3, recompute=True)
    assert_same(found, trained(blueprint, batch, 3, lb.KFAC(lb.SGD(0.1))), 1e-10)


def test_a_training_batch_norm_is_refused_and_a_frozen_one_is_not():
    models = [lb.Model(*classifier(), micro_batches=m, dtype="float64", backend="reference") for m in (2, 1)]
    with pytest.raises(ValueError, match="norm: .*micro_batch_statistics=True"):
        models[0].train_step(images(), lb.SGD(0.1))
    for model in models:
        model.freeze("norm")
        model.train_step(images(), lb.SGD(0.1))
    assert_same(*[dict(model.weights) for model in models], 1e-12)


def test_micro_batch_statistics_are_pytorchs_for_each_and_move_once(torch, backend):
    model = lb.Model(*classifier(), micro_batches=2, micro_batch_statistics=True, backend=backend)
    batch, expected = images(5), {}
    for rows in (slice(0, 3), slice(3, 5)):
        twin = TorchClassifier(torch, model.weights)
        twin.loss({key: x[rows] for key, x in batch.items()}).backward()
        torch.optim.SGD(twin.trainable, 0.1).step()
        share = (rows.stop - rows.start) / 5
        expected = {key: expected.get(key, 0) + share * x for key, x in twin.arrays().items()}
    model.train_step(batch, lb.SGD(0.1))
    assert_same(dict(model.weights), expected, 1e-5)


@dataclass(frozen=True)
class Centre(lb.ops.Op):
    """Subtracts the batch's mean."""

    text: str

    def forward(self, x):
        return x - x.mean(axis=0), None

    def backward(self, saved, dy):
        return (dy - dy.mean(axis=0),)

    def declare_axes(self, x):
        return lb.ops.Signature("nc -> nc", whole=self.text)


@pytest.mark.parametrize(
    ("op", "complaint"),
    [(Root(), "declare_axes"), (Centre("n"), "samples interact"), (Centre("c"), "output 0 changes")],
)
def test_an_op_that_may_mix_samples_is_refused(op, complaint):
    x = lb.Input(3, name="x")
    h = lb.Sigmoid(lb.FullyConnected(x, 3))
    own = lb.Apply(op, *[h] * (1 + isinstance(op, Root)), name="own")
    model = lb.Model(own, lb.MeanSquaredError(own, x), micro_batches=2, backend="reference")
    with pytest.raises(ValueError, match=f"own: .*{complaint}"):
        model.train_step(np.ones((4, 3)), lb.SGD(0.1))


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "2"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="micro_batches must be an integer"):
        gpt().model(micro_batches=count)


def normalized(depth=6):
    h = lb.Input((2, 6, 6), name="image")
    for _ in range(depth):
        branch = lb.Relu(lb.BatchNormalization(lb.Convolution(h, 2, 3, padding=1)))
        h = lb.Sum(h, lb.Dropout(branch, 0.8))
    scores = lb.FullyConnected(h, 3, name="scores")
    return zoo.Blueprint((scores,), lb.SoftmaxCrossEntropy(scores, lb.Input((), dtype="int64", name="label")))


@pytest.mark.parametrize("blueprint", [normalized(), gpt(3, dropout=0.2)], ids=["normalized", "gpt"])
def test_recomputation_gives_the_same_bits(blueprint, backend):
    batch, keywords = blueprint.random_batch(4), {"backend": backend, "dtype": "float32"}
    assert "recompute" in repr(blueprint.model(recompute=True, **keywords).schedule(batch))
    assert_same(trained(blueprint, batch, recompute=True, **keywords), trained(blueprint, batch, **keywords))


def test_each_cuts_a_deep_models_peak():
    blueprint = zoo.gpt(64, 32, 16, 2, 32)
    plain, micro, again, both = (
        blueprint.model(backend="reference", **keywords).memory_plan(blueprint.random_batch(8))
        for keywords in (
            {},
            {"micro_batches": 4},
            {"recompute": True},
            {"micro_batches": 4, "recompute": True},
        )
    )
    assert micro.peak < 0.27 * plain.peak
    assert again.peak < 0.3 * plain.peak
    assert both.peak < 0.27 * again.peak
    assert again.live()["recomputed"].any()
    assert [text.get_text() for text in both.plot().axes[0].texts][:4] == ["F0", "B0", "F1", "B1"]


def test_recomputation_costs_less_than_one_forward_pass():
    steps = gpt(8).model(recompute=True, backend="reference").schedule().steps
    again = [step.task.node for step in steps if step.phase == "recompute"]
    assert 0 < len(again) == len(set(again)) < sum(step.phase == "forward" for step in steps)


def test_a_copy_keeps_the_options():
    copy = gpt(8).model(micro_batches=2, recompute=True, backend="reference").copy()
    assert {(step.phase, step.micro_batch) for step in copy.schedule().steps} > {("recompute", 1)}


@pytest.mark.parametrize("strategy", [{}, {"height_groups": 2}, {"filter_groups": 2, "channel_groups": 2}])
def test_both_work_on_several_ranks(strategy):
    blueprint, keywords = normalized(3), {"micro_batches": 2, "micro_batch_statistics": True}
    batch = blueprint.random_batch(7)

    def on_rank(comm):
        return trained(blueprint, batch, comm=comm, parallel_strategy=strategy, recompute=True, **keywords)

    expected = trained(blueprint, batch, **keywords)
    for found in lb.simulate(4, on_rank):
        assert_same(
            *[
                {k: x for k, x in each.items() if "convolution" not in k or "kernel" in k}
                for each in (found, expected)
            ],
            1e-10,
        )


def test_ranks_must_agree_on_the_count():
    def on_rank(comm):
        return trained(gpt(), gpt().random_batch(4), comm=comm, micro_batches=comm.rank + 1)

    with pytest.raises(lb.parallel.RankError, match="disagree about the model\n  micro_batches"):
        lb.simulate(2, on_rank)
