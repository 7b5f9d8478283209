"""Layers without weights. Most are one op, which has the equations."""

from collections.abc import Sequence
from typing import Any

from .. import ops
from ..ops.base import require
from ..ops.window import Ints, Padding
from .base import Layer, Lowering
from .graph import Tensor
from .sources import check_batch_axis


class Unary(Layer):
    def __init__(self, parent: Layer, **options: Any) -> None:
        super().__init__(parent, **options)


class Variadic(Layer):
    def __init__(self, *parents: Layer | Sequence[Layer], **options: Any) -> None:
        listed: Any = parents[0] if len(parents) == 1 and isinstance(parents[0], list | tuple) else parents
        super().__init__(*listed, **options)

    def setup(self) -> None:
        require(self.operands and None not in self.operands, "it needs one or more layers as parents")


class StopGradient(Unary):
    """The input, treated as a constant."""

    op = ops.StopGradient()


class Softmax(Layer):
    """Probabilities along one dim, or with ``axis=None`` over the whole sample, as in LBANN."""

    def __init__(self, parent: Layer, axis: int | None = 0, **options: Any) -> None:
        self.op = ops.Softmax(axis)
        super().__init__(parent, **options)


class LogSoftmax(Layer):
    """The logarithm of ``Softmax``."""

    def __init__(self, parent: Layer, axis: int | None = 0, **options: Any) -> None:
        self.op = ops.LogSoftmax(axis)
        super().__init__(parent, **options)


class Sum(Variadic):
    """The sum of parents that have the same dims."""

    op = ops.Sum()


class Dropout(Layer):
    """In training, keeps each entry with probability ``keep_prob``, scaled up to keep the mean."""

    def __init__(self, parent: Layer, keep_prob: float = 0.5, **options: Any) -> None:
        self.keep_prob = float(keep_prob)
        super().__init__(parent, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        return emit.dropout(parents[0], self.keep_prob)


class Pooling(Layer):
    """``mode`` is "max", "average" or "average_no_pad". ``stride`` defaults to ``kernel_size``."""

    def __init__(
        self,
        parent: Layer,
        mode: str,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        **options: Any,
    ) -> None:
        self.op = ops.Pooling(mode, kernel_size, stride, padding, dilation, bool(ceil_mode))
        super().__init__(parent, **options)


class Identity(Layer):
    """The input, under a new name. As a model's output, it is returned with the batch at ``batch_axis``."""

    op = ops.Identity()

    def __init__(self, parent: Layer, batch_axis: int = 0, **options: Any) -> None:
        self.batch_axis = batch_axis
        super().__init__(parent, **options)

    def setup(self) -> None:
        check_batch_axis(self.batch_axis, self.operands[0].dims)


class IdentityZero(Layer):
    """The input, but in training 0 while the layer is frozen: LBANN's switch between a GAN's losses."""

    op = ops.Identity()

    def __init__(self, parent: Layer, **options: Any) -> None:
        super().__init__(parent, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        (x,) = parents
        return emit(ops.Constant(0, x.shape, x.dtype.name)) if emit.frozen else emit(self.op, x)
