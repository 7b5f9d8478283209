"""Dropout, and layers of random numbers."""

from math import prod
from typing import Any

import numpy as np

from .... import layers
from ....layers import Layer, Select
from ....ops.base import require
from .common import Options, Out, constant, fields, fixed, flat, hinted, like, plain_writer

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def training() -> Layer:
    """1 in training, and 0 in inference."""
    return layers.Bernoulli(1, (), training_only=True)


def read_selu_dropout(p: Any, options: Options, x: Layer) -> Layer:
    """A dropped entry gets SELU's limit. Then the mean and the variance of a standard input are restored."""
    if (keep := p.keep_prob) < 0:
        return x
    require(0 < keep <= 1, f"keep_prob must be above 0 and at most 1, got {keep}")
    limit = -(p.alpha or SELU_ALPHA) * (p.scale or SELU_SCALE)
    gain = (keep + limit**2 * keep * (1 - keep)) ** -0.5
    dropped = Select(layers.Bernoulli(keep, hint_layer=x, training_only=True), x, limit)
    return Select(training(), gain * (dropped - limit * (1 - keep)), x)


def drawn(probabilities: Layer, count: int) -> Layer:
    """``count`` indices from a distribution, or in inference its mode. They have no gradient."""
    p = layers.StopGradient(flat(probabilities))
    passed = layers.Uniform(dims=(count, 1), training_only=True) >= layers.CumulativeSum(p)
    index = layers.Minimum(layers.Cast(layers.Reduction(passed, axes=1), "int64"), fixed(p)[0] - 1)
    return Select(training(), index, layers.Argmax(p))


def read_discrete_random(p: Any, options: Options, x: Layer) -> Layer:
    require(
        len(p.values) == prod(fixed(x)), f"it has {len(p.values)} values for probabilities of dims {x.dims}"
    )
    dims = fixed(options["hint_layer"]) if "hint_layer" in options else tuple(p.dims)
    return like(layers.Gather(constant(np.array(p.values)), drawn(x, prod(dims))), dims)


def range_reader(kind: Any, names: str) -> Any:
    """Two zeros stand for 0 and 1."""

    def read(p: Any, options: Options) -> Layer:
        numbers = [getattr(p, name) for name in names.split()]
        dims = hinted(p.neuron_dims, options)
        return kind(*numbers if any(numbers) else (0, 1), dims, training_only=p.training_only, **options)

    return read


def write_random(out: Out, layer: Any, hint: str | None) -> str | Layer:
    own = {name: value for name, value in layer.settings().items() if name != "dims"}
    if isinstance(layer, layers.Bernoulli) and not own.pop("training_only"):
        return layers.Uniform(0, 1, layer.fixed, layer.operands[0]) < layer.prob
    size = {"neuron_dims": layer.dims or [1]} if hint is None else {"hint_layer": hint}
    if not isinstance(layer, layers.Bernoulli) and not any(
        own[name] for name in own.keys() - {"training_only"}
    ):
        return out.add("constant", hint_layer=hint, num_neurons=size.get("neuron_dims"))
    return out.add(layer.kind, **own, **size)


DRAWN = {"neuron_dims": ["int64"], "training_only": "bool"}
FIELDS: dict[str, Any] = {
    "dropout": {"keep_prob": "double"},
    "selu_dropout": fields("double", "keep_prob alpha scale"),
    "gaussian": fields("double", "mean stdev") | DRAWN,
    "uniform": fields("double", "min max") | DRAWN,
    "bernoulli": {"prob": "double", "neuron_dims": ["int64"]},
    "discrete_random": {"values": ["double"], "dims": ["int64"]},
}
READERS: dict[str, Any] = {
    "dropout": lambda p, options, x: layers.Dropout(x, 1 if p.keep_prob < 0 else p.keep_prob, **options),
    "selu_dropout": read_selu_dropout,
    "gaussian": range_reader(layers.Gaussian, "mean stdev"),
    "uniform": range_reader(layers.Uniform, "min max"),
    "bernoulli": lambda p, options: layers.Bernoulli(
        p.prob, hinted(p.neuron_dims, options), training_only=True, **options
    ),
    "categorical_random": lambda p, options, x: like(
        layers.OneHot(drawn(x, 1), prod(fixed(x)), "zero"), x.dims
    ),
    "discrete_random": read_discrete_random,
}
WRITERS: dict[type, Any] = {
    layers.Dropout: plain_writer("dropout", lambda x: {"keep_prob": x.keep_prob}),
    **dict.fromkeys((layers.Gaussian, layers.Uniform, layers.Bernoulli), write_random),
}
