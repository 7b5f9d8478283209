"""GRU, LSTM and RNN. Each layer of a stack is written time-major, since runtimes refuse ``layout=1``."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from .... import layers
from ....layers import GRU, LSTM, RNN, Layer, Weight
from ....layers.recurrent import KEYS
from ....ops import Array
from ....ops.base import require, require_shape
from ...contents import supported
from ..builder import Builder
from ..moves import reshape
from ..node import Node
from ..parameters import plain, track
from ..sizes import BATCH
from ..views import View

ACTIVATIONS = {"GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"], "RNN": ["Tanh"]}


#: For each of ONNX's blocks of rows, which of ours it is. Theirs are z, r, h and i, o, f, c.
ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def read_recurrent(node: Node) -> list[View]:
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
        weights=_weights(node, suffixes, size),
        **settings,
    )
    steps, widths = node.view().shape[1 - batch_axis], (len(suffixes), size)
    y = View(reshape(layer, (layer.dims[0], *widths)), (BATCH, steps, *widths))
    results = [y, *[View(part, (BATCH, *widths)) for part in layer.parts.values()]]
    return [x.moved(0, -2) for x in results] if batch_axis else results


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


def _rows(cell: str, size: int) -> Array:
    """For each row of ONNX's weights, which of ours it is."""
    return np.arange(len(ORDER[cell]) * size).reshape(-1, size)[ORDER[cell]].ravel()


def _weights(node: Node, suffixes: tuple[str, ...], size: int) -> dict[str, Weight]:
    ih_matrices, hh_matrices, biases = (node.tracked(i, name) for i, name in enumerate("WRB", 1))
    rows = len(ORDER[node.operator]) * size
    require_shape("W", ih_matrices.shape[:-1], (len(suffixes), rows))
    require_shape("R", hh_matrices.shape[:-1], (len(suffixes), rows))
    # A node without biases must not grow any in training.
    biases = track(np.zeros((len(suffixes), 2 * rows))) if biases is None else biases
    require_shape("B", biases.shape, (len(suffixes), 2 * rows))
    ih_biases, hh_biases = np.hsplit(biases, 2)
    if node.scope.parameters.exporter.tensorflow and node.operator == "LSTM":
        # tf2onnx writes zeros for the biases that Keras lacks. Training both would double the rate.
        ih_biases, hh_biases = (x if plain(x).any() else track(plain(x)) for x in (ih_biases, hh_biases))
    order = np.argsort(_rows(node.operator, size))
    return node.weights(
        **{
            f"{key}_l0{suffix}": array[row][order]
            for row, suffix in enumerate(suffixes)
            for key, array in zip(KEYS, (ih_matrices, hh_matrices, ih_biases, hh_biases))
        }
    )


def _state(node: Node, position: int, batch_axis: int) -> Layer | None:
    if node.input(position) is None:
        return None
    state = node.per_sample(position, batch_axis).expect(batch_axis)
    return None if _always(state, 0) else state


def _always(layer: Layer, value: Any) -> bool:
    """Whether it is that constant, at most moved about."""
    moves = layers.Slice | layers.Reshape | layers.Concatenation | layers.Tessellate | layers.Transpose
    sources = [x for x in layers.ancestry([layer]) if not isinstance(x, moves)]
    return all(isinstance(x, layers.Constant) and x.value == value for x in sources)


def _lengths(node: Node, batch_axis: int) -> Layer | None:
    if node.input(4) is None:
        return None
    lengths = node.per_sample(4, 0).expect(0)
    require(lengths.integer, "its input sequence_lens must hold integers")
    return None if _always(lengths, node.real(batch_axis).dims[0]) else lengths


def write_stack(add: Builder, x: str, hidden: str | None, lengths: str | None, cell: str | None) -> list[str]:
    """The output sequence, and the final states."""
    layer = add.layer
    count, lstm = len(layer.directions), isinstance(layer, LSTM)
    initial = [
        state and add.Transpose(state, perm=[1, 0, 2]) for state in ([hidden, cell] if lstm else [hidden])
    ]
    plain = not lstm or (layer.projection_size is None and layer.cell_clip is None)
    valid = lengths and add.Transpose(add.Unsqueeze(add.within(lengths, x), [2]), perm=[1, 0, 2])
    x, finals = add.Transpose(x, perm=[1, 0, 2]), []
    for level in range(layer.num_layers):
        if level and layer.dropout:
            x = add.Dropout(x, float(layer.dropout))
        states = [
            state and add.Slice(state, [level * count], [(level + 1) * count], [0]) for state in initial
        ]
        x, *final = (
            _operator(add, level, x, states, lengths) if plain else _scans(add, level, x, states, valid)
        )
        finals.append(final)
    return [
        add.Transpose(y, perm=[1, 0, 2]) for y in (x, *[add.Concat(*kind, axis=0) for kind in zip(*finals)])
    ]


def _operator(add: Builder, level: int, x: str, states: list[Any], lengths: str | None) -> list[str]:
    layer = add.layer
    cell = next(kind.__name__ for kind in (GRU, LSTM, RNN) if isinstance(layer, kind))
    rows = add.constant(_rows(cell, layer.hidden_size))

    def stacked(key: str) -> str:
        own = [add.Gather(add.weight(f"{key}_l{level}{suffix}"), rows) for suffix in layer.directions]
        return add.Concat(*[add.Unsqueeze(weight, [0]) for weight in own], axis=0)

    ih_matrix, hh_matrix, *biases = map(stacked, KEYS)
    weights = ih_matrix, hh_matrix, add.Concat(*biases, axis=1)
    direction = "bidirectional" if layer.bidirectional else "reverse" if layer.reverse else "forward"
    settings = {"hidden_size": layer.hidden_size, "direction": direction}
    if cell == "GRU":
        settings["linear_before_reset"] = int(layer.linear_before_reset)
    if cell == "RNN":
        settings["activations"] = [layer.nonlinearity.title()] * len(layer.directions)
    short = lengths and add.Cast(lengths, to=onnx.TensorProto.INT32)
    y, *finals = add.node(cell, 1 + len(states), x, *weights, short, *states, **settings)
    if lengths:  # ONNX leaves open what an empty sequence ends in, and ONNX Runtime makes it zeros
        empty = add.Equal(add.Unsqueeze(lengths, [1]), 0)
        finals = [add.Where(empty, first, last) if first else last for first, last in zip(states, finals)]
    return [add.Reshape(add.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, layer.dims[1]]), *finals]


def _scans(add: Builder, level: int, x: str, states: list[Any], valid: str | None) -> list[str]:
    """ONNX's LSTM has no projection, and its ``clip`` is not the cell's. So the steps are spelled out."""
    layer, results = add.layer, []
    widths = layer.projection_size or layer.hidden_size, layer.hidden_size
    for row, (suffix, reverse) in enumerate(layer.directions.items()):
        ih_matrix, hh_matrix, ih_bias, hh_bias, projection = (
            add.weight(f"{key}_l{level}{suffix}") for key in (*KEYS, "projection")
        )
        first = [
            add.Gather(state, row) if state else add.for_each_sample(0.0, [width])
            for state, width in zip(states, widths)
        ]
        scanned = [add.Add(add.MatMul(x, add.Transpose(ih_matrix)), ih_bias), *filter(None, [valid])]
        hidden, cell, y = add.node(
            "Scan",
            3,
            *first,
            *scanned,
            body=_step(add, hh_matrix, hh_bias, projection, masked=bool(valid)),
            num_scan_inputs=len(scanned),
            scan_input_directions=[int(reverse)] * len(scanned),
            scan_output_directions=[int(reverse)],
        )
        results.append((y, add.Unsqueeze(hidden, [0]), add.Unsqueeze(cell, [0])))
    return [add.Concat(*kind, axis=axis) for kind, axis in zip(zip(*results), (2, 0, 0))]


def _step(add: Builder, matrix: Any, bias: Any, projection: str | None, masked: bool) -> onnx.GraphProto:
    """``ops.LSTM.step`` as a graph: (hidden, cell, a, valid) -> (hidden, cell, y)."""
    outer, add.nodes = add.nodes, []
    hidden, cell, a, valid = (add.names.fresh(f"{add.name}/{x}") for x in ("hidden", "cell", "a", "valid"))
    i, f, g, o = add.node(
        "Split", 4, add.Add(a, add.Gemm(hidden, matrix, bias, transB=1)), axis=1, num_outputs=4
    )
    new_cell = add.Add(add.Mul(add.Sigmoid(f), cell), add.Mul(add.Sigmoid(i), add.Tanh(g)))
    new_cell = add.Clip(new_cell, *add.layer.cell(False).bounds)
    y = add.Mul(add.Sigmoid(o), add.Tanh(new_cell))
    y = add.Gemm(y, projection, transB=1) if projection else y
    choices = (y, hidden), (new_cell, cell), (y, 0.0)
    outputs = [add.Where(valid, new, old) if masked else add.Identity(new) for new, old in choices]
    body, add.nodes = add.nodes, outer

    def matrices(*names: str, dtype: int = add.real) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, dtype, [None, None]) for name in names]

    inputs = matrices(hidden, cell, a) + (matrices(valid, dtype=onnx.TensorProto.BOOL) if masked else [])
    return helper.make_graph(body, f"{add.name}/step", inputs, matrices(*outputs))


READERS: dict[str, Any] = dict.fromkeys(ORDER, read_recurrent)
WRITERS: dict[type, Any] = dict.fromkeys((GRU, LSTM, RNN), write_stack)
