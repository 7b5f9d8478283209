"""Reference ops, run as they are written on CuPy arrays: NumPy hands each of its calls to CuPy."""

from typing import TYPE_CHECKING, Any

from lbref import ops
from lbref.backend import ReferenceKernel

from ..kernel import twins

if TYPE_CHECKING:
    from ..backend import Backend


class ArrayCode(ReferenceKernel):
    """For an op that neither reads a value back nor multiplies matrices, so that a graph can hold it."""

    name = "cupy"
    on_host = False
    backend: "Backend"

    def operand(self, buffer: Any) -> Any:
        return buffer


class EagerArrayCode(ArrayCode):
    """For any other array code. CuPy refuses to multiply matrices while a graph is being captured."""

    on_host = True


# Where one of these has another twin, it comes here only when that twin declines.
for kind in (
    ops.ArgMax,
    ops.Broadcast,
    ops.CategoricalAccuracy,
    ops.CrossEntropy,
    ops.NegativeLogLikelihood,
    ops.Objective,
    ops.SquaredNorm,
):
    twins.of(kind, priority=-1)(ArrayCode)

# What cuDNN declines: a 4-d window, the reset-before GRU, a square projection, a large clipped LSTM.
for declined in (ops.Convolution, ops.Deconvolution, ops.GRU, ops.LSTM, ops.RNN):
    twins.of(declined, priority=-1)(EagerArrayCode)
