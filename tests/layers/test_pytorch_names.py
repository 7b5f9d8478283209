import inspect
import re

import numpy as np
import pytest

import lbref as lb
from lbref.pytorch_names import CLASSES

X, SEQUENCE = lb.Input((3, 8, 8)), lb.Input((5, 4))


@pytest.mark.parametrize(
    "mistake, advice",
    [
        (lambda: lb.Convolution(X, 4, 3, bias=False), "Convolution has no argument 'bias'.*write has_bias"),
        (lambda: lb.Deconvolution(X, 4, 3, bias=False), "write has_bias"),
        (
            lambda: lb.FullyConnected(X, in_features=192, out_features=3),
            "leave it out.*\n.*write num_neurons",
        ),
        (lambda: lb.BatchNormalization(X, momentum=0.1), "write decay=1 - momentum"),
        (lambda: lb.Dropout(X, p=0.1), "write keep_prob=1 - p"),
        (lambda: lb.Softmax(X, dim=1), "dim=1 is axis=0"),
        (lambda: lb.LSTM(SEQUENCE, 4, proj_size=2), "write projection_size"),
        (lambda: lb.GRU(SEQUENCE, 4, batch_first=True), "leave it out"),
        (lambda: lb.Reduction(X, dim=1), "dim=1 is axes=0"),
        (lambda: lb.MultiHeadAttention(SEQUENCE, 2, is_causal=True), "write causal"),
        (lambda: lb.FullyConnected(X, 192, 8), "has_bias must be True or False, got 8.*parent, num_neurons"),
        (lambda: lb.Gelu(X, approximate="none"), "approximate must be True or False, got 'none'"),
        (lambda: lb.GRU(SEQUENCE, 4, 8, 2), "bidirectional must be True or False, got 2"),
        (lambda: lb.Select(X == 0, X, 1), "write lb.Equal"),
        (lambda: X * (X != 0), "write lb.Equal.*lb.NotEqual"),
        (lambda: max(X, X * 2), "neither true nor false.*lb.Maximum"),
        (lambda: 0 < X < 1, r"\(0 < h\) & \(h < 1\)"),
        (lambda: lb.SGD(lr=0.1), "write learn_rate"),
        (lambda: lb.Adam(betas=(0.9, 0.99)), "write beta1 and beta2"),
        # Advice would be wrong here: these classes have nothing by our name either.
        (lambda: lb.Relu(X, bias=False), "^Relu has no argument 'bias'$"),
        (lambda: lb.Adam(momentum=0.9), "^Adam has no argument 'momentum'$"),
        (lambda: lb.Relu(X, colour=1), "^Relu has no argument 'colour'$"),
    ],
)
def test_a_keyword_of_pytorchs_is_answered_with_ours(mistake, advice):
    with pytest.raises(TypeError, match=advice):
        mistake()


@pytest.mark.parametrize(
    "name, ours",
    [
        ("Flatten", "Reshape"),
        ("Conv3d", "Convolution"),
        ("ConvTranspose2d", "Deconvolution"),
        ("InstanceNorm2d", "InstanceNorm"),
        ("SiLU", "Silu"),
        ("Adagrad", "AdaGrad"),
        ("log_softmax", "LogSoftmax"),
        ("sum", "Reduction"),
    ],
)
def test_a_class_of_pytorchs_is_answered_with_ours(name, ours):
    with pytest.raises(AttributeError, match=f"write lb.{ours}"):
        getattr(lb, name)


def test_the_advice_names_what_exists():
    for theirs, ours in CLASSES.items():
        assert hasattr(lb, re.match(r"\w+", ours)[0]), theirs
    assert lb.Reshape(X, -1).dims == (192,)
    assert lb.Concatenation(X, X, axis=0).dims == (6, 8, 8)
    assert lb.Resize(X, 1, mode="area").dims == (3, 1, 1)


def test_a_tensors_method_is_answered_with_our_layer():
    with pytest.raises(AttributeError, match='Input has no attribute .mean.*lb.Reduction.x, "mean"'):
        X.mean(1)


def test_help_still_shows_the_arguments():
    assert {"learn_rate", "momentum"} <= inspect.signature(lb.SGD).parameters.keys()
    assert list(inspect.signature(lb.GRU).parameters)[:3] == ["parent", "hidden_size", "num_layers"]
    assert {"kernel_size", "output_padding"} <= inspect.signature(lb.Deconvolution).parameters.keys()


def test_an_array_may_be_a_factor():
    x, left, right = np.ones((2, 5, 4)), np.arange(10.0).reshape(2, 5), np.arange(12.0).reshape(4, 3)
    model = lb.Model(lb.Identity(left @ SEQUENCE @ right, name="y"), backend="reference")
    np.testing.assert_allclose(model.predict(x)["y"], left @ x @ right)
