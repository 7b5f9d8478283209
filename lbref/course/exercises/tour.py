"""A tour."""

from typing import Any

import numpy as np

from ... import layers, ops
from ...model import Model
from ...training import SGD
from ..checking import Rng, exercise, expect, expect_close, normal, sizes


@exercise(
    "A layer takes its parent as its first argument, so the calls nest.",
    "lb.FullyConnected(parent, num_neurons) and lb.Relu(parent) are all that it takes.",
    trials=2,
)
def perceptron(answer: Any, rng: Rng) -> None:
    features, hidden, classes = rng.choice(np.arange(3, 12), 3, replace=False).tolist()
    scores = answer(layers.Input((features,), name="x"), hidden, classes)
    expect(isinstance(scores, layers.Layer), f"it must return a layer, got {scores!r}")
    model = Model(scores, backend="reference", dtype="float64")
    shapes = [weight.shape for weight in model.weights.values()]
    wanted = [(hidden, features), (hidden,), (classes, hidden), (classes,)]
    expect(shapes == wanted, f"the weights must have shapes {wanted}, got {shapes}")
    x, *weights = normal(rng, (8, features), *wanted)
    model.weights.update(dict(zip(model.weights, weights)))
    first, first_bias, second, second_bias = weights
    (y,) = model.predict(x).values()
    expect_close("the output", y, np.maximum(x @ first.T + first_bias, 0) @ second.T + second_bias)


@exercise(
    "The loss is log(sum(exp(z))) - z[c]. scores[np.arange(len(labels)), labels] picks each z[c].",
    "Adding one number to all of a sample's scores changes nothing. Choose it so that exp cannot overflow.",
)
def cross_entropy(answer: Any, rng: Rng) -> None:
    batch, classes = sizes(rng, 2)
    (scores,), labels = normal(rng, (batch, classes)), rng.integers(classes, size=batch)
    for what, z in (
        ("the loss", scores),
        ("the loss for scores in the thousands", scores + 3000 * scores[:, :1]),
    ):
        with np.errstate(all="ignore"):
            got = answer(z, labels)
        expect_close(what, got, ops.SoftmaxCrossEntropy().forward(z, labels)[0])


@exercise(
    "What does it return if there is just one gradient?",
    "Compare the order of the two lines with the equations.",
    trials=2,
)
def descend(answer: Any, rng: Rng) -> None:
    w, gradients = normal(rng, (3,), (5, 3))
    learn_rate, momentum = rng.uniform(0.1, 0.9, 2).tolist()
    layer = layers.FullyConnected(layers.Input((1,)), 3, name="layer")
    model = Model(layer, backend="reference", dtype="float64", weights={"layer.bias": w})
    optimizer = SGD(learn_rate, momentum)
    for gradient in gradients:
        model.apply_gradients({"layer.bias": gradient}, optimizer)
    expect_close("w", answer(w, gradients, learn_rate, momentum), model.weights["layer.bias"])
