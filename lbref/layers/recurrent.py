"""Recurrent stacks. Each lowers to one op for each of its layers and directions."""

from math import sqrt
from typing import Any

import numpy as np

from .. import ops
from ..ops.base import require, require_count, require_shape
from ..ops.int8 import CarryNaNs, Coding, Int8LSTM, Quantize
from .base import Layer, Lowering, Part
from .graph import Tensor, blame
from .initializers import UniformInitializer

KEYS = ("ih_matrix", "hh_matrix", "ih_bias", "hh_bias")


class Recurrent(Layer):
    """Input dims (T, I); output dims (T, D * H), with D = 2 if bidirectional and the forward half first.

    States are layers of dims (num_layers * D, H), with row ``layer * D + direction``; ``.final_hidden`` is
    one. ``lengths`` is an integer layer of dims (). ``dropout`` is the share dropped between layers.
    Weights: ``ih_matrix_l0``, ``hh_matrix_l0``, ``ih_bias_l0``, ``hh_bias_l0`` and so on, in PyTorch's shapes
    and gate order, with ``_reverse`` appended for the second direction of a bidirectional layer.
    """

    projection_size: int | None = None
    initial_cell: Layer | None = None

    def __init__(
        self,
        parent: Layer,
        hidden_size: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        reverse: bool = False,
        dropout: float = 0,
        initial_hidden: Layer | None = None,
        lengths: Layer | None = None,
        **options: Any,
    ) -> None:
        self.hidden_size, self.num_layers, self.dropout = hidden_size, num_layers, dropout
        self.bidirectional, self.reverse = bidirectional, reverse
        super().__init__(parent, initial_hidden, lengths, self.initial_cell, **options)
        self.final_hidden = Part(self, "final_hidden", 1)

    def cell(self, reverse: bool) -> ops.Recurrent:
        raise NotImplementedError

    @property
    def directions(self) -> dict[str, bool]:
        """For each direction: the suffix of its weights' keys, and whether it runs backwards."""
        return {"": False, "_reverse": True} if self.bidirectional else {"": bool(self.reverse)}

    def setup(self) -> None:
        dims = self.operands[0].dims
        require(len(dims) == 2, f"the input must have dims (time, features), got {dims}")
        require(not (self.bidirectional and self.reverse), "it cannot be both bidirectional and reverse")
        require(0 <= self.dropout < 1, f"dropout must be at least 0 and below 1, got {self.dropout}")
        size = require_count("hidden_size", self.hidden_size)
        width = (
            size if self.projection_size is None else require_count("projection_size", self.projection_size)
        )
        (features,), rows = self.fixed_dims(slice(1, 2)), self.cell(False).num_gates * size
        uniform = UniformInitializer(-1 / sqrt(size), 1 / sqrt(size))
        for layer in range(require_count("num_layers", self.num_layers)):
            shapes = dict(zip(KEYS, [(rows, features), (rows, width), (rows,), (rows,)]))
            if self.projection_size is not None:
                shapes["projection"] = (width, size)
            for suffix in self.directions:
                for key, shape in shapes.items():
                    self.declare(f"{key}_l{layer}{suffix}", shape, uniform, (shape[-1], shape[0]))
            features = width * len(self.directions)
        states = self.num_layers * len(self.directions)
        require_shape("initial_hidden", getattr(self.operands[1], "dims", None), (states, width))
        require_shape("initial_cell", getattr(self.operands[3], "dims", None), (states, size))

    def lower(self, emit: Lowering, *parents: Any) -> tuple[Tensor, ...]:
        x, hidden, lengths, cell = parents
        # States are sliced first and joined last, so that the layers stay side by side and can be fused.
        hiddens, cells = iter(self._rows(emit, hidden)), iter(self._rows(emit, cell))
        finals: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = emit.dropout(x, 1 - self.dropout, f"/{layer}")
            halves, real = [], (x, lengths)
            if emit.int8 and x.dtype.kind == "u":  # codes hold no NaN, but the final state below them does
                real = emit(ops.Reshape((1, -1)), finals[-1][0]), None
            for suffix, reverse in self.directions.items():
                *weights, projection = (
                    emit.weight(f"{key}_l{layer}{suffix}") for key in (*KEYS, "projection")
                )
                op, start = self.cell(reverse), next(hiddens)
                more: tuple[Any, ...] = (next(cells), projection) if isinstance(op, ops.LSTM) else ()
                if emit.int8:
                    op, x = self._in_int8(emit, op, x, layer)
                    more = (emit(CarryNaNs(self.hidden_size), real[0], start, real[1], more[0]),)
                y, *final = emit.outputs(op, x, *weights, start, lengths, *more)
                halves.append(y)
                finals.append(final)
            x = _join(emit, halves, axis=1)
        rows = [[emit(ops.Reshape((1, -1)), state) for state in kind] for kind in zip(*finals)]
        return (x, *[_join(emit, kind, axis=0) for kind in rows])

    def _in_int8(self, emit: Lowering, op: Any, x: Tensor, layer: int) -> tuple[Any, Tensor]:
        """The int8 form of a cell, and the codes of its input. A one-way stack hands its codes on."""
        require(not emit.training, "int8 is for inference: train the model that this one was quantized from")
        first, state = (Coding.covering(*bounds) for bounds in emit.int8)
        data, u8_output = state if layer else first, layer + 1 < self.num_layers and not self.bidirectional
        codes = x if x.dtype.kind == "u" else emit(Quantize(data), x)
        return Int8LSTM(data, state, u8_output, op.reverse, op.cell_clip), codes

    def _rows(self, emit: Lowering, state: Tensor | None) -> list[Tensor | None]:
        count = self.num_layers * len(self.directions)
        return [state and emit(ops.Reshape((-1,)), emit(ops.Slice(0, i, i + 1), state)) for i in range(count)]


def _join(emit: Lowering, parts: list[Tensor], axis: int) -> Tensor:
    return emit(ops.Concatenation(axis), *parts) if len(parts) > 1 else parts[0]


class GRU(Recurrent):
    """A stack of GRUs. ``linear_before_reset=False`` is the textbook form, and ONNX's default."""

    def __init__(
        self, parent: Layer, *settings: Any, linear_before_reset: bool = True, **keywords: Any
    ) -> None:
        self.linear_before_reset = bool(linear_before_reset)
        super().__init__(parent, *settings, **keywords)

    def cell(self, reverse: bool) -> ops.Recurrent:
        return ops.GRU(reverse, self.linear_before_reset)


class LSTM(Recurrent):
    """A stack of LSTMs, with ``initial_cell`` and ``.final_cell`` beside the hidden state.

    ``projection_size`` P adds weights ``projection_l0`` (P, H), and makes outputs and hidden states P wide.
    ``cell_clip`` holds the cell state within plus or minus a bound, or within (low, high).
    """

    def __init__(
        self,
        parent: Layer,
        *settings: Any,
        initial_cell: Layer | None = None,
        projection_size: int | None = None,
        cell_clip: float | tuple[float, float] | None = None,
        **keywords: Any,
    ) -> None:
        self.initial_cell, self.projection_size, self.cell_clip = initial_cell, projection_size, cell_clip
        super().__init__(parent, *settings, **keywords)
        self.final_cell = Part(self, "final_cell", 2)

    def cell(self, reverse: bool) -> ops.Recurrent:
        return ops.LSTM(reverse, self.cell_clip)


def int8_ranges(layer: Layer, ranges: Any) -> tuple[tuple[float, float], ...]:
    """((low, high) of the input, (low, high) of the hidden state), checked, for a layer that can use them."""
    with blame(layer.name or layer.kind):
        require(
            isinstance(layer, LSTM) and not layer.projection_size,
            "only an LSTM without a projection has an int8 form",
        )
        bounds = np.array(ranges, np.float64)
        ordered = bounds.shape == (2, 2) and np.isfinite(bounds).all() and all(bounds[:, 0] <= bounds[:, 1])
        require(ordered, f"int8 needs a finite (low, high) for the input and one for the state, got {ranges}")
    return tuple((low, high) for low, high in bounds.tolist())


class RNN(Recurrent):
    """A stack of plain recurrent layers, with ``nonlinearity`` "tanh" or "relu"."""

    def __init__(self, parent: Layer, *settings: Any, nonlinearity: str = "tanh", **keywords: Any) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(parent, *settings, **keywords)

    def cell(self, reverse: bool) -> ops.Recurrent:
        return ops.RNN(reverse, self.nonlinearity)
