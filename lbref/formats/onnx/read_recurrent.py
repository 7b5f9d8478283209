"""GRU, LSTM and RNN nodes."""

from typing import Any, NamedTuple

import numpy as np

from ... import layers
from ...layers import Layer
from ...layers.recurrent import KEYS
from ...ops.base import require, require_shape
from ..contents import supported, weight_of
from . import gates
from .node import Node
from .views import View, reshape, with_batch

ACTIVATIONS = {"GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"], "RNN": ["Tanh"]}
NOT_ON_TENSORS = "it is supported only on constants and shapes"


def recurrent(node: Node) -> list[View]:
    cell, batch_axis = node.operator, 1 - node.choice("layout", 0, 1)
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    suffixes = ("", "_reverse") if direction == "bidirectional" else ("",)
    size = node.attribute("hidden_size", node.constant(2, "R").shape[-1])
    settings = _cell_settings(node, len(suffixes))
    if cell == "LSTM":
        settings["initial_cell"] = _state(node, 6, batch_axis)
    layer = getattr(layers, cell)(
        node.real(batch_axis),
        size,
        bidirectional=direction == "bidirectional",
        reverse=direction == "reverse",
        initial_hidden=_state(node, 5, batch_axis),
        lengths=_lengths(node, batch_axis),
        weights=_weights(node, suffixes, len(gates.ORDER[cell]) * size),
        **settings,
    )
    y = View(reshape(layer, (layer.dims[0], len(suffixes), size)), 2 * batch_axis)
    return [y, *[View(part, batch_axis) for part in layer.parts.values()]]


def _cell_settings(node: Node, directions: int) -> dict[str, Any]:
    usual = ACTIVATIONS[node.operator] * directions
    if node.operator == "RNN":
        names = [name.lower() for name in node.attribute("activations", usual)][:directions]
        supported(set(names) in ({"tanh"}, {"relu"}), f"attribute activations={names} is not supported")
        return {"nonlinearity": names[0]}
    node.choice("activations", usual, [name.lower() for name in usual])
    if node.operator == "GRU":
        return {"linear_before_reset": node.attribute("linear_before_reset", 0)}
    node.choice("input_forget", 0)
    supported(node.input(7) is None, "its input P (peepholes) is not supported")
    return {}


def _weights(node: Node, suffixes: tuple[str, ...], rows: int) -> dict[str, Any]:
    ih_matrices, hh_matrices, biases = (node.constant(i, name) for i, name in enumerate("WRB", 1))
    require_shape("W", ih_matrices.shape[:-1], (len(suffixes), rows))
    require_shape("R", hh_matrices.shape[:-1], (len(suffixes), rows))
    given = np.zeros((len(suffixes), 2 * rows)) if biases is None else biases
    require_shape("B", given.shape, (len(suffixes), 2 * rows))
    arrays = {
        f"{key}_l0{suffix}": gates.from_onnx(node.operator, array[row])
        for row, suffix in enumerate(suffixes)
        for key, array in zip(KEYS, (ih_matrices, hh_matrices, *np.hsplit(given, 2)))
    }
    weights = node.weights(**arrays)
    if biases is None:  # a node without biases must not grow any in training
        weights |= {key: weight_of(array, trainable=False) for key, array in arrays.items() if "bias" in key}
    return weights


def _state(node: Node, position: int, batch_axis: int) -> Layer | None:
    given = node.input(position)
    if given is None:
        return None
    state = (given if isinstance(given, View) else with_batch(given, batch_axis)).expect(batch_axis)
    source = state
    while isinstance(source, layers.Slice | layers.Reshape):
        source = source.operands[0]
    return None if isinstance(source, layers.Constant) and source.value == 0 else state


def _lengths(node: Node, batch_axis: int) -> Layer | None:
    given = node.input(4)
    if isinstance(given, np.ndarray):
        whole = (given == node.real(batch_axis).dims[0]).all()
        supported(whole, "its input sequence_lens is a constant for each sample: make it an input")
        return None
    require(given is None or given.integer, "its input sequence_lens must hold integers")
    return given and given.layer


class Empty(NamedTuple):
    """Which sequences are empty. Our export uses it to give them their initial state, as our layers do."""

    lengths: Layer


def equal(node: Node) -> Empty:
    lengths = node.view()
    supported(lengths.integer and lengths.layer.dims == (1,) and node.setting("B", 1) == 0, NOT_ON_TENSORS)
    return Empty(reshape(lengths.layer, ()))


def where(node: Node) -> View:
    empty, final = node.inputs[0], node.view(2)
    if isinstance(empty, Empty) and isinstance(final.layer, layers.Part):
        _, hidden, lengths, cell = final.layer.operands[0].operands
        if empty.lengths is lengths and _state(node, 1, 1) is (hidden, cell)[final.layer.index - 1]:
            return final
    raise NotImplementedError(NOT_ON_TENSORS)


READERS = {"GRU": recurrent, "LSTM": recurrent, "RNN": recurrent, "Equal": equal, "Where": where}
