"""Whole models against PyTorch in float64, which also proves that the benchmark's peer does the same work."""

from functools import partial

import numpy as np
import pytest

import lbref as lb
from lbref import zoo
from lbref.bench import networks
from tests.networks import assert_same


def assorted():
    """The layers that no other network here has."""
    x = lb.Input((4, 6, 5), name="x")
    h = lb.Elu(lb.ChannelwiseScaleBias(lb.EntrywiseScaleBias(x)), 0.7)
    h = lb.Pooling(
        lb.Multiply(lb.Sigmoid(h), lb.Tanh(lb.Scale(x, 2))), "average_no_pad", 3, 2, 1, ceil_mode=True
    )
    h = lb.Slice(lb.Transpose(lb.Sum(h, lb.StopGradient(h), lb.Identity(h)), (2, 0, 1)), 1, 1, 3)
    return zoo.classifier(lb.FullyConnected(lb.LogSoftmax(lb.Softmax(lb.Reshape(h, (3, -1)), -1)), 3))


NETWORKS = {
    "lenet5": zoo.lenet5,
    "resnet18": partial(zoo.resnet18, stem="imagenet", size=40, width=2),
    "vgg": partial(zoo.vgg, dims=(3, 8, 8), widths=(4, 6)),
    "unet": partial(zoo.unet, (1, 11, 10), width=2),
    "3-d unet": partial(zoo.unet, (2, 5, 4, 6), width=2, levels=1),
    "cosmoflow": partial(zoo.cosmoflow, 8, 2),
    "digits gru": partial(zoo.digits_gru, 5),
    "streaming lstm": partial(zoo.char_rnn, "lstm", 5, 2, 3, steps=6),
    "ragged gru": partial(networks.tagger, "GRU", 6, 5, ragged=True, num_layers=2, bidirectional=True),
    "projected lstm": partial(networks.tagger, "LSTM", 4, 5, projection_size=3),
    "relu rnn": partial(networks.tagger, "RNN", 4, 5, nonlinearity="relu"),
    "grouped deconvolution": partial(networks.convolutions, (4, 7), 6, 3, 2, 1, 2, 2, kind=lb.Deconvolution),
    "assorted": assorted,
}


@pytest.fixture
def to_torch(torch):
    from lbref.bench.peer import to_torch

    return to_torch


@pytest.mark.parametrize("name", NETWORKS)
def test_training_and_inference_match_pytorch(torch, to_torch, name):
    blueprint = NETWORKS[name]()
    model, batch = blueprint.model(backend="reference", dtype="float64"), blueprint.random_batch(3)
    module = to_torch(model, loss=True)
    ours, theirs = lb.SGD(0.02, momentum=0.9), torch.optim.SGD(module.parameters(), 0.02, 0.9)
    for _ in range(2):
        theirs.zero_grad()
        (loss := module(module.tensors(batch))).backward()
        theirs.step()
        assert model.train_step(batch, ours) == pytest.approx(loss.item(), rel=1e-10)
    for key, weight in module.weights.items():
        np.testing.assert_allclose(model.weights[key].ravel(), weight.detach().ravel(), 0, 1e-10, err_msg=key)
    assert module.weights.keys() == model.weights.keys()

    module = to_torch(model).eval()
    module.fold_batch_norm()
    outputs = {key: y.detach().numpy() for key, y in module(module.tensors(batch)).items()}
    assert_same(model.predict(batch), outputs, 1e-10)


def test_a_layer_with_no_counterpart_is_named(to_torch):
    y = lb.Convolution(lb.Input((1, 6)), 1, 2, padding="same", name="uneven")
    with pytest.raises(NotImplementedError, match="uneven: .* asymmetric padding"):
        to_torch(lb.Model(y, backend="reference"))
