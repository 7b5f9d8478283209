import numpy as np
import pytest

import lbref as lb
from lbref.formats import rnn_from_mxnet, rnn_from_torch, rnn_to_mxnet, rnn_to_torch
from tests.networks import assert_same


def model_of(cell="GRU", **settings):
    rnn = getattr(lb, cell)(lb.Input((None, 3), name="x"), 4, name="rnn", **settings)
    return lb.Model(rnn, backend="reference", dtype="float64")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("cell", "projection"), [("GRU", 0), ("RNN", 0), ("LSTM", 0), ("LSTM", 2)])
def test_a_pytorch_module_gives_the_same_outputs_here(torch, rng, cell, projection, bias):
    theirs, ours = ({"proj_size": 2}, {"projection_size": 2}) if projection else ({}, {})
    module = getattr(torch.nn, cell)(3, 4, 2, bias=bias, batch_first=True, bidirectional=True, **theirs)
    parent = torch.nn.ModuleDict({"encoder": module, "head": torch.nn.Linear(2, 2)}).double()
    model, x = model_of(cell, num_layers=2, bidirectional=True, **ours), rng.normal(size=(2, 5, 3))
    rnn_from_torch(model, "rnn", parent.state_dict(), prefix="encoder.")
    assert_same(model.predict(x), {"rnn": module(torch.tensor(x))[0].detach().numpy()}, 1e-10)
    if bias:
        assert_same(rnn_to_torch(model, "rnn"), {k: v.numpy() for k, v in module.state_dict().items()})


def test_mxnet_has_all_matrices_and_then_all_biases():
    model = model_of("LSTM", num_layers=2, bidirectional=True, projection_size=2)
    size = 2 * sum(16 * (features + 2 + 2) + 2 * 4 for features in (3, 4))
    rnn_from_mxnet(model, "rnn", np.arange(size))
    starts = {"ih_matrix_l0": 0, "hh_matrix_l0": 48, "projection_l0": 80, "ih_matrix_l0_reverse": 88}
    starts |= {"ih_matrix_l1": 176, "ih_bias_l0": 384, "hh_bias_l0": 400, "ih_bias_l0_reverse": 416}
    for key, start in starts.items():
        weight = model.weights[f"rnn.{key}"]
        np.testing.assert_array_equal(weight, start + np.arange(weight.size).reshape(weight.shape))
    np.testing.assert_array_equal(rnn_to_mxnet(model, "rnn"), np.arange(size))


def test_weights_that_do_not_fit_change_nothing():
    model = model_of()
    before, state = dict(model.weights), {k: v + 1 for k, v in rnn_to_torch(model, "rnn").items()}
    with pytest.raises(ValueError, match=r"has \[.*'weight_ih_l1'\] to spare"):
        rnn_from_torch(model, "rnn", rnn_to_torch(model_of(num_layers=2), "rnn"))
    with pytest.raises(ValueError, match=r"lacks \['bias_hh_l0'\]"):
        rnn_from_torch(model, "rnn", {k: v for k, v in state.items() if k != "bias_hh_l0"})
    with pytest.raises(ValueError, match=r"hh_bias_l0: expected shape \(12,\), got \(16,\)"):
        rnn_from_torch(model, "rnn", state | {"bias_hh_l0": np.zeros(16)})
    with pytest.raises(ValueError, match=r"108 parameters, got shape \(107,\)"):
        rnn_from_mxnet(model, "rnn", np.zeros(107))
    assert_same(dict(model.weights), before)


def test_layers_without_a_counterpart_are_refused():
    with pytest.raises(ValueError, match="linear_before_reset=True"):
        rnn_to_torch(model_of(linear_before_reset=False), "rnn")
    with pytest.raises(ValueError, match="x is not a recurrent layer"):
        rnn_to_mxnet(model_of(), "x")
