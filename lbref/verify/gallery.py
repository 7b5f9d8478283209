"""Planted bugs, each a mistake that is easy to make. They prove the checker, and make good exercises.

    bug = BUGS["FlippedInputGradient"]
    gradcheck(bug.op, *bug.inputs)
    compare(bug.reference, *bug.inputs, kernel=bug.op)

Each class is a correct op with one thing changed. Read its docstring only after the report.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import ops
from ..ops import Array, Op
from ..ops.base import channel_sum, per_channel
from .cases import select

Gradients = tuple[Any, ...]


@dataclass(frozen=True)
class Bug:
    op: Op
    reference: Op
    case: str
    #: Whether backward is the true gradient of the wrong forward, so that only ``compare`` can see it.
    consistent: bool

    @property
    def story(self) -> str:
        return str(type(self.op).__doc__)

    @property
    def inputs(self) -> list[Any]:
        return select(self.case)[0].draw()


BUGS: dict[str, Bug] = {}


def planted(case: str, consistent: bool = False) -> Any:
    """List a bug, with the settings and inputs of one of the correct op's cases."""

    def register(kind: type) -> type:
        reference = select(case)[0].op
        BUGS[kind.__name__] = Bug(kind(**vars(reference)), reference, case, consistent)
        return kind

    return register


@planted("Convolution/plain")
class SlightlyWrongBias(ops.Convolution):
    """The bias gradient, 4 entries among 292, is 0.1% too large."""

    def backward(self, saved: Any, dy: Array) -> Any:
        dx, dkernel, dbias = super().backward(saved, dy)
        return dx, dkernel, 1.001 * dbias  # type: ignore[operator]


@planted("Convolution/plain")
class FlippedInputGradient(ops.Convolution):
    """The input gradient uses the kernel without mirroring it."""

    def backward(self, saved: Any, dy: Array) -> Any:
        return super().backward(saved._replace(kernel=saved.kernel[..., ::-1, ::-1]), dy)


@planted("Convolution/plain", consistent=True)
class TextbookConvolution(ops.Convolution):
    """A true convolution, with a mirrored kernel, where every framework means a correlation."""

    def forward(self, x: Array, kernel: Array, bias: Any = None) -> Any:
        return super().forward(x, kernel[..., ::-1, ::-1], bias)

    def backward(self, saved: Any, dy: Array) -> Any:
        dx, dkernel, dbias = super().backward(saved, dy)
        return dx, dkernel[..., ::-1, ::-1], dbias


@planted("Convolution/plain")
class LastSampleWins(ops.Convolution):
    """The loop over samples assigns the kernel gradient where it should add to it."""

    def backward(self, saved: Any, dy: Array) -> Any:
        dx, dkernel, dbias = super().backward(saved, dy)
        for x, own in zip(saved.x, dy):
            dkernel = super().backward(saved._replace(x=x[None]), own[None])[1]
        return dx, dkernel, dbias


@planted("Convolution/strided")
class LostLastRow(ops.Convolution):
    """The loop that writes the input gradient stops one row early."""

    def backward(self, saved: Any, dy: Array) -> Any:
        dx, dkernel, dbias = super().backward(saved, dy)
        dx[:, :, -1] = 0
        return dx, dkernel, dbias


@planted("Deconvolution/plain")
class ForgottenBias(ops.Deconvolution):
    """The bias gradient is allocated and never filled."""

    def backward(self, saved: Any, dy: Array) -> Any:
        return *super().backward(saved, dy)[:2], np.zeros(dy.shape[1])


@planted("FullyConnected/vector")
class MeanForSum(ops.FullyConnected):
    """The matrix gradient is divided by the batch size, which the loss has done already."""

    def backward(self, saved: Any, dy: Array) -> Any:
        dx, dmatrix, dbias = super().backward(saved, dy)
        return dx, dmatrix / len(dy), dbias


@planted("FullyConnected/vector")
class ColumnMajorGradient(ops.FullyConnected):
    """The matrix gradient comes back from BLAS column by column, and is read row by row."""

    def backward(self, saved: Any, dy: Array) -> Any:
        dx, dmatrix, dbias = super().backward(saved, dy)
        return dx, dmatrix.T.reshape(dmatrix.shape), dbias


@planted("Embedding/repeated rows")
class RepeatedIndex(ops.Embedding):
    """``table[indices] += dy`` counts a repeated index once."""

    def backward(self, saved: Any, dy: Array) -> Any:
        dembeddings = np.zeros(saved.table)
        dembeddings[saved.indices] += dy
        return None, dembeddings


@planted("MeanSquaredError/vector")
class LostMinus(ops.MeanSquaredError):
    """Both arguments get the same gradient."""

    def backward(self, saved: Any, dloss: Array) -> Any:
        return (super().backward(saved, dloss)[0],) * 2


@planted("SoftmaxCrossEntropy/vector")
class IgnoredUpstream(ops.SoftmaxCrossEntropy):
    """The upstream gradient is taken to be 1, as it is when the loss comes last."""

    def backward(self, saved: Any, dloss: Array) -> Any:
        return super().backward(saved, np.ones_like(dloss))


@planted("Softmax/vector")
class DiagonalSoftmax(ops.Softmax):
    """Only the diagonal of the Jacobian is used, as if softmax were a sigmoid."""

    def backward(self, saved: Any, dy: Array) -> Any:
        return (saved.y * (1 - saved.y) * dy,)


@planted("Sigmoid/far from zero")
class OverflowingSigmoid(ops.Sigmoid):
    """exp(-x) / (1 + exp(-x))^2 is infinity over infinity far to the left."""

    def forward(self, x: Array) -> Any:
        return super().forward(x)[0], x

    def backward(self, x: Any, dy: Array) -> Any:
        with np.errstate(all="ignore"):
            return (dy * np.exp(-x) / (1 + np.exp(-x)) ** 2,)


@planted("Relu/vector")
class MaskInPlace(ops.Relu):
    """Backward masks the caller's gradient, which a residual branch still needs."""

    def backward(self, saved: Any, dy: Array) -> Any:
        dy *= saved.y > 0
        return (dy,)


@planted("Tanh/vector")
class DroppedRemainder(ops.Tanh):
    """A loop unrolled four times has no tail for the last entries."""

    def backward(self, saved: Any, dy: Array) -> Any:
        (dx,) = super().backward(saved, dy)
        dx.flat[dx.size // 4 * 4 :] = 0
        return (dx,)


@planted("Dropout/vector")
class UnscaledDropout(ops.Dropout):
    """Backward masks, but does not divide by keep_prob."""

    def gradients(self, dy: Array, mask: Array) -> Any:
        return dy * mask, None


@planted("EntrywiseScaleBias/image")
class ScaledInPlace(ops.EntrywiseScaleBias):
    """Forward scales its input where it lies, so backward reads the wrong x."""

    def forward(self, x: Array, scale: Array, bias: Array) -> Any:
        saved = super().forward(x, scale, bias)[1]
        x *= scale
        return x + bias, saved


@planted("BatchNormalization/image")
class ConstantStatistics(ops.BatchNormalization):
    """The batch's mean and variance are treated as constants."""

    def backward(self, saved: Any, dy: Array, *drunning: Array) -> Any:
        dx, _, _, dscale, dbias = ops.Normalize().backward(saved.normalize, dy)
        return dx, dscale, dbias, None, None


@planted("BatchNormalization/image")
class ForgottenEpsilon(ops.BatchNormalization):
    """The scale's gradient divides by the deviation without epsilon: wrong by 5 parts in a million."""

    def backward(self, saved: Any, dy: Array, *drunning: Array) -> Any:
        dx, _, *others = super().backward(saved, dy)
        x, mean, deviation, _ = saved.normalize
        centred = x - per_channel(mean, x.ndim)
        return dx, channel_sum(dy * centred) / np.sqrt(deviation**2 - self.epsilon), *others


@planted("Pooling/max overlapping")
class OverlapOverwrites(ops.Pooling):
    """An input that wins several windows keeps only the last one's gradient."""

    def backward(self, saved: Any, dy: Array) -> Any:
        dx = np.zeros((*dy.shape[:2], *saved.window.inputs))
        for window in np.ndindex(dy.shape[2:]):
            own = np.zeros_like(dy)
            own[..., *window] = dy[..., *window]
            (share,) = super().backward(saved, own)
            dx = np.where(share != 0, share, dx)
        return (dx,)


@planted("Pooling/average_no_pad overlapping")
class PaddingCountedBackward(ops.Pooling):
    """Backward divides by the whole window, where forward left the padding out."""

    def backward(self, saved: Any, dy: Array) -> Any:
        return ops.Pooling.backward(replace(self, mode="average"), saved, dy)


@planted("GRU/plain")
class SharedBiasGradient(ops.GRU):
    """Both biases get one gradient, as in an LSTM, though the reset gate scales part of the second."""

    def backward(self, saved: Any, dy: Array, dhidden: Any = None) -> Gradients:
        dx, dih_matrix, dhh_matrix, dih_bias, _, *others = super().backward(saved, dy, dhidden)
        return dx, dih_matrix, dhh_matrix, dih_bias, dih_bias, *others


def _swap_gates(x: Array) -> Array:
    reset, update, candidate = np.split(x, 3)
    return np.concatenate([update, reset, candidate])


@planted("GRU/plain", consistent=True)
class UpdateGateFirst(ops.GRU):
    """The weights are read in oneDNN's and ONNX's order: update, reset, candidate."""

    def forward(self, x: Array, *others: Any) -> Any:
        return super().forward(x, *map(_swap_gates, others[:4]), *others[4:])

    def input_names(self, count: int) -> tuple[str, ...]:
        return ops.GRU().input_names(count)

    def backward(self, saved: Any, dy: Array, dhidden: Any = None) -> Gradients:
        dx, *others = super().backward(saved, dy, dhidden)
        return dx, *map(_swap_gates, others[:4]), *others[4:]  # type: ignore[arg-type]


@planted("GRU/plain")
class IgnoredFinalState(ops.GRU):
    """The gradient of the final state never enters the loop."""

    def backward(self, saved: Any, dy: Array, dhidden: Any = None) -> Gradients:
        return super().backward(saved, dy)


@planted("LSTM/plain")
class UngatedCellGradient(ops.LSTM):
    """The cell's gradient goes back a step without passing the forget gate."""

    def step_back(self, gates: Any, state: Any, parameters: Any, dnext: Any) -> Any:
        da, (dhidden, dcell), shares = super().step_back(gates, state, parameters, dnext)
        return da, (dhidden, dcell / gates.forget), shares


@planted("RNN/plain")
class StateOffByOne(ops.RNN):
    """The recurrent matrix's gradient uses the state after the step, and not the one before."""

    def step_back(self, gates: Any, state: Any, parameters: Any, dnext: Any) -> Any:
        return super().step_back(gates, (gates.hidden,), parameters, dnext)
