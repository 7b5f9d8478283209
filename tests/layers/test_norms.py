"""The norm and loss layers in models: against PyTorch's modules, at their edges, and split between ranks."""

import numpy as np
import pytest

import lbref as lb
from tests.conftest import optional

DIMS = (6, 5, 4)
#: Each layer with its defaults, and PyTorch's module with its own.
NORMS = {
    "layer": (lb.LayerNorm, lambda nn: nn.LayerNorm(4)),
    "rms": (lb.RMSNorm, lambda nn: nn.RMSNorm(4)),
    "group": (lambda x: lb.GroupNorm(x, 3), lambda nn: nn.GroupNorm(3, 6)),
    "instance": (lb.InstanceNorm, lambda nn: nn.InstanceNorm2d(6)),
    "response": (lambda x: lb.LocalResponseNormalization(x, 4), lambda nn: nn.LocalResponseNorm(4)),
    "entrywise": (
        lb.EntrywiseBatchNormalization,
        lambda nn: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(120, affine=False), nn.Unflatten(1, DIMS)),
    ),
}


def predict(model, x):
    (y,) = model.predict(x).values()
    return y


def regression(norm, **options):
    """A norm between two convolutions, so that gradients pass through it."""
    y = lb.Convolution(norm(lb.Convolution(lb.Input(DIMS, name="x"), 6, 3, padding=1)), 6, 1, name="y")
    loss = lb.MeanAbsoluteError(y, lb.Input(DIMS, name="truth"))
    return lb.Model(y, loss, **{"backend": "reference", "dtype": "float64", **options})


@pytest.mark.parametrize("name", NORMS)
def test_defaults_are_pytorchs(name, rng):
    torch = optional("torch")
    ours, theirs = NORMS[name][0](lb.Input(DIMS, name="x")), NORMS[name][1](torch.nn).double()
    x = rng.normal(size=(3, *DIMS)) / 100  # small, so that epsilon shows
    loss = lb.MeanSquaredError(ours, lb.Constant(0, DIMS))
    model = lb.Model(ours, loss, backend="reference", dtype="float64")
    trainable = [w.shape for w in ours.weights.values() if w.trainable]
    assert trainable == [tuple(p.shape) for p in theirs.parameters()]
    expected = theirs(torch.tensor(x)).square().mean().item()
    assert model.train_step({"x": x}, lb.SGD(0)) == pytest.approx(expected, rel=1e-12)
    np.testing.assert_allclose(predict(model, x), theirs.eval()(torch.tensor(x)).detach(), atol=1e-12)


@pytest.mark.parametrize(
    "split", [{"height_groups": 3}, {"width_groups": 2}, {"channel_groups": 2}, {}], ids=str
)
@pytest.mark.parametrize("name", NORMS)
def test_a_split_changes_nothing(name, split, rng):
    batch = {"x": rng.normal(size=(3, *DIMS)) + np.arange(5)[:, None], "truth": rng.normal(size=(3, *DIMS))}

    def trained(comm=None):
        options = {"comm": comm, "parallel_strategy": lb.ParallelStrategy(**split)} if comm else {}
        model = regression(NORMS[name][0], **options)
        model.train_step(batch, lb.SGD(0.5))
        return model.gather_weights() | {"y": predict(model, batch["x"])}

    serial = trained()
    for result in lb.simulate(max(split.values(), default=2), trained):
        for key, value in serial.items():
            np.testing.assert_allclose(result[key], value, atol=1e-12, err_msg=key)


@pytest.mark.parametrize("norm", [lb.LayerNorm, lb.InstanceNorm, lambda x: lb.GroupNorm(x, 1)])
def test_a_large_mean_does_not_cancel(norm, backend):
    model = lb.Model(norm(lb.Input((1, None) if norm is not lb.LayerNorm else (1, 256))), backend=backend)
    assert not predict(model, np.full((1, 1, 256), 1234.0)).any()
    y = predict(model, 40000 + np.arange(256.0).reshape(1, 1, 256) % 4)
    np.testing.assert_allclose(y[0, 0, :4], [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


def test_a_spatial_split_sends_only_moments_and_keeps_a_large_mean_exact():
    def on_rank(comm):
        y = lb.InstanceNorm(lb.Input((2, 700)), parallel_strategy={"width_groups": 3})
        model, x = lb.Model(y, comm=comm, backend="reference"), np.full((1, 2, 700), 1234.567)
        nodes = model.schedule(x).graph.nodes
        return predict(model, x), max(tensor.shape[-1] for node in nodes for tensor in node.outputs)

    for y, longest in lb.simulate(3, on_rank):
        assert np.abs(y).max() < 1e-6
        assert longest <= 234


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: lb.GroupNorm(x, 4, name="n"), "n: num_groups=4 must divide the 6 channels"),
        (lambda x: lb.GroupNorm(lb.Input((None, 3)), 1), "a fixed number of channels"),
        (lambda x: lb.InstanceNorm(lb.Input(3)), "a channel axis and at least one more"),
        (lambda x: lb.RMSNorm(x, epsilon=-1), "RMSNorm: epsilon must not be negative"),
        (lambda x: lb.RMSNorm(lb.Input((3, None))), "cannot depend on a free axis"),
        (lambda x: lb.SoftmaxCrossEntropy(x, x, label_smoothing=2, name="n"), "n: label_smoothing must be"),
        (lambda x: lb.Accuracy(x, x, top_k=0), "top_k must be an integer of at least 1"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make(lb.Input(DIMS))
