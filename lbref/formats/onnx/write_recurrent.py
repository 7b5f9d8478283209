"""Recurrent stacks as ONNX nodes: one for each layer, time-major, since runtimes refuse ``layout=1``."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...layers import GRU, LSTM, RNN
from ...layers.recurrent import KEYS
from . import gates
from .builder import Builder


def stack(add: Builder, x: str, hidden: str | None, lengths: str | None, cell: str | None) -> list[str]:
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
    ih_matrix, hh_matrix, *biases = (
        np.stack([gates.to_onnx(cell, add.array(f"{key}_l{level}{suffix}")) for suffix in layer.directions])
        for key in KEYS
    )
    arrays = zip("WRB", (ih_matrix, hh_matrix, np.hstack(biases)))
    weights = [add.constant(array, f"{add.name}.{letter}_l{level}") for letter, array in arrays]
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
