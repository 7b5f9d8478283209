"""Mistakes that other libraries have shipped, each on an example small enough to work out by hand."""

from dataclasses import replace

import numpy as np
import pytest

import lbref as lb
from lbref import ops
from lbref.verify import select
from tests.conftest import available

CELLS = pytest.mark.parametrize("cell", [ops.RNN(), ops.GRU(), ops.LSTM()], ids=repr)


def weights(cell, rng, features=3, size=4):
    rows = cell.num_gates * size
    return [rng.standard_normal(shape) / 2 for shape in [(rows, features), (rows, size), rows, rows]]


def test_dilation_counts_from_one():
    x, kernel = np.ones((1, 2, 9)), np.ones((2, 2, 3))
    assert ops.Convolution(dilation=2).forward(x, kernel)[0].shape == (1, 2, 5)
    assert ops.Pooling("max", 3, 1, dilation=2).forward(x)[0].shape == (1, 2, 5)
    assert ops.Deconvolution(dilation=2).forward(x, kernel)[0].shape == (1, 2, 13)


def test_batch_norm_normalizes_by_the_biased_variance_and_tracks_the_unbiased():
    op = ops.BatchNormalization(decay=0.5, epsilon=1e-12)
    (y, mean, variance), _ = op.forward([[0.0], [2.0]], [1.0], [0.0], [0.0], [0.0])
    np.testing.assert_allclose([*y[:, 0], *mean, *variance], [-1, 1, 0.5, 1])


def test_a_large_mean_does_not_swamp_the_variance(rng):
    x = (1e4 + rng.standard_normal((500, 2, 20))).astype("float32")
    np.testing.assert_allclose(ops.Moments().forward(x)[0][1], x.var((0, 2), dtype="float64"), rtol=1e-4)


def test_padding_never_wins_a_maximum():
    assert ops.Pooling("max", 3, 2, 1).forward([[[-1.0, -2, -3, -4]]])[0].tolist() == [[[-1, -2]]]


@pytest.mark.parametrize("mode", ops.pooling.MODES)
def test_ceil_mode_makes_no_window_without_data(mode):
    y, _ = ops.Pooling(mode, 3, 3, 1, ceil_mode=True).forward(np.ones((1, 1, 5)))
    assert y.shape == (1, 1, 2)
    assert np.isfinite(y).all()


@pytest.mark.parametrize(("mode", "end"), [("average", 2 / 3), ("average_no_pad", 1)])
def test_padding_counts_alike_at_both_ends(mode, end):
    np.testing.assert_allclose(
        ops.Pooling(mode, 3, 1, 1).forward(np.ones((1, 1, 4)))[0], [[[end, 1, 1, end]]]
    )


def test_deconvolution_is_the_adjoint_of_convolution(rng):
    settings = {"stride": (2, 3), "padding": ((1, 2), (0, 1)), "dilation": (2, 1), "groups": 2}
    x, kernel = rng.standard_normal((2, 4, 9, 8)), rng.standard_normal((6, 2, 3, 2))
    y, _ = ops.Convolution(**settings).forward(x, kernel)
    other = rng.standard_normal(y.shape)
    back, _ = ops.Deconvolution(**settings, output_padding=(1, 1)).forward(other, kernel)
    assert np.vdot(y, other) == pytest.approx(np.vdot(x, back), abs=1e-10)


def test_a_batchs_gradient_is_the_sum_of_its_samples(rng):
    op, x, kernel = ops.Convolution(padding=1), rng.standard_normal((3, 2, 5)), rng.standard_normal((4, 2, 3))
    dy = rng.standard_normal((3, 4, 5))

    def dkernel(samples):
        return op.backward(op.forward(x[samples], kernel)[1], dy[samples])[1]

    np.testing.assert_allclose(dkernel([0, 1, 2]), sum(dkernel([n]) for n in range(3)), atol=1e-12)


def test_a_broadcast_upstream_gradient_is_like_its_copy():
    for case in select(["BatchNormalization/image", "Convolution/plain", "EntrywiseScaleBias/image"]):
        y, saved = case.op.forward(*case.draw())
        dy = np.broadcast_to(y[:1, :1], y.shape)
        for got, right in zip(case.op.backward(saved, dy)[:3], case.op.backward(saved, dy.copy())):
            np.testing.assert_allclose(got, right, atol=1e-12)


@CELLS
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("fill", [0, 1e6, np.nan])
def test_a_sample_in_a_batch_equals_that_sample_alone(cell, reverse, fill, rng):
    cell, own, lengths = replace(cell, reverse=reverse), weights(cell, rng), np.array([2, 5, 1])
    padding = np.arange(5) >= lengths[:, None]
    x = np.where(padding[..., None], fill, rng.standard_normal((3, 5, 3)))
    dy = rng.standard_normal((3, 5, 4))
    (y, final, *_), saved = cell.forward(x, *own, None, lengths)
    dx = cell.backward(saved, dy)[0]
    assert not y[padding].any()
    assert not dx[padding].any()
    for n, length in enumerate(lengths):
        valid = np.s_[n : n + 1, :length]
        (alone, alone_final, *_), saved = cell.forward(x[valid], *own)
        np.testing.assert_allclose(y[valid], alone, atol=1e-12)
        np.testing.assert_allclose(final[n], alone_final[0], atol=1e-12)
        np.testing.assert_allclose(dx[valid], cell.backward(saved, dy[valid])[0], atol=1e-12)


@CELLS
@pytest.mark.parametrize(("steps", "lengths"), [(3, [0, 3]), (0, None)])
def test_an_empty_sequence_passes_its_state_through(cell, steps, lengths, rng):
    hidden, dfinal = rng.standard_normal((2, 2, 4))
    (y, final, *_), saved = cell.forward(np.ones((2, steps, 3)), *weights(cell, rng), hidden, lengths)
    assert not y[0].any()
    np.testing.assert_array_equal(final[0], hidden[0])
    np.testing.assert_array_equal(cell.backward(saved, np.ones_like(y), dfinal)[5][0], dfinal[0])


@CELLS
def test_a_later_forward_leaves_an_earlier_one_usable(cell, rng):
    own, (a, b), dy = weights(cell, rng), rng.standard_normal((2, 1, 3, 3)), rng.standard_normal((1, 3, 4))
    expected = cell.backward(cell.forward(a, *own)[1], dy)
    _, saved = cell.forward(a, *own)
    cell.forward(b, *own)
    for _ in range(2):
        np.testing.assert_equal(cell.backward(saved, dy), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("op", [ops.Sigmoid(), ops.Elu(), ops.Softmax(), ops.LogSoftmax()], ids=repr)
def test_extreme_inputs_do_not_overflow(op):
    y, saved = op.forward(np.array([[-1e4, 0, 1e4]], "float32"))
    assert np.isfinite([y, *op.backward(saved, np.ones_like(y))]).all()


def test_backward_refuses_a_gradient_that_would_only_broadcast():
    op = ops.EntrywiseScaleBias()
    _, saved = op.forward(np.ones((2, 3), np.float32), np.ones(3, np.float32), np.ones(3, np.float32))
    with pytest.raises(ValueError, match=r"dy must have shape \(2, 3\), got \(1, 3\)"):
        op.backward(saved, np.ones((1, 3)))
    dx, _, dbias = op.backward(saved, np.float32([[1, 2, 3], [4, 5, 6]]))
    assert (dx.dtype, dbias.tolist()) == (np.float32, [5, 7, 9])


@pytest.mark.parametrize("name", ["reference", "numba"])
def test_the_logarithm_of_a_probability_near_one_keeps_its_digits(name):
    twin = lb.backend.Twin(ops.LogSoftmax(), lb.get_backend(available(name)))
    y, _ = twin.forward(np.float32([[0, -18, -18], [5, 5, -np.inf]]))
    np.testing.assert_allclose(y[:, 0], [-2 * np.exp(-18), -np.log(2)], 1e-6)
