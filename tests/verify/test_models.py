"""``gradcheck(model, batch)`` and ``compare(model, batch)``."""

from dataclasses import dataclass

import numpy as np
import pytest

import lbref as lb
from lbref import ops, zoo
from tests.conftest import available
from tests.networks import assert_same, classifier, images


@dataclass(frozen=True)
class Gain(ops.Op):
    """y = gain * x, with a gradient of x that is ``factor`` times the right one."""

    factor: float | None = 1.0

    def forward(self, x, gain):
        return gain * x, (x, gain)

    def backward(self, saved, dy):
        x, gain = saved
        return self.factor * gain * dy, (x * dy).sum(axis=0)


def with_gain(factor, **options):
    image, label = lb.Input((2, 6, 6), name="image"), lb.Input((), dtype="int64", name="label")
    h = lb.Relu(lb.BatchNormalization(lb.Convolution(image, 3, 3, name="conv"), name="norm"))
    h = lb.Apply(Gain(factor), h, weights={"gain": np.full((3, 4, 4), 0.5)}, name="mine")
    scores = lb.FullyConnected(h, 3, name="scores")
    return lb.Model(scores, lb.SoftmaxCrossEntropy(scores, label), **options)


@pytest.mark.parametrize("method", ["entries", "directions"])
def test_every_weight_and_real_input_is_checked(backend, method):
    model = lb.Model(*classifier(dropout=True), backend=backend)
    report = lb.gradcheck(model, images(2), method=method)
    report.require()
    assert set(report.margins) == {"image", *[key for key in model.weights if "running" not in key]}


@pytest.mark.parametrize("method", ["entries", "directions"])
def test_a_wrong_op_is_named(method):
    report = lb.gradcheck(with_gain(1.001), images(2), method=method)
    assert report["conv.kernel"].verdict == "fail"
    assert report["scores.matrix"].passed
    assert report["mine.gain"].passed
    assert "1.001 times" in report["mine: dx"].hint
    assert report.smallest == {"x": (1, 1, 1, 1), "gain": (1, 1, 1)}


def test_a_bias_before_batch_norm_has_no_gradient_and_passes():
    lb.gradcheck(with_gain(1.0), images(), wrt=["conv.bias"], method="directions").require()


@pytest.mark.parametrize("check", [lb.gradcheck, lb.compare])
@pytest.mark.parametrize("factor", [1.0, None], ids=["finishes", "backward raises"])
def test_the_model_is_left_as_it_was(check, factor):
    model, batch = with_gain(factor), images()
    weights, prediction = dict(model.weights), model.predict(batch)
    report = check(model, batch, backend="reference")
    assert report.passed if factor else "raised TypeError" in str(report)
    with pytest.raises(ValueError, match="labels must be between"):
        check(model, batch | {"label": batch["label"] + 3})
    assert_same(dict(model.weights), weights)
    assert_same(model.predict(batch), prediction)
    assert_same(batch, images())
    assert model.engine.step_count == 0


def test_blank_images_put_every_relu_on_its_kink():
    net = zoo.digits_cnn()
    model, batch = net.model(), net.random_batch(2)
    model.weights.update({key: 0 * w for key, w in model.weights.items() if key.endswith("bias")})
    batch["image"][:, :, :5] = 0
    report = lb.gradcheck(model, batch)
    report.require()
    assert report["conv1.bias"].kinks


def test_what_is_held_on_purpose_is_no_failure(rng):
    text = lb.Input((4,), dtype="int64", name="text")
    h = lb.Embedding(text, 5, 3, padding_idx=0)
    h = lb.FullyConnected(lb.Multiply(h, lb.StopGradient(lb.Tanh(h))), 4, name="frozen")
    model = lb.Model(lb.FullyConnected(lb.Tanh(h), 2, name="head"))
    model.freeze("frozen")
    report = lb.gradcheck(model, np.array([[0, 1, 2, 0], [4, 0, 3, 3]]))
    report.require()
    assert "frozen.matrix" not in report.margins


def test_an_output_beside_the_loss_is_checked_too():
    scores, loss = classifier()
    side = lb.Apply(Gain(2.0), scores, weights={"gain": np.ones(3)}, name="side")
    assert (
        lb.gradcheck(lb.Model([scores, side], loss), images(2), method="directions")["side: dx"].verdict
        == "fail"
    )


def sequences(rng):
    x, lengths = lb.Input((None, 3), name="x"), lb.Input((), dtype="int64", name="lengths")
    gru = lb.GRU(x, 4, num_layers=3, bidirectional=True, lengths=lengths, dropout=0.2)
    batch = {"x": rng.standard_normal((3, 5, 3)), "lengths": [2, 5, 1]}
    batch["x"][0, 2:] = np.nan
    return [gru, gru.final_hidden], batch


def test_a_recurrent_stack_with_no_loss_and_nan_in_its_padding(rng, backend):
    outputs, batch = sequences(rng)
    model = lb.Model(outputs)
    lb.gradcheck(model, batch, method="directions").require()
    lb.compare(model, batch, backend=backend).require()


def test_resnet18(fast):
    net = zoo.resnet18(width=8)
    model, batch = net.model(backend=fast), net.random_batch(2)
    lb.gradcheck(model, batch).require()
    lb.compare(model, batch).require()


def test_the_kernels_of_train_step_and_predict_are_the_ones_judged(fast):
    model, batch = lb.Model(*classifier(dropout=True), backend=fast), images()
    report = lb.compare(model, batch)
    report.require()
    tasks = [
        task for training in (True, False) for task in model.schedule(batch, training).tasks if task.outputs
    ]
    assert {check.kernel for check in report} == {task.kernel.label for task in tasks if task.node.outputs}
    assert any("+" in check.name for check in report)
    assert 0 < report.drift["d(stem.kernel)"] < 1e-4


def test_a_model_that_has_learnt_its_batch_by_heart(fast):
    model, batch, optimizer = lb.Model(*classifier(), backend=fast), images(4), lb.Adam(0.05)
    losses = [model.train_step(batch, optimizer) for _ in range(100)]
    assert losses[-1] < 1e-3
    lb.compare(model, batch).require()
    lb.gradcheck(model, batch, method="directions").require()


def test_inference_alone_needs_no_labels(fast):
    report = lb.compare(lb.Model(*classifier()), {"image": images()["image"]}, backend=fast, training=False)
    report.require()
    assert all(check.name.endswith("[inference]") for check in report)


def test_a_float64_reference_model_is_compared_with_float32_kernels():
    available("numba")
    report = lb.compare(lb.Model(*classifier(), backend="reference", dtype="float64"), images())
    report.require()
    assert all(check.kernel.startswith("numba:") for check in report)


def test_a_wrong_kernel_is_blamed_and_those_after_it_are_not(own_twins):
    def gain(x, gain):
        return 1.001 * gain * x

    lb.register_twin(Gain, (gain, lambda dy, x, gain: (gain * dy, (x * dy).sum(axis=0))), "reference")
    report = lb.compare(with_gain(1.0), images(), backend="reference")
    assert [check.name for check in report.failures] == ["mine: y", "mine: y [inference]"]
    assert "constant factor" in report["mine: y"].hint
    assert report.drift["scores"] > 1e-4  # measured against the op, and not against its twin


def test_a_fallback_is_no_pass():
    available("numba")
    report = lb.compare(with_gain(1.0), images())
    assert report.verdict == "unsupported"
    assert {check.name.partition(":")[0] for check in report if not check.passed} == {"mine"}
    assert "no kernel for Gain" in str(lb.compare(with_gain(1.0), images(), backend="numba"))


def test_a_model_on_two_ranks():
    def check(comm):
        model = lb.Model(*classifier(), comm=comm, parallel_strategy=lb.ParallelStrategy(height_groups=2))
        return lb.gradcheck(model, images(2), method="directions").passed, lb.compare(
            model, images(2), backend="reference"
        ).passed

    assert lb.simulate(2, check) == [(True, True)] * 2


def test_bad_arguments():
    model = lb.Model(*classifier())
    for check in lb.gradcheck, lb.compare:
        with pytest.raises(TypeError, match="one batch"):
            check(model)
        with pytest.raises(ValueError, match="expected shape"):
            check(model, images() | {"image": np.ones((8, 2, 6))})
    with pytest.raises(ValueError, match="register_twin"):
        lb.compare(model, images(), kernel=ops.Relu())
