"""Matrix products."""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from .... import layers, ops
from ....ops import Array
from ....ops.base import require
from ...contents import supported
from ..builder import Builder
from ..combining import aligned, entrywise
from ..lifting import beside, first_sample
from ..moves import unshaped
from ..node import Node
from ..parameters import is_tracked
from ..regrouping import regrouped
from ..sizes import agreed
from ..views import BatchAxisError, View, broadcast_shape
from .attention import as_attention


def read_gemm(node: Node) -> View:
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    turn_a, turn_b = node.choice("transA", 0, 1), node.choice("transB", 0, 1)
    require(node.inputs[1].ndim == 2, "its input B must be a matrix")
    x, addend = _left(node, turn_a - 2), node.input(2) if beta else None
    x = x.moved(-2, -1) if turn_a and x.ndim > 1 else x
    y = None
    if isinstance(node.inputs[1], np.ndarray) and is_tracked(
        matrix := node.scope.values[node.proto.input[1]]
    ):
        matrix = matrix if turn_b else matrix.T
        if (
            isinstance(addend, np.ndarray)
            and addend.shape[-1:] == matrix.shape[:1]
            and addend.ndim <= x.ndim == 2
        ):
            bias = np.atleast_2d(node.tracked(2, "C"))
            rows = [0] if len(bias) == 1 else first_sample(node, bias, 0)
            # The factors stay outside the weights, which would otherwise train at another rate.
            if y := _affine_map(node, _scaled(x, alpha / beta), matrix, bias[rows[0]]):
                return _scaled(y, beta)
        y = _affine_map(node, x, matrix)
    y = _scaled(y or product(x, node.view(1).transposed([1, 0] if turn_b else [0, 1])), alpha)
    if addend is None:
        return y
    node.inputs[0] = y
    return entrywise(layers.Add, y, _scaled(node.views(0, 2)[1], beta))


def read_matmul(node: Node) -> View:
    a, b = (node.scope.values[name] for name in node.proto.input)
    if is_tracked(b) and b.ndim == 2 and (y := _affine_map(node, _left(node, -2), b.T)):
        return y
    matrix_first = is_tracked(a) and a.ndim == 2 and isinstance(b, View) and b.ndim > 1
    if matrix_first and (y := _affine_map(node, b.moved(-2, -1), a)):
        return y.moved(-2, -1)
    stacks = all(x.batch_axis in (None, *range(x.ndim - 2)) for x in (a, b) if isinstance(x, View))
    return product(*(node.views() if stacks else [node.view(0), node.view(1)]))


def product(a: View, b: View) -> View:
    if b.ndim == 1:
        return product(a, b.unsqueezed(1)).squeezed(-1)
    if a.ndim == 1:
        return product(a.unsqueezed(0), b).squeezed(-2)
    supported(not a.integer, "its inputs hold integers")
    agreed(a.sizes[a.dim(-1)], b.sizes[b.dim(-2)])
    shape = *broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    for x, other, axis in (a, b, -2), (b, a, -1):
        if x.batch_axis == x.axis(axis):  # each sample is some of the rows, or of the columns
            if other.batch_axis is not None:
                raise BatchAxisError(f"shapes {a.shape} and {b.shape} multiply the samples with each other")
            return product(a.own, b.own).batched(len(shape) + axis, x.outer)
    a, b = aligned(a, b)
    layer = as_attention(a.layer, b.layer) or layers.MatMul(a.layer, b.layer)
    return View(layer, shape, a.outer if b.batch_axis is None else b.outer)


def read_einsum(node: Node) -> View:
    """Of one tensor or two, as a matrix product: (shared, left, summed) times (shared, summed, right)."""
    given, arrow, result = node.attribute("equation").replace(" ", "").partition("->")
    terms, views = given.split(","), list(map(node.view, range(len(node.inputs))))
    width = max(x.ndim - len(term) + 3 if "..." in term else 0 for x, term in zip(views, terms, strict=True))
    result = (
        result if arrow else "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    )
    # Digits stand for the axes of an ellipsis.
    terms = [
        t.replace("...", "0123456789"[width - (x.ndim - len(t) + 3) : width]) for x, t in zip(views, terms)
    ]
    result = result.replace("...", "0123456789"[:width])
    plain = len(terms) < 3 and all(len(set(term)) == len(term) for term in terms)
    supported(plain, "its equation has a diagonal, or more than two operands")
    shared = [c for c in result if all(c in term for term in terms)]
    summed = [c for c in terms[0] if c not in result and c in "".join(terms[1:])]
    factors, sizes, own = [], dict[str, Any](), []
    for x, term in zip(views, terms):
        own.append([c for c in term if c in result and c not in shared])
        kept = [*shared, *own[-1], *summed]
        x = x.transposed([term.index(c) for c in (*kept, *[c for c in term if c not in kept])])
        if rest := range(len(kept), x.ndim):
            x = x.holding(layers.Reduction(x.layer, "sum", list(map(x.dim, rest)), True)).squeezed(*rest)
        sizes |= dict(zip(own[-1], x.shape[len(shared) :]))
        groups = x.shape[len(shared) : x.ndim - len(summed)], x.shape[x.ndim - len(summed) :]
        factors.append(regrouped(x, [*x.shape[: len(shared)], *map(prod, groups)], None, views))
    y = product(factors[0], factors[1].moved(-1, -2)) if factors[1:] else factors[0]
    order = [*shared, *sizes]
    return regrouped(y, [*y.shape[:-2], *sizes.values()], None, views).transposed(
        list(map(order.index, result))
    )


def _left(node: Node, axis: int) -> View:
    """With the batch size fixed, the first state of an unrolled recurrent cell is a constant."""
    x = node.inputs[0]
    if isinstance(x, np.ndarray) and x.ndim == 2 and x.shape[axis] == node.scope.batch:
        with suppress(BatchAxisError):
            return beside(node, 0, axis)
    return node.view()


def _scaled(x: View, factor: float) -> View:
    return x if factor == 1 else x.holding(layers.Scale(x.layer, factor))


def _affine_map(node: Node, x: View, matrix: Array, bias: Array | None = None) -> View | None:
    """Along the last axis. None if no layer can hold these weights, as when they are computed from others."""
    outputs, inputs = matrix.shape
    agreed(x.sizes[x.dim(-1)], inputs)
    try:
        weights = node.weights(matrix=matrix, bias=bias)
    except NotImplementedError:
        return None
    others, shape = x.sizes[:-1], (*x.shape[:-1], outputs)
    if not others:
        return View(
            layers.FullyConnected(unshaped(x.layer), outputs, bias is not None, weights=weights), shape
        )
    rows = x.reshaped([prod(others), inputs])
    y = layers.ChannelwiseFullyConnected(rows.layer, outputs, bias is not None, weights=weights)
    return rows.holding(y).reshaped(shape, x.outer, [x])


def write_fully_connected(add: Builder, x: str) -> str:
    x = x if add.rank == 2 else add.Flatten(x)
    y = add.Gemm(x, add.weight("matrix"), add.weight("bias"), transB=1)
    return y if len(add.layer.dims) == 1 else add.Reshape(y, [0, *add.layer.dims])


def write_channelwise_fully_connected(add: Builder, x: str) -> str:
    x = x if add.rank == 3 else add.Reshape(x, [0, 0, add.layer.weights["matrix"].shape[1]])
    y = add.MatMul(x, add.Transpose(add.weight("matrix")))
    y = add.Add(y, add.weight("bias")) if "bias" in add.layer.weights else y
    return y if len(add.layer.dims) == 2 else add.Reshape(y, [0, 0, *add.layer.dims[1:]])


def write_matmul(add: Builder, a: str, b: str) -> str:
    ranks = [len(x.dims) for x in add.layer.operands]
    row, column = (rank == 1 for rank in ranks)
    a, b = add.Unsqueeze(a, [1]) if row else a, add.Unsqueeze(b, [2]) if column else b
    y = add.MatMul(*add.aligned((a, b), [max(rank, 2) for rank in ranks]))
    return add.Squeeze(y, [-2] * row + [-1] * column) if row or column else y


READERS: dict[str, Any] = {"Gemm": read_gemm, "MatMul": read_matmul, "Einsum": read_einsum}
WRITERS: dict[type, Any] = {
    ops.FullyConnected: write_fully_connected,
    ops.ChannelwiseFullyConnected: write_channelwise_fully_connected,
    ops.MatMul: write_matmul,
}
