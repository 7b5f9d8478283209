"""LSTM inference with both matrix products in 8-bit integers. Gates and cell states stay floating point."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .axes import Signature
from .base import Array, Shape, require, require_range, require_shape
from .calls import CheckedOp, checked
from .recurrent import LSTM
from .scan import initial
from .special import sigmoid


@dataclass(frozen=True)
class Coding:
    """Real numbers as the codes 0 to 255: code = round(x * scale) + shift."""

    scale: float = 127.0
    shift: int = 128

    @classmethod
    def covering(cls, low: float, high: float) -> "Coding":
        """The finest coding of [low, high], widened to hold 0, which gets a code of its own."""
        require(np.isfinite([low, high]).all(), f"cannot quantize values from {low} to {high}")
        low, high = min(float(low), 0), max(float(high), 0)
        scale = float(np.float32(255 / max(high - low, 1e-30)))
        return cls(scale, round(-low * scale))

    def encode(self, x: Array) -> Array:
        """Values outside the range get the nearest code, and NaN, which padding may hold, gets code 0."""
        with np.errstate(over="ignore"):
            steps = np.rint(x.astype(np.float32) * np.float32(self.scale))
        return np.fmin(np.fmax(steps + self.shift, 0), 255).astype(np.uint8)

    def decode(self, codes: Array) -> Array:
        return (codes.astype(np.float32) - self.shift) / np.float32(self.scale)


def quantize_rows(matrix: Array) -> tuple[Array, Array]:
    """Codes from -127 to 127, and for each row the weight that one code stands for."""
    matrix = matrix.astype(np.float32)
    units = np.abs(matrix).max(axis=1, initial=1e-30) / np.float32(127)
    return np.rint(np.nan_to_num(matrix / units[:, None])).astype(np.int8), units  # a NaN stays in its unit


def integer_product(codes: Array, coding: Coding, weights: Array, units: Array) -> Array:
    """x W^T from the codes of both. The sum is exact; only turning it back into a real number rounds."""
    # float64 holds every integer up to 2^53, and NumPy multiplies it far faster than int64.
    total = (codes.astype(np.float64) - coding.shift) @ weights.T.astype(np.float64)
    return total * units / coding.scale


@dataclass(frozen=True)
class Quantize(CheckedOp):
    """y = the uint8 codes of x."""

    coding: Coding = Coding()

    differentiable = False

    @checked
    def forward(self, x: Array) -> tuple[Array, None]:
        return self.coding.encode(x), None

    def declare_axes(self, x: Shape) -> str:
        return "... -> ..."

    def output_dtypes(self, *dtypes: Any) -> np.dtype:
        return np.dtype(np.uint8)


@dataclass(frozen=True)
class CarryNaNs(CheckedOp):
    """The initial cell state (N, size), as NaN for each sample whose valid steps or ``hidden`` hold a NaN.

    No code stands for NaN. The cell state is never coded, and takes it to all of that sample's outputs.
    """

    size: int

    differentiable = False
    integer_inputs = ("lengths",)

    @checked
    def forward(
        self, x: Array, hidden: Array | None = None, lengths: Array | None = None, cell: Array | None = None
    ) -> tuple[Array, None]:
        steps = np.isnan(x).any(axis=2)
        if lengths is not None:
            steps &= np.arange(x.shape[1]) < lengths[:, None]
        spoiled = steps.any(axis=1) | np.isnan(initial(hidden, x, self.size)).any(axis=1)
        return np.where(spoiled[:, None], np.nan, initial(cell, x, self.size)), None

    def declare_axes(self, *shapes: Any) -> Signature:
        return Signature("nti, nc, n, nc -> nc", whole="tic", sizes={"c": self.size})

    def output_shapes(self, x: Shape, *others: Any) -> tuple[Shape]:
        require(len(x) == 3, f"x must have axes (batch, time, features), got shape {x}")
        state = x[0], self.size
        for name, given, expected in zip(("hidden", "lengths", "cell"), others, (state, x[:1], state)):
            require_shape(name, given, expected)
        return (state,)


@dataclass(frozen=True)
class Int8LSTM(CheckedOp):
    """``LSTM`` without a projection, for inference: x holds codes in ``data``, and h is coded in ``state``.

    The weights come as real numbers. Each row of each matrix, one per gate and unit, gets its own scale.
    With ``u8_output``, y holds the codes of h, ready for the next layer. The final states are always real.
    """

    data: Coding = Coding()
    state: Coding = Coding()
    u8_output: bool = False
    reverse: bool = False
    cell_clip: float | tuple[float, float] | None = None

    differentiable = False
    integer_inputs = ("x", "lengths")
    #: A state that lies within rounding of the middle between two codes may get either.
    error_bound = 1 / 127

    @property
    def exact(self) -> LSTM:
        """The op that this one approximates."""
        return LSTM(self.reverse, self.cell_clip)

    @checked
    def forward(
        self,
        x: Array,
        ih_matrix: Array,
        hh_matrix: Array,
        ih_bias: Array,
        hh_bias: Array,
        hidden: Array | None = None,
        lengths: Array | None = None,
        cell: Array | None = None,
    ) -> tuple[tuple[Array, Array, Array], None]:
        (batch, steps, _), size = x.shape, hh_matrix.shape[1]
        y = np.zeros((batch, steps, size), hh_matrix.dtype)
        hidden, cell = initial(hidden, y, size), initial(cell, y, size)
        a = integer_product(x, self.data, *quantize_rows(ih_matrix)) + ih_bias + hh_bias
        weights = quantize_rows(hh_matrix)
        for t in self.exact.times(steps):
            live = slice(None) if lengths is None else t < lengths
            recalled = integer_product(self.state.encode(hidden[live]), self.state, *weights)
            i, f, g, o = np.hsplit(a[live, t] + recalled, 4)
            cell[live] = np.clip(sigmoid(f) * cell[live] + sigmoid(i) * np.tanh(g), *self.exact.bounds)
            y[live, t] = hidden[live] = sigmoid(o) * np.tanh(cell[live])
        return (self.state.encode(y) if self.u8_output else y, hidden, cell), None

    def declare_axes(self, *shapes: Any) -> Signature:
        return self.exact.declare_axes(*shapes)

    def output_shapes(self, *shapes: Any) -> tuple[Shape, ...]:
        return self.exact.output_shapes(*shapes)

    def output_dtypes(self, x: np.dtype, real: np.dtype, *others: Any) -> tuple[np.dtype, ...]:
        return np.dtype(np.uint8) if self.u8_output else real, real, real

    def check_values(self, x: Array, *others: Any) -> None:
        if isinstance(x, np.ndarray):
            require_range("x", x, 0, 255)
        self.exact.check_values(x, *others)
