"""Mixed precision: matrix products read bfloat16 and add up in float32. Everything else stays float32.

bfloat16 has float32's exponent and 8 significant bits, so gradients need no loss scaling, and the product of
two such numbers is exact in float32. The weights are rounded on their way into a product, never in place:
an update far below 1/256 of a weight still counts.
"""

from dataclasses import dataclass
from typing import Any

from .base import Array, Op, Shape, padded_inputs, prepare, require
from .convolution import Convolution, Deconvolution
from .linear import ChannelwiseFullyConnected, FullyConnected
from .recurrent import GRU, LSTM, RNN
from .scan import Parameters, Recurrent, State

#: Rounding to bfloat16 changes a number by at most this fraction of it.
ROUNDOFF = 2.0**-8
#: The inputs that are factors of a matrix product. Biases and cell states are only ever added.
FACTORS = ("x", "kernel", "matrix", "ih_matrix", "hh_matrix", "hidden", "projection")


def to_bfloat16(x: Array) -> Array:
    """The nearest bfloat16 numbers, ties to even, in the dtype of ``x``."""
    from ml_dtypes import bfloat16

    return x.astype(bfloat16).astype(x.dtype)


class _RoundedState(Recurrent):
    """The hidden state is a factor of the next step's product, so a cell keeps it in bfloat16."""

    def step(self, a: Array, state: State, parameters: Parameters) -> tuple[State, Any]:
        (hidden, *rest), gates = super().step(a, state, parameters)
        return (to_bfloat16(hidden), *rest), gates


_CELLS = {cell: type(cell.__name__, (_RoundedState, cell), {}) for cell in (RNN, GRU, LSTM)}
PRODUCTS = (Convolution, Deconvolution, FullyConnected, ChannelwiseFullyConnected, *_CELLS)


@dataclass(frozen=True)
class InBFloat16(Op):
    """``op`` with its ``FACTORS`` rounded to bfloat16, and in backward the gradient of its first output.

    Backward takes the derivative of rounding to be 1. Inputs, outputs and gradients keep their dtype.
    """

    op: Op

    integer_inputs = ("lengths",)
    backward_needs = ("hh_bias",)  # of the other inputs, the op saves rounded copies

    def __post_init__(self) -> None:
        require(type(self.op) in PRODUCTS, f"{type(self.op).__name__} has no bfloat16 form")

    def forward(self, *inputs: Any) -> tuple[Any, Any]:
        return self.compute(*prepare(self.op, inputs))

    def compute(self, *inputs: Any) -> tuple[Any, Any]:
        op = _CELLS[type(self.op)](**vars(self.op)) if type(self.op) in _CELLS else self.op
        named = zip(self.input_names(len(inputs)), inputs)
        return op.compute(*[to_bfloat16(x) if name in FACTORS and x is not None else x for name, x in named])

    def backward(self, saved: Any, dy: Array, *dfinal: Array | None) -> tuple[Array | None, ...]:
        return self.op.backward(saved, to_bfloat16(dy), *dfinal)

    def input_names(self, count: int) -> tuple[str, ...]:
        return self.op.input_names(count)

    def output_shapes(self, *shapes: Shape | None) -> tuple[Shape, ...]:
        return self.op.output_shapes(*shapes)

    def check_values(self, *inputs: Any) -> None:
        self.op.check_values(*padded_inputs(self.op, inputs))


def in_bfloat16(op: Op) -> Op:
    """``op`` in mixed precision, or ``op`` itself if it has no matrix product."""
    return InBFloat16(op) if type(op) in PRODUCTS else op
