"""The functions of each entry that are types of layer in LBANN, and not operators."""

from typing import Any

from .... import layers
from ....layers import Layer
from ....ops.base import require
from .common import Options, alike, nonzero, plain_reader, plain_writer


def read_weighted_sum(p: Any, options: Options, *parents: Layer) -> Layer:
    require(len(p.scaling_factors) == len(parents), "it needs one scaling factor for each parent")
    terms = list(map(layers.Scale, alike(*parents), p.scaling_factors))
    return terms[0] if len(terms) == 1 else layers.Sum(terms, **options)


def read_hadamard(p: Any, options: Options, first: Layer, *others: Layer) -> Layer:
    product, *factors = alike(first, *others)
    for factor in factors:
        product = product * factor
    return product


FIELDS: dict[str, Any] = {
    "elu": {"alpha": "double"},
    "leaky_relu": {"negative_slope": "double"},
    "weighted_sum": {"scaling_factors": ["double"]},
}
READERS: dict[str, Any] = {
    "relu": plain_reader(layers.Relu),
    "elu": lambda p, options, x: layers.Elu(x, p.alpha or 1, **options),
    "leaky_relu": lambda p, options, x: layers.LeakyRelu(x, p.negative_slope or 0.01, **options),
    "sum": lambda p, options, *x: layers.Sum(alike(*x), **options),
    "weighted_sum": read_weighted_sum,
    "hadamard": read_hadamard,
    "identity_zero": plain_reader(layers.IdentityZero),
}
WRITERS: dict[type, Any] = {
    layers.Relu: plain_writer("relu"),
    layers.LeakyRelu: plain_writer("leaky_relu", lambda x: {"negative_slope": nonzero(x.op.negative_slope)}),
    layers.Elu: plain_writer("elu", lambda x: {"alpha": nonzero(x.op.alpha)}),
    layers.Sum: plain_writer("sum"),
    layers.IdentityZero: plain_writer("identity_zero"),
}
