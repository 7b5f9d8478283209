"""A recurrent layer's weights as PyTorch's state dict, and as MXNet's flat parameter vector.

Both have lbref's shapes and gate order, so only the names, or the places in the vector, differ.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from ..layers import Layer, Recurrent
from ..ops import Array
from ..ops.base import require

TORCH_NAMES = {
    "ih_matrix": "weight_ih",
    "hh_matrix": "weight_hh",
    "ih_bias": "bias_ih",
    "hh_bias": "bias_hh",
    "projection": "weight_hr",
}


def rnn_to_torch(model: Any, layer: str | Layer) -> dict[str, Array]:
    """The state dict of the matching ``torch.nn.GRU``, ``LSTM`` or ``RNN``, as NumPy arrays."""
    return {_torch_name(own): model.weights[key].copy() for own, key in _keys(model, layer).items()}


def rnn_from_torch(model: Any, layer: str | Layer, state: Mapping[str, Any], prefix: str = "") -> None:
    """Set a layer's weights from the tensors or arrays of a state dict whose names start with ``prefix``."""
    keys = {prefix + _torch_name(own): key for own, key in _keys(model, layer).items()}
    given = {name: value for name, value in state.items() if name.startswith(prefix)}
    biases = [name for name in keys if name.startswith(f"{prefix}bias")]
    if given.keys().isdisjoint(biases):  # a module made with bias=False
        given |= {name: np.zeros(model.network.weights[keys[name]].shape) for name in biases}
    missing, extra = sorted(keys.keys() - given.keys()), sorted(given.keys() - keys.keys())
    require(not missing and not extra, f"the state dict lacks {missing} and has {extra} to spare")
    model.weights.update({keys[name]: np.asarray(value) for name, value in given.items()})


def rnn_to_mxnet(model: Any, layer: str | Layer) -> Array:
    """The ``parameters`` of MXNet's RNN operator: all the matrices, and then all the biases."""
    return np.concatenate([model.weights[key].ravel() for key in _mxnet_order(model, layer)])


def rnn_from_mxnet(model: Any, layer: str | Layer, parameters: Any) -> None:
    """Set a layer's weights from such a vector."""
    keys, parameters = _mxnet_order(model, layer), np.asarray(parameters)
    shapes = [model.network.weights[key].shape for key in keys]
    *cuts, size = np.cumsum([prod(shape) for shape in shapes])
    require(
        parameters.shape == (size,), f"expected a vector of {size} parameters, got shape {parameters.shape}"
    )
    parts = np.split(parameters, cuts)
    model.weights.update({key: part.reshape(shape) for key, shape, part in zip(keys, shapes, parts)})


def _keys(model: Any, which: str | Layer) -> dict[str, str]:
    """The model's key for each of the layer's own, layer by layer and direction by direction."""
    layer = model.network.layer(which)
    name = model.network.name(layer)
    require(isinstance(layer, Recurrent), f"{name} is not a recurrent layer")
    linear = getattr(layer, "linear_before_reset", True)
    require(
        linear, f"{name}: the GRUs of PyTorch and MXNet have linear_before_reset=True, and this one does not"
    )
    return {own: model.network.keys[weight] for own, weight in layer.weights.items()}


def _torch_name(own: str) -> str:
    kind, mark, place = own.partition("_l")
    return TORCH_NAMES[kind] + mark + place


def _mxnet_order(model: Any, layer: str | Layer) -> list[str]:
    keys = _keys(model, layer)
    return [keys[own] for own in sorted(keys, key=lambda own: "bias" in own)]
