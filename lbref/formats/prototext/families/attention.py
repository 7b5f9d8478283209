"""Attention. LBANN has no such layer, and builds it from matrix products and a softmax."""

from typing import Any

import numpy as np

from .... import layers, ops
from ....layers import Layer, Select
from .common import constant, expansion, fixed

#: The score of a hidden key. With -inf, a query that sees no key would give NaN.
HIDDEN = -1e30


def heads(x: Layer, count: int) -> Layer:
    """Dims (T, H d) as (H, T, d)."""
    return layers.Transpose(layers.Reshape(x, (fixed(x)[0], count, -1)), (1, 0, 2))


def rotated(x: Layer, start: int) -> Layer:
    _, steps, width = fixed(x)
    angles = np.tile(ops.Rotary(1, start).angles((1, steps, width)), 2)
    turned = layers.Concatenation(-x[..., width // 2 :], x[..., : width // 2], axis=2)
    return x * constant(np.cos(angles)) + turned * constant(np.sin(angles))


def attend(layer: Any, q: Layer, k: Layer, v: Layer, lengths: Any, bias: Any = None) -> Layer:
    q, k, v = (heads(x, layer.num_heads) for x in (q, k, v))
    (_, queries, width), keys = fixed(q), fixed(k)[1]
    start = keys - queries if layer.causal else 0
    q, k = (rotated(q, start), rotated(k, 0)) if layer.rotary else (q, k)
    scores = q @ layers.Transpose(k, (0, 2, 1)) * (width**-0.5 if layer.scale is None else layer.scale)
    scores = scores if bias is None else scores + bias
    limits: list[Layer] = [constant(np.tri(queries, keys, start))] if layer.causal else []
    limits += [] if lengths is None else [constant(np.arange(keys)) < lengths]
    limits += [] if bias is None else [bias > -np.inf]
    for visible in limits:
        scores = Select(visible, scores, HIDDEN)
    weights: Layer = layers.Softmax(scores, -1)
    for visible in limits[layer.causal and start >= 0 :]:  # those that can hide every key
        weights = Select(visible, weights, 0.0)
    weights = layers.Dropout(weights, 1 - layer.dropout) if layer.dropout else weights
    return layers.Reshape(layers.Transpose(weights @ v, (1, 0, 2)), (queries, -1))


@expansion
def write_multi_head_attention(layer: Any, x: Layer, memory: Layer | None, lengths: Layer | None) -> Layer:
    def project(role: str, source: Layer) -> Layer:
        own = {key.removeprefix(f"{role}_"): w for key, w in layer.weights.items() if key.startswith(role)}
        return layers.ChannelwiseFullyConnected(source, x.dims[1], layer.has_bias, weights=own)

    memory = x if memory is None else memory
    q, k, v = project("query", x), project("key", memory), project("value", memory)
    return project("output", attend(layer, q, k, v, lengths))


FIELDS: dict[str, Any] = {}
READERS: dict[str, Any] = {}
WRITERS: dict[type, Any] = {
    layers.MultiHeadAttention: write_multi_head_attention,
    layers.ScaledDotProductAttention: expansion(attend),
}
