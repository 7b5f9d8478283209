"""What PyTorch lacks, against onnxruntime, SciPy or the equation written out."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from scipy.signal import convolve, correlate
from scipy.special import expit

from lbref import ops
from lbref.verify import select
from tests.conftest import optional


def onnxruntime(kind, inputs, outputs=1, **attributes):
    """One node in float32, the only dtype that all of these kernels have."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {k: x.astype("f4" if x.dtype.kind == "f" else "i4") for k, x in zip(names, inputs) if k}
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(kind, names, results, **attributes)],
        kind,
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for k, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    return optional("onnxruntime").InferenceSession(model.SerializeToString()).run(None, feeds)


def cases(*patterns):
    return pytest.mark.parametrize("case", select(patterns), ids=lambda case: case.id)


@cases("Pooling/*asymmetric padding", "Pooling/*same", "Pooling/*dilated", "Pooling/*everything")
def test_pooling(case):
    op, (x,) = case.op, case.draw()
    rank = x.ndim - 2
    window = {"kernel_shape": op.kernel_size, "strides": op.stride, "dilations": op.dilation}
    attributes = {name: np.broadcast_to(value, rank).tolist() for name, value in window.items()}
    if op.padding == "same":
        attributes["auto_pad"] = "SAME_UPPER"
    else:
        attributes["pads"] = np.broadcast_to(op.padding, (rank, 2)).T.ravel().tolist()
    if op.mode != "max":
        attributes["count_include_pad"] = int(op.mode == "average")
    kind = "MaxPool" if op.mode == "max" else "AveragePool"
    (expected,) = onnxruntime(kind, [x], ceil_mode=int(op.ceil_mode), **attributes)
    np.testing.assert_allclose(op.forward(x)[0], expected, atol=1e-6)


@cases("GRU/*plain", "GRU/*reverse lengths", "GRU/reset first, odd sizes")
def test_both_forms_of_the_gru(case):
    op, (x, *weights, hidden, lengths) = case.op, case.draw()
    (y, final), _ = op.forward(x, *weights, hidden, lengths)
    ih, hh, *biases = (w.reshape(3, -1)[[1, 0, 2]].reshape(1, *w.shape) for w in weights)  # update gate first

    def run(linear_before_reset):
        inputs = [np.nan_to_num(x).swapaxes(0, 1), ih, hh, np.hstack(biases), lengths, hidden[None]]
        settings = {"hidden_size": hidden.shape[1], "direction": "reverse" if op.reverse else "forward"}
        return onnxruntime("GRU", inputs, 2, linear_before_reset=int(linear_before_reset), **settings)

    expected, expected_final = run(op.linear_before_reset)
    np.testing.assert_allclose(y, expected[:, 0].swapaxes(0, 1), atol=1e-5)
    np.testing.assert_allclose(final, expected_final[0], atol=1e-5)
    assert np.abs(final - run(not op.linear_before_reset)[1][0]).max() > 1e-2


@cases("LSTM/clipped", "LSTM/clipped unevenly")
def test_the_cell_is_clipped_before_the_output_reads_it(case):
    x, ih_matrix, hh_matrix, ih_bias, hh_bias, hidden, _, cell, _ = inputs = case.draw()
    low, high = case.op.cell_clip if np.iterable(case.op.cell_clip) else (-0.4, 0.4)
    (y, _, final_cell), _ = case.op.forward(*inputs)
    for t in range(x.shape[1]):
        i, f, g, o = np.split(x[:, t] @ ih_matrix.T + ih_bias + hidden @ hh_matrix.T + hh_bias, 4, axis=1)
        cell = (expit(f) * cell + expit(i) * np.tanh(g)).clip(low, high)
        hidden = expit(o) * np.tanh(cell)
        np.testing.assert_allclose(y[:, t], hidden, atol=1e-12)
    np.testing.assert_allclose(final_cell, cell, atol=1e-12)
    assert np.isin(cell, [low, high]).any()


def test_four_spatial_axes(rng):
    x, kernel = rng.standard_normal((1, 1, 4, 5, 3, 4)), rng.standard_normal((1, 1, 2, 3, 1, 2))
    expected = correlate(np.pad(x[0, 0], 1), kernel[0, 0], "valid", "direct")[::2, ::2, ::2, ::2]
    np.testing.assert_allclose(ops.Convolution(2, 1).forward(x, kernel)[0][0, 0], expected, atol=1e-12)
    expected = convolve(x[0, 0], kernel[0, 0], "full", "direct")
    np.testing.assert_allclose(ops.Deconvolution().forward(x, kernel)[0][0, 0], expected, atol=1e-12)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2, 2, 2), axis=(2, 3, 4, 5))
    for mode, reduce in ("max", np.max), ("average", np.mean):
        y, _ = ops.Pooling(mode, 2, 1).forward(x)
        np.testing.assert_allclose(y, reduce(windows, axis=(-4, -3, -2, -1)), atol=1e-12)


def test_lbanns_adam_adds_eps_before_it_corrects(rng):
    gradient, weight = rng.standard_normal((2, 5))
    op = ops.AdamUpdate(eps=0.1, eps_before_correction=True)
    (updated, _, _), _ = op.forward(gradient, [0.3, 1, 0.1, 0.001], weight, np.zeros(5), np.zeros(5))
    step = 0.3 * np.sqrt(0.001) / 0.1 * (0.1 * gradient) / (np.sqrt(0.001 * gradient**2) + 0.1)
    np.testing.assert_allclose(updated, weight - step, atol=1e-12)


def test_a_dropout_mask_depends_on_position_seed_step_and_stream_alone():
    def mask(seed=1, step=2, stream=3, box=None):
        return ops.DropoutMask(0.7, stream, (40, 50, 20), box).forward([seed, step])[0]

    assert abs(mask().mean() - 0.7) < 0.01
    np.testing.assert_array_equal(mask(box=((3, 9), (0, 50), (5, 7))), mask()[3:9, :, 5:7])
    for other in mask(seed=2), mask(step=3), mask(stream=4), np.roll(mask(), 1):
        assert abs((other & mask()).mean() - 0.49) < 0.01
