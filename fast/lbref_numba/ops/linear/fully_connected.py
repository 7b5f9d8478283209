"""Fully connected layers, whose weights are stored as one matrix W of (inputs, outputs).

    y = x W        dx = dy W^T        dW = x^T dy

The same passes serve a 1 x 1 convolution, with a row for each position.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Call, Spec
from lbref.ops import Array

from ...copies import copy
from ...gemm.blocking import Gemm
from ...gemm.macrokernel import Activation, Epilogue
from ...memory import Workspace
from ..affine import FUSED, WEIGHTS, Affine, X, twin_of
from ..passes import Product, WeightGradient

#: The matrix is stored as (in, out), so that a vector load spans outputs.
MATRIX_ORDER = (1, 0)


@dataclass(frozen=True)
class Sizes:
    rows: int
    #: The inputs of one row, in the layout of x. The weights have them in row-major order.
    features: Spec
    outputs: int

    @property
    def matrix(self) -> Spec:
        return Spec((self.features.size, self.outputs), np.float32)

    @property
    def permuted(self) -> bool:
        return not self.features.same_layout(self.features.ordered())

    def by_features(self, weights: Array) -> Array:
        """A view (*features, outputs), with the features in the order that x has them in memory."""
        matrix = weights.ravel("K").reshape(*self.features.shape, self.outputs)
        return matrix.transpose(*self.features.order, self.features.ndim)

    def by_rows(self, tensor: Any) -> Any:
        return tensor if tensor is None else tensor.ravel("K").reshape(self.rows, -1)


class MatrixProduct(Product):
    """Forward; or with ``adjoint``, from y's side to x's. For inference, the matrix is packed once."""

    name = "gemm"

    def __init__(
        self, sizes: Sizes, adjoint: bool, activation: Activation = None, training: bool = True
    ) -> None:
        self.sizes, self.adjoint, self.activation = sizes, adjoint, activation
        depth, columns = sizes.matrix.shape[:: -1 if adjoint else 1]
        self.gemm = Gemm(sizes.rows, depth, columns, prepacked=not training)
        self.scratch, self.key = self.gemm.scratch, (sizes.features, adjoint, training)
        self.packed = self.gemm.packed if not training else sizes.matrix if sizes.permuted else None

    def pack(self, packed: Array, weights: Array) -> list[Call]:
        matrix = self.sizes.by_features(weights)
        if self.gemm.prepacked:
            return self.gemm.prepack(packed, matrix.T if self.adjoint else matrix)
        return [copy(packed.reshape(matrix.shape), matrix)]

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        c, a, addend = map(self.sizes.by_rows, (target, source, addend))
        if not self.gemm.prepacked:
            weights = weights.ravel("K").reshape(self.sizes.matrix.shape)
            weights = weights.T if self.adjoint else weights
        return self.gemm.bind(c, a, weights, bias, addend, self.activation, scratch)


class MatrixGradient(WeightGradient):
    name = "gemm"
    accumulates = True

    def __init__(self, sizes: Sizes) -> None:
        inputs, outputs = sizes.matrix.shape
        self.sizes, self.gemm = sizes, Gemm(inputs, sizes.rows, outputs, a_run=inputs)
        self.workspace = Workspace(Spec((sizes.matrix.size * sizes.permuted,), np.float32), self.gemm.scratch)
        self.scratch = self.workspace.spec

    def bind(self, x: Array, dy: Array, dweights: Array, scratch: Array, add: bool = False) -> list[Call]:
        sizes, (permuted, scratch) = self.sizes, self.workspace.split(scratch)
        c = (permuted if sizes.permuted else dweights.ravel("K")).reshape(sizes.matrix.shape)
        addend = c if add and not sizes.permuted else None
        calls = self.gemm.bind(c, sizes.by_rows(x).T, sizes.by_rows(dy), None, addend, None, scratch)
        target = sizes.by_features(dweights)
        return [*calls, copy(target, permuted.reshape(target.shape), add)] if sizes.permuted else calls


@twin_of(ops.FullyConnected)
@twin_of(ops.ChannelwiseFullyConnected, [tail for tail in FUSED if ops.Normalize not in tail])
class FullyConnected(Affine):
    def choose_layouts(self) -> None:
        x, matrix, kept = self.inputs[X], self.inputs[WEIGHTS], self.op.kept_axes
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
        within = Spec(x.shape[kept:], np.float32, tuple(axis - kept for axis in x.order[kept:]))
        self.sizes = Sizes(prod(x.shape[:kept]), within, matrix.shape[0])

    def plan_forward(self, epilogue: Epilogue) -> Product:
        return MatrixProduct(self.sizes, False, epilogue.activation, self.problem.training)

    def plan_input_gradient(self) -> Product:
        return MatrixProduct(self.sizes, adjoint=True)

    def plan_weight_gradient(self) -> WeightGradient:
        return MatrixGradient(self.sizes)
