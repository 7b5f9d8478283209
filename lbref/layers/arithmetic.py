"""The matrix product of two layers: ``a @ b``."""

from typing import Any

from .. import ops
from .base import Layer, Lowering
from .entrywise import as_layer
from .graph import Tensor


class MatMul(Layer):
    """``a @ b`` for each sample, as in NumPy: dims (..., I, K) and (..., K, J) give (..., I, J).

    A parent with the one dim (K,) is a vector. Either may be a NumPy array, which is not trained.
    """

    op = ops.MatMul()

    def __init__(self, a: Layer, b: Layer, **options: Any) -> None:
        super().__init__(as_layer(a), as_layer(b), **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        a, b = parents
        row, column = len(a.shape) == 2, len(b.shape) == 2
        a = emit(ops.Reshape((1, -1)), a) if row else a
        y = emit(self.op, a, emit(ops.Reshape((-1, 1)), b) if column else b)
        _, *stack, rows, columns = y.shape
        dims = (*stack, *[rows] * (not row), *[columns] * (not column))
        return emit(ops.Reshape(dims), y) if row or column else y
