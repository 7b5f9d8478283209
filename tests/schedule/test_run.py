from dataclasses import dataclass, field

import numpy as np
import pytest

import lbref as lb
from tests.networks import Root, TorchClassifier, assert_same, classifier, images


def test_a_run_matches_pytorch(torch):
    model, batch = lb.Model(*classifier(), dtype="float64"), images()
    run, twin = model.forward(batch), TorchClassifier(torch, model.weights)
    gradients, loss = run.backward(), twin.loss(batch)
    loss.backward()
    assert run.loss == pytest.approx(loss.item(), rel=1e-12)
    expected = {key: w.grad.numpy() for key, w in twin.weights.items() if w.requires_grad}
    assert_same(gradients.weights, expected, 1e-10)
    assert_same(
        gradients.running, {key: twin.arrays()[key] for key in twin.weights.keys() - expected.keys()}, 1e-10
    )
    assert_same(
        {"y": run.activation("relu"), "dy": run.error_signal("relu"), "dx": gradients.inputs["image"]},
        {"y": twin.relu.detach().numpy(), "dy": twin.relu.grad.numpy(), "dx": twin.image.grad.numpy()},
        1e-10,
    )


def test_backward_from_given_error_signals(torch, backend, rng):
    model, batch = lb.Model(*classifier(), backend=backend), images()
    signals = {"scores": rng.normal(size=(8, 3)), "relu": rng.normal(size=(8, 4, 6, 6))}
    twin = TorchClassifier(torch, model.weights)
    twin.loss(batch)
    torch.autograd.backward([twin.scores, twin.relu], list(map(torch.tensor, signals.values())))
    expected = {key: w.grad.numpy() for key, w in twin.weights.items() if w.requires_grad}
    assert_same(model.forward(batch).backward(signals).weights, expected, 1e-5)


def test_a_run_is_untouched_by_what_happens_later(backend):
    model, batch = lb.Model(*classifier(dropout=True), backend=backend), images()
    before, expected = dict(model.weights), model.forward(batch).backward()
    run = model.forward(batch)
    scores = run.outputs["scores"].copy()
    assert_same(model.weights, before)

    batch["image"][:] = 0
    model.forward(images(seed=1)).backward()
    model.train_step(images(seed=2), lb.SGD(1))
    model.predict(images(64))
    for _ in range(2):
        assert_same(run.backward().weights, expected.weights)
        run.backward({"scores": np.ones((8, 3))})
    assert np.array_equal(run.outputs["scores"], scores)


def test_a_run_that_inherits_memory_sees_the_current_weights(backend):
    model = lb.Model(*classifier(), backend=backend)
    for seed in range(3):
        assert model.forward(images(seed=seed)).loss == pytest.approx(
            model.train_step(images(seed=seed), lb.SGD(0.1))
        )


def test_forward_backward_and_apply_gradients_equal_train_step(backend):
    apart, fused = (lb.Model(*classifier(dropout=True), backend=backend) for _ in range(2))
    optimizer = lb.SGD(0.1, momentum=0.9)
    for seed in range(3):
        apart.apply_gradients(apart.forward(images(seed=seed)).backward(), optimizer)
        fused.train_step(images(seed=seed), optimizer)
    assert_same(apart.weights, fused.weights, 1e-5)


@pytest.mark.parametrize(
    ("signals", "message"),
    [
        (None, "has no loss"),
        ({}, "at least one"),
        ({"score": np.ones((8, 3))}, "no layer is called 'score'.*'scores'"),
        ({"scores": np.ones(3)}, r"scores: its error signal must have shape \(8, 3\), got \(3,\)"),
    ],
)
def test_bad_error_signals(signals, message):
    with pytest.raises(ValueError, match=message):
        lb.Model(classifier()[0]).forward(images()["image"]).backward(signals)


def test_stepping_visits_each_layer_forward_then_backward(backend):
    model, batch = lb.Model(*classifier(), backend=backend), images()
    run = model.forward(batch)
    gradients, frames = run.backward(), list(model.steps(batch))
    inner = [name for name in model.layers if name not in batch]
    assert [(f.phase, f.layer) for f in frames] == [
        *[("forward", name) for name in model.layers],
        *[("backward", name) for name in reversed(inner)],
    ]
    backward = {frame.layer: frame for frame in frames}
    assert_same(backward["conv"].inputs, {"relu": run.activation("relu")})
    assert_same(
        backward["conv"].weight_gradients, {k: gradients.weights[k] for k in ("conv.kernel", "conv.bias")}
    )
    # At the fan-out, the sum gives its share first, and the convolution completes the error signal.
    assert np.array_equal(backward["sum"].input_gradients["relu"], backward["sum"].error_signal)
    assert np.array_equal(backward["conv"].input_gradients["relu"], run.error_signal("relu"))
    (_, moments), _ = backward["norm"].saved
    np.testing.assert_allclose(moments.mean, run.activation("stem").mean(axis=(0, 2, 3)), atol=1e-6)


@dataclass(frozen=True)
class Spy(lb.ops.Identity):
    calls: list = field(default_factory=list, compare=False)

    def forward(self, x):
        self.calls.append(x)
        return x.copy(), None


def test_stepping_runs_a_layer_only_when_it_is_reached():
    spy = Spy()
    steps = lb.Model(lb.Apply(spy, lb.Relu(lb.Input(2)))).steps([[1, -1]])
    assert (next(steps).layer, next(steps).layer, len(spy.calls)) == ("input1", "relu1", 0)
    assert (next(steps).output.tolist(), len(spy.calls)) == ([[1, 0]], 1)


def test_gates_can_be_read(backend, rng):
    gru = lb.GRU(lb.Input((None, 3)), 4, num_layers=2, dropout=0.5, name="gru")
    run = lb.Model(gru, backend=backend).forward(rng.normal(size=(2, 5, 3)))
    _, top = run.gates("gru")
    y = run.outputs["gru"]
    np.testing.assert_allclose(
        y[:, 1:], (1 - top.update[:, 1:]) * top.candidate[:, 1:] + top.update[:, 1:] * y[:, :-1], atol=1e-6
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("x", "culprit"),
    [(4, None), (np.nan, ("x", "forward")), (-1, ("root", "forward")), (0, ("root", "backward"))],
)
def test_the_first_nan_is_found(x, culprit):
    y = lb.Tanh(
        lb.Apply(Root(), lb.Scale(lb.Input(1, name="x"), 2), weights={"gain": np.ones(1)}, name="root")
    )
    model = lb.Model(y, lb.MeanSquaredError(y, lb.Constant(0.5, 1)))
    assert model.forward([[x]]).first_nan() == culprit


def test_statistics():
    run = lb.Model(*classifier()).forward(images())
    gradient = run.backward().weights["conv.kernel"]
    rows = {row[:2]: row[2:] for row in run.statistics().rows}
    assert rows["norm", "output"][:2] == pytest.approx((0, 1), abs=1e-4)
    assert rows["relu", "output"][-1] == np.mean(run.activation("relu") == 0)
    assert rows["conv", "gradient of conv.kernel"][2:4] == (gradient.min(), gradient.max())
