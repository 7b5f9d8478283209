"""Small image classifiers. Their inputs are "image" and "label", and their output is "scores"."""

from collections.abc import Sequence

from .. import layers as L
from ..layers import Layer
from ..ops.window import Ints
from .blueprint import Blueprint


def classifier(scores: Layer) -> Blueprint:
    """Adds the labels, loss and accuracy to class scores, for a whole sample or for each of its positions."""
    label = L.Input(scores.dims[1:], dtype="int64", name="label")
    loss = L.SoftmaxCrossEntropy(scores, label, name="loss")
    return Blueprint((scores,), loss, (L.Accuracy(scores, label, name="accuracy"),))


def normalized(x: Layer, channels: int, conv: str, norm: str, size: int = 3, stride: Ints = 1) -> Layer:
    """A convolution and a batch norm with the names given. The batch norm would cancel a bias."""
    x = L.Convolution(x, channels, size, stride, padding=size // 2, has_bias=False, name=conv)
    return L.BatchNormalization(x, name=norm)


def lenet5(num_classes: int = 10) -> Blueprint:
    """LeNet-5 for 28x28 grey images, with ReLU and max pooling."""
    x: Layer = L.Input((1, 28, 28), name="image")
    x = L.Pooling(L.Relu(L.Convolution(x, 6, 5, padding=2, name="conv1")), "max", 2)
    x = L.Pooling(L.Relu(L.Convolution(x, 16, 5, name="conv2")), "max", 2)
    x = L.Relu(L.FullyConnected(x, 120, name="fc1"))
    x = L.Relu(L.FullyConnected(x, 84, name="fc2"))
    return classifier(L.FullyConnected(x, num_classes, name="scores"))


def vgg(
    num_classes: int = 10,
    dims: Sequence[int] = (3, 32, 32),
    widths: Sequence[int] = (64, 128, 256),
    batch_norm: bool = True,
) -> Blueprint:
    """A VGG-like net: for each width, two 3x3 convolutions and a max pooling."""
    x: Layer = L.Input(dims, name="image")
    for stage, width in enumerate(widths, 1):
        for place in (f"{stage}a", f"{stage}b"):
            if batch_norm:
                x = L.Relu(normalized(x, width, f"conv{place}", f"bn{place}"))
            else:
                x = L.Relu(L.Convolution(x, width, 3, padding=1, name=f"conv{place}"))
        x = L.Pooling(x, "max", 2)
    return classifier(L.FullyConnected(x, num_classes, name="scores"))


def digits_cnn(width: int = 16) -> Blueprint:
    """Two convolutions and two fully connected layers, for the 8x8 ``digits``."""
    x: Layer = L.Input((1, 8, 8), name="image")
    x = L.Relu(L.Convolution(x, width, 3, padding=1, name="conv1"))
    x = L.Relu(L.Convolution(x, 2 * width, 3, padding=1, name="conv2"))
    x = L.Relu(L.FullyConnected(L.Pooling(x, "max", 2), 4 * width, name="fc"))
    return classifier(L.FullyConnected(x, 10, name="scores"))


def digits_gru(hidden_size: int = 64) -> Blueprint:
    """A GRU that reads one of the ``digits`` row by row, and classifies its last state."""
    rows = L.Reshape(L.Input((1, 8, 8), name="image"), (8, 8), name="rows")
    gru = L.GRU(rows, hidden_size, name="gru")
    return classifier(L.FullyConnected(gru.final_hidden, 10, name="scores"))
