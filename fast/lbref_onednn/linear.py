"""Fully connected layers: three matrix products, on whatever order the features already lie in."""

import itertools
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Call, Spec
from lbref.ops import Array

from .affine import FUSED, WEIGHTS, Affine, X, twin_of
from .multiply import PANEL, multiply
from .passes import BARE, Epilogue, Product, WeightGradient, Workspace, blocks, deal, threads_for
from .primitive import Attributes, Strided, copy, primitive
from .unrolled import Step, program

#: The matrix is stored as (in, out), so that a vector load spans outputs.
MATRIX_ORDER = (1, 0)
#: A block of x that stays in the cache while the panels go past.
ROWS, DEPTH = 96, 512
#: In training, fewer rows than this do not repay cutting the matrix into panels at every step.
FEW_ROWS = 32


@twin_of(ops.FullyConnected)
@twin_of(ops.ChannelwiseFullyConnected, [tail for tail in FUSED if ops.Normalize not in tail])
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
        self.features = Spec(x.shape[kept:], np.float32, tuple(axis - kept for axis in x.order[kept:]))
        self.matrix = Spec(matrix.shape, self.factors, MATRIX_ORDER)

    def plan_forward(self, epilogue: Epilogue) -> Product:
        if self.factors == np.float32 and (self.rows >= FEW_ROWS or not self.problem.training):
            return PanelProduct(self.rows, self.matrix, self.features, epilogue)
        return MatrixProduct(self.rows, self.matrix, self.features, epilogue, adjoint=False)

    def plan_input_gradient(self) -> Product:
        return MatrixProduct(self.rows, self.matrix, self.features, BARE, adjoint=True)

    def plan_weight_gradient(self) -> WeightGradient:
        return MatrixGradient(self.rows, self.matrix, self.features)


def _is_shuffled(features: Spec) -> bool:
    return not features.lies_like(features.ordered())


def _by_features(matrix: Array, features: Spec) -> Array:
    """A view (*features, out), with the features in the order that they lie in x."""
    return matrix.T.reshape(*features.shape, len(matrix)).transpose(*features.order, features.ndim)


class PanelProduct(Product):
    """y = x matrix^T, with the matrix cut into panels of a few outputs, each read in one sweep."""

    name = "panels"

    def __init__(self, rows: int, matrix: Spec, features: Spec, epilogue: Epilogue) -> None:
        self.rows, self.relu, (self.outputs, inputs) = rows, epilogue.relu, matrix.shape
        self.key = self.features = features
        self.packed = Spec((-(-self.outputs // PANEL), inputs, PANEL), np.float32)
        self.depths, threads = blocks(inputs, DEPTH), threads_for(max(rows, 4) * matrix.size)
        if rows > self.outputs:  # the threads share out the larger operand
            self.shares = [
                (part, range(self.outputs)) for part in deal(blocks(rows, ROWS, 6, threads), threads)
            ]
        else:
            parts = blocks(self.outputs, self.outputs, PANEL, threads)
            self.shares = [(blocks(rows, ROWS, 6), part) for part in parts]

    def _cut(self, panels: Array, columns: range, *arrays: Any) -> Iterator[tuple[Any, ...]]:
        """The whole panels, then the narrow last one, with ``arrays`` cut alike into (panel, ..., column)."""
        edge = columns.stop - len(columns) % PANEL
        for start, stop in (columns.start, edge), (edge, columns.stop):
            if width := min(stop - start, PANEL):
                parts = [
                    a
                    if a is None
                    else np.moveaxis(a[..., start:stop].reshape(*a.shape[:-1], -1, width), -2, 0)
                    for a in arrays
                ]
                yield panels[start // PANEL : -(-stop // PANEL), :, :width], *parts

    def pack(self, packed: Array, weights: Array) -> list[Call]:
        pairs = self._cut(packed, range(self.outputs), _by_features(weights, self.features))
        return [copy(panels.reshape(columns.shape), columns) for panels, columns in pairs]

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        x, y = (a.ravel("K").reshape(self.rows, -1) for a in (source, target))
        addend = addend if addend is None else addend.ravel("K").reshape(y.shape)

        def steps(row_blocks: Any, columns: range) -> Iterator[Step]:
            for panels, out, shift, added in self._cut(weights, columns, y, bias, addend):
                for rows, depth in itertools.product(row_blocks, self.depths):
                    i, k = slice(rows.start, rows.stop), slice(depth.start, depth.stop)
                    left = np.broadcast_to(x[i, k], (len(panels), len(rows), len(depth)))
                    first, last = depth is self.depths[0], depth is self.depths[-1]
                    base = added if first else out
                    yield from multiply(
                        *(out[:, i], left, panels[:, k]),
                        *(shift if last else None, base if base is None else base[:, i], self.relu and last),
                        ahead=panels[0].size * (len(self.depths) > 1),
                    )

        return [program([list(steps(*share)) for share in self.shares])]


class MatrixProduct(Product):
    """y = x matrix^T; or with ``adjoint``, dx = dy matrix."""

    name = "matmul"

    def __init__(self, rows: int, matrix: Spec, features: Spec, epilogue: Epilogue, adjoint: bool) -> None:
        self.key = self.features = features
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
        if _is_shuffled(features) or matrix.dtype != np.float32:
            self.packed = matrix

    def pack(self, packed: Array, weights: Array) -> list[Call]:
        source = _by_features(weights, self.features)
        return [copy(packed.T.reshape(source.shape), source)]

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        tensors = {"src": source, "weights": weights, "dst": target, "bias": bias, "addend": addend}
        return [self.primitive.bind(**tensors, scratchpad=scratch)]


class MatrixGradient(WeightGradient):
    """dmatrix^T = x^T dy."""

    name = "matmul"

    def __init__(self, rows: int, matrix: Spec, features: Spec) -> None:
        self.features, (outputs, inputs) = features, matrix.shape
        x, dy = Spec((rows, inputs), matrix.dtype), Spec((rows, outputs), matrix.dtype)
        self.primitive = primitive("matmul", _transposed(x), dy, None, Spec((inputs, outputs), np.float32))
        shuffled = Spec((matrix.size * _is_shuffled(features),), np.float32)
        self.workspace = Workspace(shuffled, self.primitive.scratchpad)
        self.scratch = self.workspace.spec

    def bind(self, x: Array, dy: Array, dweights: Array, dbias: Array | None, scratch: Array) -> list[Call]:
        shuffled, scratchpad = self.workspace.split(scratch)
        if not shuffled.size:
            return [self.primitive.bind(src=x, weights=dy, dst=dweights, scratchpad=scratchpad)]
        product = self.primitive.bind(src=x, weights=dy, dst=shuffled, scratchpad=scratchpad)
        target = _by_features(dweights, self.features)
        return [product, copy(target, shuffled.reshape(target.shape))]


def _transposed(matrix: Spec) -> Strided:
    return Strided(matrix.shape[::-1], matrix.dtype, matrix.strides[::-1])
