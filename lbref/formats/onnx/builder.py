"""An ONNX graph under construction."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...layers import Layer, Network
from ...ops import Array
from ...ops.base import array_axis
from ..contents import Names


class Builder:
    """Tensors are known by their names. ``add.Relu(x)`` appends a node and returns its output's name.

    A node's input may also be None (absent), a float (a constant in the graph's dtype), or integers.
    """

    #: The layer that is being written, and its name.
    layer: Any
    name: str

    def __init__(self, network: Network, weights: Mapping[str, Array], dtype: np.dtype) -> None:
        self.network, self.weights, self.dtype = network, weights, dtype
        self.real, self.integer = helper.np_dtype_to_tensor_dtype(dtype), onnx.TensorProto.INT64
        self.names = Names(network.layers)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, Array] = {}
        self.stored: dict[str, str] = {}
        #: Each layer's output, with the batch first.
        self.tensors: dict[Layer, str] = {}
        self.inputs: list[Layer] = []

    def __getattr__(self, operator: str) -> Any:
        return lambda *inputs, **attributes: self.node(operator, 1, *inputs, **attributes)[0]

    def node(self, operator: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """Append a node with ``count`` outputs."""
        given = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in inputs]
        while given and not given[-1]:
            given.pop()
        outputs = [self.names.fresh(f"{self.name}/{operator}") for _ in range(count)]
        self.nodes.append(helper.make_node(operator, given, outputs, outputs[0], **attributes))
        return outputs

    def constant(self, value: Any, name: str | None = None) -> str:
        value = np.asarray(value)
        name = self.names.fresh(name or f"{self.name}/constant")
        self.initializers[name] = value.astype(
            self.dtype if value.dtype.kind == "f" else np.int64, copy=False
        )
        return name

    @property
    def rank(self) -> int:
        """That of the layer's first input."""
        return len(self.layer.operands[0].dims) + 1

    @property
    def axis(self) -> int:
        return array_axis(self.layer.op.axis or 0, self.rank)

    def type_of(self, layer: Layer) -> int:
        return self.integer if layer.integer else self.real

    def is_exact(self, position: int) -> bool:
        """Whether the layer takes that operand as integers. Otherwise it is given real numbers."""
        layer, op = self.layer, getattr(self.layer, "op", None)
        roles = [*layer.arguments()[0], *[""] * len(layer.operands)]
        named = roles[position] in ("lengths", "indices")
        named |= op is not None and op.input_names(position + 1)[-1] in (op.integer_inputs or ())
        return layer.operands[position].integer and (layer.integer or named)

    def number(self, value: float) -> str:
        """A constant of the layer's type."""
        return self.constant(int(value) if self.layer.integer else float(value))

    def test(self, x: Any) -> str:
        return self.Cast(x, to=onnx.TensorProto.BOOL)

    def truth(self, condition: str) -> str:
        """As 1 or 0, of the layer's type."""
        return self.Cast(condition, to=self.type_of(self.layer))

    def weight(self, own: str) -> str | None:
        """One of the layer's weights, stored once however many layers share it. None if it has none such."""
        if own not in self.layer.weights:
            return None
        key = self.network.keys[self.layer.weights[own]]
        if key not in self.stored:
            self.stored[key] = self.constant(self.weights[key], key)
        return self.stored[key]

    def aligned(self, tensors: Sequence[str], ranks: Sequence[int]) -> list[str]:
        """With new axes after the batch, which takes no part in a layer's broadcasting."""
        missing = [range(1, 1 + max(ranks) - rank) for rank in ranks]
        return [self.Unsqueeze(x, axes) if axes else x for x, axes in zip(tensors, missing)]

    def size(self, x: str, axis: int) -> str:
        return self.Shape(x, start=axis, end=axis + 1)

    def shape_with(self, x: str, axis: int, sizes: Any) -> str:
        """That of ``x``, with other ``sizes`` in place of one axis."""
        return self.Concat(self.Shape(x, end=axis), sizes, self.Shape(x, start=axis + 1), axis=0)

    def sized(self, dims: Sequence[int | None], x: str, layer: Layer) -> str:
        """``dims`` as a tensor. Each None is the next free dim of ``layer``, whose output is ``x``."""
        free = (axis for axis, size in enumerate(layer.dims, 1) if size is None)
        return self.Concat(*[self.size(x, next(free)) if n is None else [n] for n in dims], axis=0)

    def positions(self, x: str, axis: int) -> str:
        return self.Range(0, self.Squeeze(self.size(x, axis)), 1)

    @property
    def batch(self) -> str:
        """A tensor whose first axis is the batch."""
        return self.tensors[self.inputs[0]]

    def for_each_sample(self, value: Any, dims: Any) -> str:
        """``value`` broadcast to (N, *dims)."""
        return self.Expand(value, self.Concat(self.size(self.batch, 0), np.array(dims, int), axis=0))

    def within(self, lengths: str, x: str) -> str:
        """(N, T): which steps of the batch-first sequences ``x`` are not padding."""
        return self.Less(self.positions(x, 1), self.Unsqueeze(lengths, [1]))


def pruned(nodes: Sequence[onnx.NodeProto], used: set[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that lead to the ``used`` tensors, and all that those read."""
    kept = []
    for node in reversed(nodes):
        if used.intersection(node.output):
            kept.append(node)
            for reader in (node, *[inner for attribute in node.attribute for inner in attribute.g.node]):
                used.update(filter(None, reader.input))
    return kept[::-1], used
