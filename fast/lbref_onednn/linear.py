"""Fully connected layers: three matrix products, on whatever order the features already lie in."""

from math import prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Call, Spec
from lbref.ops import Array, Shape

from .affine import WEIGHTS, Affine, X, twin_of
from .passes import BARE, Epilogue, Product, WeightGradient, Workspace
from .primitive import Attributes, Strided, primitive

#: The matrix is stored as (in, out), so that a vector load spans outputs.
MATRIX_ORDER = (1, 0)


@twin_of(ops.FullyConnected, ops.ChannelwiseFullyConnected)
class FullyConnected(Affine):
    def choose_layouts(self) -> None:
        x, matrix, kept = self.inputs[X], self.inputs[WEIGHTS], self.op.kept_axes
        self.rows = prod(x.shape[:kept])
        leading, features = x.order[:kept], x.order[kept:]
        # Features out of order, as after a convolution, need either x or the matrix rearranged. Inference
        # does that to the matrix once. Training does it at every step, to the smaller of the two.
        cheaper = not self.problem.training or matrix.size < x.size
        if sorted(leading) != list(range(kept)):
            x = x.ordered()
        elif not cheaper:
            x = x.ordered((*leading, *sorted(features)))
        self.inputs[X], self.inputs[WEIGHTS] = x, matrix.ordered(MATRIX_ORDER)
        self.outputs[0] = self.outputs[0].ordered((*x.order[:kept], kept))
        self.features = Features(x.shape[kept:], [axis - kept for axis in x.order[kept:]], self.backend)

    def plan_forward(self, epilogue: Epilogue) -> Product:
        return MatrixProduct(self.rows, self.inputs[WEIGHTS], self.features, epilogue, adjoint=False)

    def plan_input_gradient(self) -> Product:
        return MatrixProduct(self.rows, self.inputs[WEIGHTS], self.features, BARE, adjoint=True)

    def plan_weight_gradient(self) -> WeightGradient:
        return MatrixGradient(self.rows, self.inputs[WEIGHTS], self.features)


class Features:
    """The order in which a sample's entries lie, and copies of a matrix to and from that order."""

    def __init__(self, shape: Shape, order: list[int], backend: Any) -> None:
        self.spec, self.backend = Spec(shape, np.float32, tuple(order)), backend
        self.shuffled = not self.spec.lies_like(self.spec.ordered())

    def pair(self, shuffled: Array, matrix: Array) -> tuple[Array, Array]:
        """Views of both that line up entry by entry."""
        spec = self.spec
        plain = matrix.T.reshape(*spec.shape, -1).transpose(*spec.order, spec.ndim)
        return shuffled.T.reshape(plain.shape), plain


class MatrixProduct(Product):
    """y = x matrix^T; or with ``adjoint``, dx = dy matrix."""

    name = "matmul"

    def __init__(
        self, rows: int, matrix: Spec, features: Features, epilogue: Epilogue, adjoint: bool
    ) -> None:
        self.features = features
        weights = Strided.of(matrix) if adjoint else _transposed(matrix)
        depth, columns = weights.shape
        target = Spec((rows, columns), np.float32)
        self.primitive = primitive(
            "matmul",
            *(Spec((rows, depth), matrix.dtype), weights),
            *(Spec((1, columns), np.float32) if epilogue.bias else None, target),
            attributes=Attributes(addend=Strided.of(target) if epilogue.add else None, relu=epilogue.relu),
        )
        self.scratch = self.primitive.scratchpad
        if features.shuffled:
            self.packed, self.key = matrix, features.spec

    def pack(self, packed: Array, weights: Array) -> list[Call]:
        return self.features.backend.copy(*self.features.pair(packed, weights))

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        tensors = {"src": source, "weights": weights, "dst": target, "bias": bias, "addend": addend}
        return [self.primitive.bind(**tensors, scratchpad=scratch)]


class MatrixGradient(WeightGradient):
    """dmatrix^T = x^T dy."""

    name = "matmul"

    def __init__(self, rows: int, matrix: Spec, features: Features) -> None:
        self.features, (outputs, inputs) = features, matrix.shape
        x, dy = Spec((rows, inputs), matrix.dtype), Spec((rows, outputs), matrix.dtype)
        self.primitive = primitive("matmul", _transposed(x), dy, None, Spec((inputs, outputs), np.float32))
        shuffled = Spec(matrix.shape if features.shuffled else (1, 1), np.float32, MATRIX_ORDER)
        self.workspace = Workspace(shuffled, self.primitive.scratchpad)
        self.scratch = self.workspace.spec

    def bind(self, x: Array, dy: Array, dweights: Array, dbias: Array | None, scratch: Array) -> list[Call]:
        shuffled, scratchpad = self.workspace.split(scratch)
        if not self.features.shuffled:
            return [self.primitive.bind(src=x, weights=dy, dst=dweights, scratchpad=scratchpad)]
        product = self.primitive.bind(src=x, weights=dy, dst=shuffled, scratchpad=scratchpad)
        return [product, *self.features.backend.copy(*self.features.pair(shuffled, dweights)[::-1])]


def _transposed(matrix: Spec) -> Strided:
    return Strided(matrix.shape[::-1], matrix.dtype, matrix.strides[::-1])
