"""Layers that combine the entries of a sample, or the samples of a batch."""

from math import prod
from typing import Any

import numpy as np

from .... import layers
from ....layers import Layer, Reduction, Weight
from ....ops.base import require
from ...contents import supported
from .common import (
    Native,
    Options,
    alike,
    along,
    constant,
    expansion,
    fields,
    fixed,
    flat,
    like,
    plain_reader,
    plain_writer,
)

MODES = {"": "sum", "add": "sum", "mul": "product", "maximum": "max", "minimum": "min"}


def total(x: Layer, mode: str = "sum") -> Layer:
    return like(Reduction(x, mode), (1,))


def read_reduction(p: Any, options: Options, x: Layer) -> Layer:
    modes = {"": "sum", "sum": "sum", "mean": "mean", "average": "mean"}
    require(p.mode in modes, f'mode must be "sum" or "mean", got {p.mode!r}')
    return total(x, modes[p.mode])


def read_multidim_reduction(p: Any, options: Options, x: Layer) -> Layer:
    y = Reduction(x, MODES.get(p.mode, p.mode), tuple(p.axes)) if p.axes else x
    return like(y, y.dims or (1,))


def read_channelwise_mean(p: Any, options: Options, x: Layer) -> Layer:
    return Reduction(x, "mean", tuple(range(1, len(x.dims)))) if len(x.dims) > 1 else x


def covariance(p: Any, *parents: Layer) -> Layer:
    """Of two parents, or of one with itself."""
    centred, count = [x - Reduction(x, "mean") for x in alike(*parents)], prod(fixed(parents[0]))
    require(p.biased or count > 1, "an unbiased estimate needs two or more entries")
    return total(centred[0] * centred[-1]) / (count if p.biased else count - 1)


def row_norms(matrix: Weight, fortran: bool) -> Layer:
    """The length of each row of LBANN's matrix, which is ours or its transpose. Zeros get no gradient."""
    values = layers.WeightsLayer(matrix.shape, weights={"values": matrix})
    squares = Reduction(layers.Square(values), axes=int(fortran))
    return layers.Select(squares, layers.Sqrt(layers.Select(squares, squares, 1.0)), 0.0)


def index_reader(kind: Any) -> Any:
    return lambda p, options, x: like(layers.Cast(kind(x, None), "float32"), (1,))


@expansion
def write_reduction(layer: Any, x: Layer) -> Layer:
    mode, rank = layer.op.mode, len(x.dims)
    axes = sorted(axis % rank for axis in (range(rank) if layer.op.axes is None else layer.op.axes))
    if len(axes) == rank and mode in ("sum", "mean"):
        return like(Native("reduction", (), x, mode=mode), layer.dims)
    if mode == "mean" and axes == list(range(1, rank)):
        return like(Native("channelwise_mean", x.dims[:1], x), layer.dims)
    if mode == "mean":
        return Reduction(x, "sum", axes, layer.op.keepdims) * (1 / prod(fixed(x)[axis] for axis in axes))
    left = tuple(size for axis, size in enumerate(x.dims) if axis not in axes)
    return like(Native("multidim_reduction", left, x, axes=axes, mode=mode), layer.dims)


@expansion
def write_cumulative_sum(layer: Any, x: Layer) -> Layer:
    terms = np.tri(fixed(x)[layer.op.axis], k=-layer.op.exclusive)
    return along(x, layer.op.axis, lambda rows: constant(terms.T if layer.op.reverse else terms) @ rows)


@expansion
def write_rank(layer: Any, x: Layer) -> Layer:
    supported(layer.axis is None or len(x.dims) == 1, "LBANN ranks the entries of the whole sample")
    if isinstance(layer, layers.InTopK):
        return Native("in_top_k", x.dims, x, k=layer.k)
    return like(Native(layer.kind, (), flat(x)), layer.dims)


FIELDS: dict[str, Any] = {
    "reduction": {"mode": "string"},
    "multidim_reduction": {"axes": ["uint32"], "mode": "string"},
    **fields({"biased": "bool"}, "variance covariance"),
    "in_top_k": {"k": "int64"},
}
READERS: dict[str, Any] = {
    "reduction": read_reduction,
    "multidim_reduction": read_multidim_reduction,
    "channelwise_mean": read_channelwise_mean,
    "l1_norm": lambda p, options, x: total(abs(x)),
    "l2_norm2": lambda p, options, x: total(layers.Square(x)),
    "variance": lambda p, options, x: covariance(p, x),
    "covariance": lambda p, options, a, b: covariance(p, a, b),
    "argmax": index_reader(layers.Argmax),
    "argmin": index_reader(layers.Argmin),
    "in_top_k": lambda p, options, x: layers.InTopK(x, min(p.k, prod(fixed(x))), None, **options),
    "batchwise_reduce_sum": plain_reader(layers.BatchwiseReduceSum),
    "mini_batch_size": lambda p, options: like(layers.MiniBatchSize(), (1,)),
    "mini_batch_index": lambda p, options: like(layers.Cast(layers.MiniBatchIndex(), "float32"), (1,)),
}
WRITERS: dict[type, Any] = {
    Reduction: write_reduction,
    layers.CumulativeSum: write_cumulative_sum,
    **dict.fromkeys((layers.Argmax, layers.Argmin, layers.InTopK), write_rank),
    layers.BatchwiseReduceSum: plain_writer("batchwise_reduce_sum"),
    layers.MiniBatchSize: plain_writer("mini_batch_size"),
    layers.MiniBatchIndex: plain_writer("mini_batch_index"),
}
