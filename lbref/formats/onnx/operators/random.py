"""Random numbers, and dropout."""

from math import isclose
from typing import Any

from .... import layers
from ...contents import supported
from ..builder import Builder
from ..node import Node
from ..patterns import match, number_in
from ..sizes import BATCH
from ..views import View, number


def read_dropout(node: Node) -> View:
    node.ignore("seed")
    x, ratio = node.view(), node.setting("ratio", 1, 0.5)
    node.training_mode(ratio and node.setting("training_mode", 2))
    return x.holding(layers.Dropout(x.layer, 1 - ratio)) if ratio else x


def as_dropout(node: Node, y: View) -> View | None:
    """PyTorch spells out the mask of stochastic depth: (uniform < p) / p. In inference that has to be 1."""
    found = match((layers.Divide, (layers.Less, ("noise", layers.Uniform), "p"), "divisor"), y.layer)
    if not found or not (keep_prob := number_in(found["p"])) or not 0 < keep_prob <= 1:
        return None
    if (found["noise"].min, found["noise"].max) != (0, 1) or not isclose(
        number_in(found["divisor"]) or 0, keep_prob
    ):
        return None
    node.training_mode(True)
    ones = number(1.0).broadcast(y.sizes, node.scope.views())
    return y.holding(layers.Dropout(ones.layer, keep_prob))


def _template(node: Node, shape: Any) -> View:
    """Layers draw for each sample. With the batch size fixed, a first axis of that size is taken for it."""
    node.ignore("seed")
    node.choice("dtype", 1, 11)
    if node.inputs and isinstance(node.inputs[0], View) and node.inputs[0].batch_axis is not None:
        return node.inputs[0]
    supported(
        shape and shape[0] == node.scope.batch,
        f"all samples would share its numbers, of shape {tuple(shape)}",
    )
    return number(0.0).broadcast([BATCH, *shape[1:]], node.scope.views())


def read_random(node: Node) -> View:
    x = _template(node, node.inputs[0].shape if node.inputs else node.attribute("shape"))
    if "Normal" in node.operator:
        return x.holding(
            layers.Gaussian(node.attribute("mean", 0), node.attribute("scale", 1), hint_layer=x.layer)
        )
    return x.holding(layers.Uniform(node.attribute("low", 0), node.attribute("high", 1), hint_layer=x.layer))


def write_random(add: Builder, hint: str | None = None) -> str:
    layer = add.layer
    y = add.Expand(layer.resting, add.Shape(hint)) if hint else add.for_each_sample(layer.resting, layer.dims)
    if layer.training_only:
        return y
    if isinstance(layer, layers.Gaussian):
        return add.RandomNormalLike(y, mean=layer.mean, scale=layer.stdev)
    if isinstance(layer, layers.Uniform):
        return add.RandomUniformLike(y, low=layer.min, high=layer.max)
    return add.truth(add.Less(add.RandomUniformLike(y), layer.prob))


READERS: dict[str, Any] = {
    "Dropout": read_dropout,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), read_random),
}
WRITERS: dict[type, Any] = {
    layers.Dropout: lambda add, x: x if add.layer.keep_prob == 1 else add.Dropout(x, 1 - add.layer.keep_prob),
    **dict.fromkeys((layers.Gaussian, layers.Uniform, layers.Bernoulli), write_random),
}
