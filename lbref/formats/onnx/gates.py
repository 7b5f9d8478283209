"""ONNX stacks a cell's gates in another order than LBANN and PyTorch do."""

import numpy as np

from ...ops import Array

#: For each of ONNX's blocks of rows, which of ours it is. Theirs are z, r, h and i, o, f, c.
ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def to_onnx(cell: str, rows: Array) -> Array:
    return _reorder(rows, ORDER[cell])


def from_onnx(cell: str, rows: Array) -> Array:
    return _reorder(rows, np.argsort(ORDER[cell]).tolist())


def _reorder(rows: Array, order: list[int]) -> Array:
    return rows.reshape(len(order), -1)[order].reshape(rows.shape)
