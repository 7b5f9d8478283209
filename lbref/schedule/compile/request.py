"""What a model is asked for, and the data that it is given."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...layers import Input, Layer, LayerTerm, Network, UnknownName, ancestry
from ...layers.base import format_dims
from ...layers.losses import Term
from ...ops import Shape
from ...ops.base import require


class Request(NamedTuple):
    """With the shapes of the inputs, this determines a schedule."""

    results: tuple[Layer, ...]
    objective: bool = False
    training: bool = False
    #: Where backward starts: some of the results, or None for the objective. Without any, it does not run.
    seeds: tuple[Layer | None, ...] = ()
    #: The names of layers, and the keys of single weights.
    frozen: frozenset[str] = frozenset()
    #: Whether to find the gradients of the inputs too, and keep the error signal of every result.
    study: bool = False
    #: Ops of these types stay unfused, and their inputs, outputs and outputs' error signals are kept.
    taps: tuple[type, ...] = ()
    #: The terms of the objective, if they are not the network's own.
    terms: tuple[Term, ...] | None = None

    def loss(self, network: Network) -> tuple[Term, ...]:
        return (self.terms or network.terms) if self.objective else ()

    def loss_layers(self, network: Network) -> tuple[Layer, ...]:
        return tuple(term.layer for term in self.loss(network) if isinstance(term, LayerTerm))

    def inputs(self, network: Network) -> dict[str, Input]:
        layers = ancestry([*self.results, *self.loss_layers(network)])
        inputs = [layer for layer in layers if isinstance(layer, Input)]
        inputs = inputs or list(network.inputs.values())[: bool(self.terms)]  # for the number of samples
        named = {network.name(layer): layer for layer in inputs}
        require(len(named) == len(inputs), "a metric reads an Input that has the name of another one")
        return named


def to_numpy(value: Any) -> Any:
    """A PyTorch tensor as an array, though it requires a gradient or is bfloat16. Anything else as it is."""
    if not hasattr(value, "requires_grad"):
        return value
    narrow = value.is_floating_point() and value.element_size() < 4
    return (value.float() if narrow else value).numpy(force=True)


def as_array(name: str, value: Any, integer: bool = False) -> Any:
    """Numbers as an array, without copying one that is an array already."""
    if not hasattr(value, "strides") or isinstance(value, memoryview):
        try:
            value = np.asarray(to_numpy(value))
        except ValueError as error:
            raise ValueError(f"{name}: its samples must all have one shape ({error})") from None
    if value.dtype.kind not in ("iub" if integer else "fiub") and 0 not in value.shape:
        raise TypeError(f"{name}: expected {'integers' if integer else 'real numbers'}, got {value.dtype}")
    return value


def read_batch(network: Network, inputs: Mapping[str, Input], data: Any) -> dict[str, Any]:
    """An array for each of ``inputs``, with its batch axis first. A lone input needs no dict."""
    if not isinstance(data, (dict, Mapping)):  # asking the abstract class alone is slow
        if len(inputs) != 1:
            raise TypeError(f"expected a dict with the keys {list(inputs)}, got {type(data).__name__}")
        data = dict.fromkeys(inputs, data)
    for name in data:
        if name not in inputs and name not in network.inputs:
            raise UnknownName.among("input", name, network.inputs | dict(inputs))
    arrays = {}
    for name, layer in inputs.items():
        if name not in data:
            raise UnknownName(f"{name}: this input is needed, but the data has only {list(data)}")
        x = as_array(name, data[name], layer.integer)
        arrays[name] = np.moveaxis(x, layer.batch_axis, 0) if 0 < layer.batch_axis < x.ndim else x
    return arrays


def check_shapes(inputs: Mapping[str, Input], shapes: Mapping[str, Shape]) -> None:
    for name, shape in shapes.items():
        dims = inputs[name].dims
        fits = len(shape) == len(dims) + 1 and all(size in (None, got) for size, got in zip(dims, shape[1:]))
        expected = ", ".join(["N", *[format_dims((size,)) for size in dims]]) + ("" if dims else ",")
        require(fits, f"{name}: expected shape ({expected}) for N samples, got {shape}")
    counts = {name: shape[0] for name, shape in shapes.items()}
    require(len(set(counts.values())) <= 1, f"the inputs must have as many samples each, got {counts}")


def sample_count(arrays: Mapping[str, Any]) -> int:
    """A network without inputs computes one sample."""
    for x in arrays.values():
        return x.shape[0] if x.shape else 1
    return 1
