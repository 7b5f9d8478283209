"""Layers that combine entries: within a sample, or over the batch."""

from typing import Any

import numpy as np

from .. import ops
from ..ops.window import Ints
from .base import Layer, Lowering
from .graph import Tensor


class Reduction(Layer):
    """The "sum", "mean", "max", "min" or "product" over the dims ``axes``: by default, over the whole sample.

    Those dims go, or with ``keepdims`` stay with size 1. Integers stay integers, except in a mean.
    """

    def __init__(
        self,
        parent: Layer,
        mode: str = "sum",
        axes: Ints | None = None,
        keepdims: bool = False,
        **options: Any,
    ) -> None:
        listed: Any = axes if axes is None else tuple(np.ravel(axes).tolist())
        self.op = ops.Reduce(mode, listed, bool(keepdims))
        super().__init__(parent, **options)


class CumulativeSum(Layer):
    """Running sums along one dim. ``exclusive`` leaves out each own term; ``reverse`` starts at the end."""

    def __init__(
        self, parent: Layer, axis: int = 0, exclusive: bool = False, reverse: bool = False, **options: Any
    ) -> None:
        self.op = ops.CumulativeSum(axis, bool(exclusive), bool(reverse))
        super().__init__(parent, **options)


class BatchwiseReduceSum(Layer):
    """For every sample, the sum of all samples in the batch, on whichever ranks they are."""

    def __init__(self, parent: Layer, **options: Any) -> None:
        super().__init__(parent, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        return emit(ops.Broadcast(emit.batch), emit(ops.BatchSum(), *parents))


class MiniBatchSize(Layer):
    """For every sample, the number of samples in the batch, over all ranks. Its dims are ()."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        return emit(ops.Constant(float(emit.batch), (emit.batch,), emit.dtype.name))


class MiniBatchIndex(Layer):
    """Each sample's place in the batch, over all ranks, as an integer. Its dims are ()."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        return emit(ops.Arange((emit.batch,), 0))
