"""Small networks and helpers that the tests of layers, schedules and training share."""

from dataclasses import dataclass

import numpy as np

import lbref as lb


def classifier(dropout=False):
    """A residual block, with a fan-out and batch norm, then pooling and a head. Returns (scores, loss)."""
    image, label = lb.Input((2, 6, 6), name="image"), lb.Input((), dtype="int64", name="label")
    stem = lb.Convolution(image, 4, 3, padding=1, has_bias=False, name="stem")
    h = lb.Relu(lb.BatchNormalization(stem, name="norm"), name="relu")
    h = lb.Relu(lb.Sum(lb.Convolution(h, 4, 3, padding=1, name="conv"), h, name="sum"), name="block")
    h = lb.Pooling(h, "max", 2, name="pool")
    scores = lb.FullyConnected(lb.Dropout(h, 0.8) if dropout else h, 3, name="scores")
    return scores, lb.SoftmaxCrossEntropy(scores, label, name="loss")


def images(count=8, seed=0):
    rng = np.random.default_rng(seed)
    return {"image": rng.normal(size=(count, 2, 6, 6)), "label": rng.integers(3, size=count)}


class TorchClassifier:
    """``classifier()`` in PyTorch, in float64."""

    def __init__(self, torch, weights):
        self.torch = torch
        self.weights = {key: torch.tensor(value, dtype=torch.float64) for key, value in weights.items()}
        self.trainable = [w.requires_grad_() for key, w in self.weights.items() if "running" not in key]

    def loss(self, batch, training=True):
        f, w = self.torch.nn.functional, self.weights
        self.image = self.torch.tensor(batch["image"], requires_grad=True)
        h = f.conv2d(self.image, w["stem.kernel"], padding=1)
        statistics = w["norm.running_mean"], w["norm.running_variance"]
        self.relu = f.relu(f.batch_norm(h, *statistics, w["norm.scale"], w["norm.bias"], training))
        self.relu.retain_grad()
        h = f.relu(f.conv2d(self.relu, w["conv.kernel"], w["conv.bias"], padding=1) + self.relu)
        self.scores = f.linear(f.max_pool2d(h, 2).flatten(1), w["scores.matrix"], w["scores.bias"])
        return f.cross_entropy(self.scores, self.torch.tensor(batch["label"]))

    def arrays(self):
        return {key: w.detach().numpy() for key, w in self.weights.items()}


@dataclass(frozen=True)
class Root(lb.ops.Op):
    """y = gain * sqrt(x), with no shape rule: a user's op. Its gradient at 0 is infinite."""

    def forward(self, x, gain):
        return gain * np.sqrt(x), (x, gain)

    def backward(self, saved, dy):
        x, gain = saved
        return dy * gain / (2 * np.sqrt(x)), (dy * np.sqrt(x)).sum(axis=0)


def assert_same(actual, expected, tolerance=0):
    """Two dicts of arrays agree, to within ``tolerance`` of each expected array's largest entry."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        bound = tolerance * np.abs(value).max(initial=0)
        np.testing.assert_allclose(actual[key], value, rtol=0, atol=bound, equal_nan=False, err_msg=key)


class Recorded:
    """The least that a stored array has: a shape, a dtype and slicing. It counts the reads of each entry."""

    def __init__(self, values, name=""):
        self._values, self.shape, self.dtype, self.name = values, values.shape, values.dtype, name
        self.reads, self.most_samples = np.zeros(values.shape, int), 0

    def __getitem__(self, index):
        assert all(isinstance(item, slice) for item in np.index_exp[index])
        self.reads[index] += 1
        self.most_samples = max(self.most_samples, len(self._values[index]))
        return self._values[index].copy()
