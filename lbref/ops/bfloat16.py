"""Mixed precision: matrix products read bfloat16 and add up in float32. Everything else stays float32.

bfloat16 has float32's exponent and 8 significant bits, so gradients need no loss scaling, and the product of
two such numbers is exact in float32. The weights are rounded on their way into a product, never in place:
an update far below 1/256 of a weight still counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .base import Array, Op, Shape, padded_inputs, prepare, require
from .convolution import Convolution, Deconvolution
from .linear import ChannelwiseFullyConnected, FullyConnected
from .recurrent import GRU, LSTM, RNN
from .scan import Parameters, Recurrent, State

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


#: Each cell's subclass that does so.
ROUNDED_CELLS: dict[type, type] = {
    cell: type(cell.__name__, (_RoundedState, cell), {}) for cell in (RNN, GRU, LSTM)
}
PRODUCTS = (Convolution, Deconvolution, FullyConnected, ChannelwiseFullyConnected, *ROUNDED_CELLS)


@dataclass(frozen=True)
class InBFloat16(Op):
    """``op`` with its ``FACTORS`` rounded to bfloat16, and in backward the gradient of its first output.

    Backward takes the derivative of rounding to be 1. Inputs, outputs and gradients keep their dtype.
    """

    op: Op

    precision = "bfloat16"
    integer_inputs = ("lengths",)
    backward_needs = ("hh_bias",)  # of the other inputs, the op saves rounded copies

    def __post_init__(self) -> None:
        require(type(self.op) in PRODUCTS, f"{type(self.op).__name__} has no bfloat16 form")

    @property
    def inner(self) -> Op:
        """What is applied to the rounded inputs."""
        return ROUNDED_CELLS[type(self.op)](**vars(self.op)) if isinstance(self.op, Recurrent) else self.op

    def factors(self, inputs: Sequence[Any]) -> list[int]:
        """The positions of the inputs that are rounded."""
        return [
            i
            for i, name in enumerate(self.input_names(len(inputs)))
            if name in FACTORS and inputs[i] is not None
        ]

    def forward(self, *inputs: Any) -> tuple[Any, Any]:
        return self.compute(*prepare(self.op, inputs))

    def compute(self, *inputs: Any) -> tuple[Any, Any]:
        factors = self.factors(inputs)
        return self.inner.compute(*[to_bfloat16(x) if i in factors else x for i, x in enumerate(inputs)])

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
