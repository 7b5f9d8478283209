"""Matrix products, embeddings, scales and biases, and the GRU."""

from math import prod
from typing import Any

import numpy as np

from .... import layers
from ....layers import Layer
from ....ops.base import require
from ...contents import supported
from .common import (
    Native,
    Options,
    Out,
    expansion,
    fields,
    fixed,
    hinted,
    indices,
    like,
    plain_reader,
    plain_writer,
    wrapped,
)


def read_matmul(p: Any, options: Options, *factors: Layer) -> Layer:
    ranks = [len(x.dims) for x in factors]
    require(ranks in ([2, 2], [3, 3]), "it needs two parents, both with 2 dims or both with 3")
    swap, flags = (*range(ranks[0] - 2), ranks[0] - 1, ranks[0] - 2), (p.transpose_a, p.transpose_b)
    a, b = (layers.Transpose(x, swap) if flag else x for x, flag in zip(factors, flags))
    return layers.MatMul(a, b, **options)


def with_transposed_matrix(layer: Any) -> Layer:
    """A fully connected layer that has been given a matrix of shape (in, out), as in a tied autoencoder."""
    held = {k: layers.WeightsLayer(w.shape, weights={"values": w}) for k, w in layer.weights.items()}
    (x,), kept = layer.operands, layer.dims[: layer.op.kept_axes - 1]
    y = like(x, (*kept, layer.weights["matrix"].shape[0])) @ held["matrix"]
    return like(y + held["bias"] if "bias" in held else y, layer.dims)


def _padding(p: Any) -> int | None:
    """An index of no row stands for none."""
    return wrapped(p, "padding_idx", None) if 0 <= p.padding_idx.value < p.num_embeddings else None


def read_gru(p: Any, options: Options, x: Layer, hidden: Layer) -> Layer:
    count = wrapped(p, "num_layers", 1)
    require(
        hidden.dims == (count, p.hidden_size), f"the initial state must have dims {(count, p.hidden_size)}"
    )
    require(count <= 1024, f"num_layers={count} is too large")
    zeros = isinstance(hidden, layers.Constant) and hidden.value == 0
    return layers.GRU(x, p.hidden_size, count, initial_hidden=None if zeros else hidden, **options)


def write_fully_connected(out: Out, layer: Any, x: str) -> str:
    fields = {"num_neurons": prod(layer.neurons), "has_bias": bool(layer.has_bias)}
    y = out.add("fully_connected", x, **fields, transpose=out.transposed(layer) or None)
    return y if len(layer.dims) == 1 else out.add("reshape", y, dims=layer.dims or [1])


def write_channelwise_fully_connected(out: Out, layer: Any, x: str) -> str:
    fields = {"bias": {"value": bool(layer.has_bias)}, "transpose": {"value": out.transposed(layer)}}
    return out.add("channelwise_fully_connected", x, output_channel_dims=layer.neurons, **fields)


def write_embedding(out: Out, layer: Any, x: str) -> str:
    (rows, width), padding = layer.weights["embeddings"].shape, layer.op.padding_idx
    padding = None if padding is None else {"value": padding}
    y = out.add("embedding", x, num_embeddings=rows, embedding_dim=width, padding_idx=padding)
    return y if layer.operands[0].dims else out.add("reshape", y, dims=[width])


@expansion
def write_matmul(layer: Any, a: Any, b: Any) -> Layer:
    """LBANN multiplies two matrices, or two stacks of them of one height."""
    if len(a.dims) == len(b.dims) in (2, 3) and a.dims[:-2] == b.dims[:-2]:
        return Native("matmul", layer.dims, a, b)
    a, b = like(a, (1, *fixed(a))[-max(len(a.dims), 2) :]), like(b, (*fixed(b), 1)[: max(len(b.dims), 2)])
    stack = np.broadcast_shapes(a.dims[:-2], b.dims[:-2])
    a, b = (x if x.dims[:-2] == stack else layers.Tessellate(x, stack + x.dims[-2:]) for x in (a, b))
    a, b = (like(x, (prod(stack), *x.dims[-2:])) for x in (a, b))
    return like(a @ b, layer.dims)


def write_gru(out: Out, layer: Any, x: str, hidden: str | None, lengths: str | None, _: None) -> str:
    lacking = {"lengths": lengths, "linear_before_reset=False": not layer.linear_before_reset}
    lacking |= {name: getattr(layer, name) for name in ("bidirectional", "reverse", "dropout")}
    supported(not any(lacking.values()), f"LBANN's GRU has no {' or '.join(filter(lacking.get, lacking))}")
    hidden = hidden or out.add("constant", num_neurons=[layer.num_layers, layer.hidden_size])
    return out.add("gru", x, hidden, hidden_size=layer.hidden_size, num_layers={"value": layer.num_layers})


FIELDS: dict[str, Any] = {
    "fully_connected": {"num_neurons": "int64", **fields("bool", "has_bias transpose")},
    "channelwise_fully_connected": {
        "output_channel_dims": ["uint64"],
        **fields({"value": "bool"}, "bias transpose"),
    },
    "matmul": fields("bool", "transpose_a transpose_b"),
    "embedding": {**fields("int64", "num_embeddings embedding_dim"), "padding_idx": {"value": "int64"}},
    "gru": {"hidden_size": "uint64", "num_layers": {"value": "uint64"}},
}
READERS: dict[str, Any] = {
    "fully_connected": lambda p, options, x: layers.FullyConnected(
        x, hinted(p.num_neurons, options), p.has_bias, **options
    ),
    "channelwise_fully_connected": lambda p, options, x: layers.ChannelwiseFullyConnected(
        x, tuple(p.output_channel_dims), wrapped(p, "bias", True), **options
    ),
    "matmul": read_matmul,
    "embedding": lambda p, options, x: layers.Embedding(
        indices(x), p.num_embeddings, p.embedding_dim, _padding(p), "zero", **options
    ),
    "entrywise_scale_bias": plain_reader(layers.EntrywiseScaleBias),
    "channelwise_scale_bias": plain_reader(layers.ChannelwiseScaleBias),
    "gru": read_gru,
}
WRITERS: dict[type, Any] = {
    layers.FullyConnected: write_fully_connected,
    layers.ChannelwiseFullyConnected: write_channelwise_fully_connected,
    layers.MatMul: write_matmul,
    layers.Embedding: write_embedding,
    layers.EntrywiseScaleBias: plain_writer("entrywise_scale_bias"),
    layers.ChannelwiseScaleBias: plain_writer("channelwise_scale_bias"),
    layers.GRU: write_gru,
}
