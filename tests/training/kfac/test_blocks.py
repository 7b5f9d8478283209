"""Each block against a Fisher matrix that is built from one backward pass for each sample."""

import itertools

import numpy as np
import pytest

import lbref as lb
from lbref import ops
from lbref.training.kfac.blocks import recurrent


def regression(y, **keywords):
    loss = lb.MeanSquaredError(y, lb.Input(y.dims, name="truth"), name="loss")
    return lb.Model(y, loss, backend="reference", dtype="float64", **keywords)


def fisher(model, batch, keys, groups):
    """For each group of rows of [matrix | bias]: the mean over the samples of g g^T."""
    run, count = model.forward(batch), len(batch["truth"])
    gradients = [run.backward({"loss": one}).weights for one in np.eye(count)]
    rows = [np.hstack([each[key].reshape(len(each[key]), -1) for key in keys]) for each in gradients]
    g = np.reshape(rows, (count, groups, -1))
    return np.einsum("ngi,ngj->gij", g, g) / count


def assert_exact(model, batch, blocks, groups=1):
    expected = [fisher(model, batch, keys, groups) for keys in blocks]
    model.train_step(batch, kfac := lb.KFAC(lb.SGD(0.1)))
    factors = kfac.factors(model)
    assert set(factors) == {keys[0] for keys in blocks}
    for keys, matrices in zip(blocks, expected):
        A, G = factors[keys[0]]
        products = [np.kron(g, a) for g, a in zip(G, itertools.cycle(A))]
        assert np.abs(matrices).max() > 1e-8
        np.testing.assert_allclose(products, matrices, rtol=1e-10, atol=1e-12 * np.abs(matrices).max())


AFFINE = {
    "fully connected": ((2, 3), lb.FullyConnected, {"num_neurons": 4}, 0),
    "no bias": ((5,), lb.FullyConnected, {"num_neurons": 3, "has_bias": False}, 0),
    "channelwise": ((3, 4), lb.ChannelwiseFullyConnected, {"num_neurons": 2}, 1),
    "1-d": ((2, 7), lb.Convolution, {"out_channels": 3, "kernel_size": 3, "padding": ((2, 1),)}, 0),
    "2-d": (
        (4, 6, 5),
        lb.Convolution,
        {"out_channels": 4, "kernel_size": 2, "stride": 2, "dilation": 2, "groups": 2},
        0,
    ),
    "3-d": ((1, 3, 3, 2), lb.Convolution, {"out_channels": 2, "kernel_size": 2, "has_bias": False}, 0),
}


@pytest.mark.parametrize("name", AFFINE)
def test_affine_blocks_are_exact_when_every_input_meets_every_error(name, rng):
    dims, layer, settings, features = AFFINE[name]
    y = layer(lb.Input(dims, name="x"), name="y", **settings)
    model, inputs = regression(y), rng.normal(size=(3, *dims))
    others = y.dims[:features] + y.dims[features + 1 :]
    # An error at one position at a time leaves a sample's uses uncorrelated.
    places = np.eye(int(np.prod(others))).reshape(-1, *others)
    signals = rng.normal(size=(2, y.dims[features]))
    errors = [np.moveaxis(np.multiply.outer(e, place), 0, features) for e in signals for place in places]
    x, error = map(np.array, zip(*itertools.product(inputs, errors)))
    batch = {"x": x, "truth": model.predict({"x": x})["y"] - error}
    assert_exact(model, batch, [list(model.weights)], settings.get("groups", 1))


@pytest.mark.parametrize("dims", [(3,), (3, 4, 2)])
def test_the_batch_norm_block_is_always_exact(dims, rng):
    y = lb.BatchNormalization(lb.Input(dims, name="x"), weights={"scale": [2, -1, 0], "bias": 3}, name="y")
    batch = {"x": rng.normal(5, 2, (7, *dims)), "truth": rng.normal(size=(7, *dims))}
    assert_exact(regression(y), batch, [["y.scale", "y.bias"]])


@pytest.mark.parametrize(
    ("layer", "settings", "gates"),
    [(lb.GRU, {}, 3), (lb.GRU, {"linear_before_reset": False}, 3), (lb.LSTM, {}, 4), (lb.RNN, {}, 1)],
)
def test_stacked_recurrent_blocks_are_exact_for_one_step_on_one_input(layer, settings, gates, rng):
    x, hidden = lb.Input((1, 3), name="x"), lb.Input((4, 2), name="hidden")
    y = layer(x, 2, num_layers=2, bidirectional=True, initial_hidden=hidden, name="y", **settings)
    batch = {
        source.name: np.broadcast_to(rng.normal(size=source.dims), (6, *source.dims))
        for source in (x, hidden)
    }
    places = itertools.product(("ih", "hh"), ("l0", "l0_reverse", "l1", "l1_reverse"))
    blocks = [[f"y.{side}_matrix_{place}", f"y.{side}_bias_{place}"] for side, place in places]
    assert_exact(regression(y), batch | {"truth": rng.normal(size=(6, 1, 4))}, blocks, gates)


@pytest.mark.parametrize("op", [ops.GRU(), ops.GRU(True, False), ops.LSTM(), ops.RNN()], ids=str)
def test_the_uses_of_ragged_sequences_add_up_to_the_gradient_through_time(op, rng):
    rows, lengths = 2 * op.num_gates, np.array([5, 0, 3])
    inputs = [rng.normal(size=shape) for shape in [(3, 5, 4), (rows, 4), (rows, 2), rows, rows, (3, 2)]]
    inputs[0][2, 3:] = np.nan
    outputs, saved = op.forward(*inputs, lengths)
    doutputs = [rng.normal(size=y.shape) for y in outputs]
    _, *gradients = op.backward(saved, *doutputs)
    for (a, e), matrix, bias in zip(
        recurrent(op, [*inputs, lengths], *doutputs), gradients[:2], gradients[2:4], strict=True
    ):
        assert a.shape[1] == lengths.sum()
        np.testing.assert_allclose(np.vstack(e.mT @ a), np.column_stack([matrix, bias]), rtol=1e-10)


def test_tied_weights_are_one_block_with_the_uses_of_both_layers(rng):
    first = lb.FullyConnected(lb.Input((3,), name="x"), 3, has_bias=False, name="first")
    model, x = regression(lb.FullyConnected(first, 3, has_bias=False, weights=first)), rng.normal(size=(5, 3))
    inputs = np.vstack([x, x @ model.weights["first.matrix"].T])
    model.train_step({"x": x, "truth": x}, kfac := lb.KFAC(lb.SGD(0.1)))
    ((A, _),) = kfac.factors(model).values()
    np.testing.assert_allclose(A[0], inputs.T @ inputs / 10)
