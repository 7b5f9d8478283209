"""The pass that takes a mean before a 1 x 1 convolution, and not after it.

One mixes positions and the other channels, and both are linear, so either may come first. Pooling first, over
windows of 2 x 2, leaves a quarter of the multiplications.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from math import prod
from typing import Any

from ... import ops
from ...backend import Backend, Reference
from ...layers import Graph, Node, Tensor


def is_mean(node: Node) -> bool:
    return type(node.op) is ops.Pooling and node.op.mode != "max"


def pool_first(graph: Graph, kept: Collection[Tensor], backend_of: Callable[[Any], Backend]) -> Graph:
    readers = Counter([*[x for node in graph.nodes for x in node.inputs], *kept])
    makers = {y: node for node in graph.nodes for y in node.outputs}
    changed: dict[Node, Node] = {}
    for pooling in filter(is_mean, graph.nodes):
        (h,), (y,), backend = pooling.inputs, pooling.outputs, backend_of(pooling.backend)
        convolution = makers.get(h)
        rewrites = backend.fusion and not isinstance(backend, Reference)
        if rewrites and convolution and readers[h] == 1 and _commute(convolution, pooling):
            x, *weights = convolution.inputs
            pooled = replace(h, name=f"mean({x.name})", shape=(*x.shape[:2], *y.shape[2:]))
            changed[convolution] = replace(pooling, inputs=(x,), outputs=(pooled,))
            changed[pooling] = replace(convolution, inputs=(pooled, *weights), outputs=(y,))
    return replace(graph, nodes=[changed.get(node, node) for node in graph.nodes])


def _commute(convolution: Node, pooling: Node) -> bool:
    """Padding would count the bias less than once, and bfloat16 would round other numbers."""
    if type(convolution.op) is not ops.Convolution or convolution.precision:
        return False
    (x, kernel, *_), (h,), (y,) = convolution.inputs, pooling.inputs, pooling.outputs
    if convolution.backend != pooling.backend or not 0 < prod(y.shape) < prod(h.shape):
        return False
    window = convolution.op.window(x.shape, kernel.shape)
    pointwise = all(axis.kernel == axis.stride == 1 for axis in window)
    return pointwise and not any(axis.before or axis.after for axis in window + pooling.op.window(h.shape))
