"""Attention. ONNX has an operator for it only from opset 23 on, and otherwise it is spelled out."""

from math import inf, prod
from typing import Any

import numpy as np

from .... import layers, ops
from ....layers import Layer
from ...contents import supported
from ..builder import Builder
from ..combining import aligned, entrywise
from ..moves import reshape, transpose
from ..node import Node
from ..patterns import match, number_in
from ..views import View, positions

SOFTMAX = "softmax", layers.Softmax, "scores"
#: PyTorch gives zeros to a query that sees no key, as our layer does.
GUARDED = [SOFTMAX, (layers.Select, (layers.IsNaN, SOFTMAX), 0, SOFTMAX)]
PROBABILITIES = [GUARDED, ("dropout", layers.Dropout, GUARDED)]


def as_attention(p: Layer, v: Layer) -> Layer | None:
    """If p is softmax(scale * q k^T + bias), p v as one layer, which never stores p."""
    found = match(PROBABILITIES, p)
    if not found or len(p.dims) < 2 or found["softmax"].op.axis != len(p.dims) - 1:
        return None
    scores, bias = _unbiased(found["scores"])
    scores, scale = _unscaled(scores)
    if not isinstance(scores, layers.MatMul) or scores.dims != p.dims:
        return None
    (q, first), (k, second) = map(_unscaled, scores.operands)
    heads: Any = p.dims[:-2]
    fits = {x.dims[:-2] for x in (q, k, v)} == {heads} and min(len(x.dims) for x in (q, k, v)) > 1
    if not fits or None in (*heads, q.dims[-1], v.dims[-1]):
        return None
    if bias is not None:
        if prod(bias.dims[:-2]) not in (1, prod(heads)):  # as with Swin's windows: it would have to be copied
            return None
        bias = reshape(bias, (prod(bias.dims[:-2]), *bias.dims[-2:])) if len(bias.dims) > 3 else bias
    last = len(heads)
    dropout = 1 - found["dropout"].keep_prob if "dropout" in found else 0
    q, k, v = _merged(q), _merged(transpose(k, [*range(last), last + 1, last])), _merged(values := v)
    y = layers.ScaledDotProductAttention(
        q, k, v, prod(heads), bias=bias, scale=scale * first * second, dropout=dropout
    )
    return transpose(reshape(y, (p.dims[-2], *heads, values.dims[-1])), [*range(1, last + 1), 0, last + 1])


def _unbiased(scores: Layer) -> tuple[Layer, Any]:
    for a, b in (scores.operands, scores.operands[::-1]) if isinstance(scores, layers.Add) else ():
        if isinstance(_unscaled(a)[0], layers.MatMul):
            return a, b
    if found := match((layers.Select, "hidden", -inf, "scores"), scores):
        return found["scores"], layers.Select(found["hidden"], -inf, 0.0)
    return scores, None


def _unscaled(x: Layer) -> tuple[Layer, float]:
    for a, b in (x.operands, x.operands[::-1]) if isinstance(x, layers.Multiply) else ():
        if factor := number_in(b):
            return a, factor
    if isinstance(x, layers.Divide) and (divisor := number_in(x.operands[1])):
        return x.operands[0], 1 / divisor
    return x, 1.0


def _merged(x: Any) -> Layer:
    """(*heads, T, d) as (T, H d), which is where most exporters started from."""
    last = len(x.dims) - 2
    return reshape(transpose(x, [last, *range(last), last + 1]), (x.dims[-2], prod(x.dims[:-2]) * x.dims[-1]))


def read_attention(node: Node) -> View:
    """The operator's mask, unlike ours, takes the first query and the first key to be the same step."""
    node.choice("softcap", 0)
    node.ignore("softmax_precision", "qk_matmul_output_mode")
    supported(not any(x is not None for x in node.inputs[4:]), "its inputs for a cache are not supported")
    q, k, v = given = node.views(0, 1, 2)
    counts = [node.attribute(f"{name}_num_heads") for name in ("q", "kv", "kv")]
    if q.ndim == 3:
        q, k, v = (x.reshaped([*x.shape[:2], n, x.shape[2] // n]).moved(2, 1) for x, n in zip(given, counts))
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    # Groups of queries may share their keys and values.
    k, v = (
        x.unsqueezed(2).broadcast([heads // x.shape[1], 1, 1]).reshaped([batch, heads, *x.shape[2:]])
        for x in (k, v)
    )
    biases = []
    if node.input(3) is not None:
        mask = node.views(0, 3)[1] if given[0].ndim == 4 else _mask_beside(node, q)
        supported(
            mask.shape[-1] == keys or None in (mask.layer.dims[-1], k.layer.dims[-2]),
            "its mask is shorter than its keys",
        )
        biases.append(entrywise(layers.Select, mask, 0.0, -inf) if node.is_boolean(3) else mask)
    if node.attribute("is_causal", 0):
        later = entrywise(layers.Greater, positions(keys, [k]), positions(queries, [q]).unsqueezed(1))
        biases.append(entrywise(layers.Select, later, -inf, 0.0))
    bias = entrywise(layers.Add, *biases) if len(biases) == 2 else next(iter(biases), None)
    query, key, value = (_merged(x.expect(0)) for x in (q, k, v))
    y = layers.ScaledDotProductAttention(
        query, key, value, heads, bias=bias and aligned(q, bias)[1].layer, scale=node.attribute("scale")
    )
    merged = View(y, (batch, queries, y.dims[1]))
    return merged if given[0].ndim == 3 else merged.reshaped([batch, queries, heads, v.shape[3]]).moved(2, 1)


def _mask_beside(node: Node, q: View) -> View:
    node.inputs[0] = q
    return node.views(0, 3)[1]


def write_multi_head_attention(add: Builder, x: str, memory: str | None, lengths: str | None) -> str:
    def project(role: str, x: str) -> str:
        y = add.MatMul(x, add.Transpose(add.weight(f"{role}_matrix")))
        return add.Add(y, add.weight(f"{role}_bias")) if add.layer.has_bias else y

    q, k, v = project("query", x), project("key", memory or x), project("value", memory or x)
    return project("output", write_attention(add, q, k, v, lengths))


def write_attention(
    add: Builder, q: str, k: str, v: str, lengths: str | None, bias: str | None = None
) -> str:
    layer, heads = add.layer, add.layer.num_heads
    width = layer.operands[0].dims[1] // heads
    queries, keys, masks = add.positions(q, 1), add.positions(k, 1), []
    if layer.causal:  # the last query and the last key are the same step
        queries = add.Add(queries, add.Sub(add.size(k, 1), add.size(q, 1)))
        masks.append(add.LessOrEqual(keys, add.Unsqueeze(queries, [1])))
    if lengths:
        valid = add.within(lengths, k)
        masks.append(add.Unsqueeze(valid, [1, 2]))
        v = add.Where(add.Unsqueeze(valid, [2]), v, 0.0)  # padding may hold anything
    q, k, v = (add.Transpose(add.Reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3]) for x in (q, k, v))
    if layer.rotary:
        q, k = _rotated(add, q, queries, width), _rotated(add, k, keys, width)
    scores = add.Mul(
        add.MatMul(q, add.Transpose(k, perm=[0, 1, 3, 2])),
        width**-0.5 if layer.scale is None else layer.scale,
    )
    if bias:
        bias = add.aligned([bias, q], [len(layer.operands[4].dims), 3])[0]
        scores = add.Add(scores, bias)
        masks.append(add.Not(add.Equal(bias, -inf)))
    for seen in masks:
        scores = add.Where(seen, scores, -inf)
    p = add.Softmax(scores, axis=-1)
    for seen in masks:  # a query that sees no key gives 0
        p = add.Where(seen, p, 0.0)
    p = add.Dropout(p, layer.dropout) if layer.dropout else p
    return add.Reshape(add.Transpose(add.MatMul(p, v), perm=[0, 2, 1, 3]), [0, 0, -1])


def _rotated(add: Builder, x: str, steps: str, width: int) -> str:
    rates = ops.Rotary().base ** (-np.arange(width // 2) / (width // 2))
    angles = add.Mul(add.Cast(add.Unsqueeze(steps, [1]), to=add.real), rates)
    cos, sin, (a, b) = add.Cos(angles), add.Sin(angles), add.node("Split", 2, x, axis=-1, num_outputs=2)
    first, second = add.Sub(add.Mul(a, cos), add.Mul(b, sin)), add.Add(add.Mul(a, sin), add.Mul(b, cos))
    return add.Concat(first, second, axis=-1)


READERS: dict[str, Any] = {"Attention": read_attention}
WRITERS: dict[type, Any] = {
    layers.MultiHeadAttention: write_multi_head_attention,
    layers.ScaledDotProductAttention: write_attention,
}
