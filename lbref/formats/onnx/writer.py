"""A network's outputs, and all that they depend on, as an ONNX model."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ... import ops
from ...layers import Apply, Input, Layer, Network, Part, ancestry
from ...layers.graph import blame
from ...ops import Array
from ...ops.base import as_tuple, require
from ..contents import supported
from ..records import LAYERS
from .builder import Builder, pruned
from .description import describe
from .operators import WRITERS
from .reader import read

# Fixed, because runtimes refuse whatever is newer than they are. 22 is the first with our ``ceil_mode``.
OPSET, IR_VERSION = 22, 10
#: The classes of layer that are written. An ``Apply`` is too, if its op is one that has a writer.
WRITTEN = {Input} | {
    kind for name, kind in LAYERS.items() if {kind, getattr(ops, name, None)} & WRITERS.keys()
}


def write(
    network: Network, weights: Mapping[str, Array], dtype: np.dtype, frozen: Collection[str] = ()
) -> onnx.ModelProto:
    supported(
        not network.int8,
        f"{', '.join(network.int8)}: ONNX has no int8 LSTM. Export the model before quantize",
    )
    add, needed = Builder(network, weights, dtype), ancestry(network.outputs)
    add.inputs = [layer for layer in needed if isinstance(layer, Input)]
    require(add.inputs, "the outputs depend on no input, so nothing would tell ONNX the batch size")
    results: dict[Layer, tuple[str, ...]] = {}
    for layer in dict.fromkeys([*add.inputs, *needed]):
        add.layer, add.name, start = layer, network.names[layer], len(add.nodes)
        if isinstance(layer, Input):
            add.tensors[layer] = _move_axis(add, add.name, layer.batch_axis, 0)
            continue
        with blame(add.name):
            results[layer] = (
                (results[layer.operands[0]][layer.index],) if isinstance(layer, Part) else _nodes(add)
            )
        y = results[layer][0]
        named = _rename(add, _move_axis(add, y, 0, layer.batch_axis), start)
        add.tensors[layer] = y if layer.batch_axis else named
    outputs = [_declare(add, layer) for layer in dict.fromkeys(network.outputs)]
    nodes, used = pruned(add.nodes, {output.name for output in outputs})
    arrays = {name: array for name, array in add.initializers.items() if name in used}
    require(
        sum(a.nbytes for a in arrays.values()) < onnx.checker.MAXIMUM_PROTOBUF, "ONNX holds at most 2 GiB"
    )
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "lbref", [_declare(add, x) for x in add.inputs], outputs, initializers)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, producer_name="lbref", ir_version=IR_VERSION, opset_imports=opsets)
    if not describe(model, network, add.stored, frozen):
        with blame("the file could not be imported again"):
            read(model)
    return model


def _nodes(add: Builder) -> tuple[str, ...]:
    layer = add.layer
    op: Any = getattr(layer, "op", None)
    writer: Any = WRITERS.get(type(op)) or WRITERS.get(type(layer))
    # A layer's writer knows its weights by their keys, which an Apply chooses freely.
    known = writer is not None and not (isinstance(layer, Apply) and layer.weights)
    known &= type(layer).lower.__module__.startswith(Layer.__module__.rpartition(".")[0])
    supported(known, f"ONNX has no operator for {type(op if isinstance(layer, Apply) else layer).__name__}")
    parents = [None if parent is None else add.tensors[parent] for parent in layer.operands]
    for position, parent in enumerate(layer.operands):
        if parent is not None and parent.integer and not add.is_exact(position):
            parents[position] = add.Cast(parents[position], to=add.real)
    return as_tuple(writer(add, *parents))


def _move_axis(add: Builder, x: str, source: int, target: int) -> str:
    order = [axis for axis in range(len(add.layer.dims) + 1) if axis != source]
    return x if source == target else add.Transpose(x, perm=[*order[:target], source, *order[target:]])


def _rename(add: Builder, y: str, start: int) -> str:
    """Give the layer's own name to its output ``y``. Its nodes begin at ``start``."""
    if not any(node.output[0] == y for node in add.nodes[start:]):
        y = add.Identity(y)
    for node in add.nodes[start:]:
        if node.output[0] == y:
            node.output[0] = node.name = add.name
    return add.name


def _declare(add: Builder, layer: Layer) -> onnx.ValueInfoProto:
    name = add.network.names[layer]
    shape = [f"{name}_dim{axis}" if size is None else size for axis, size in enumerate(layer.dims)]
    shape.insert(layer.batch_axis, "batch")
    return helper.make_tensor_value_info(name, add.type_of(layer), shape)
