"""An ONNX model as layers: its inputs, their batch axes, its outputs and the layers' names."""

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import helper

from ... import layers
from ...layers import Layer, Network, UnknownName
from ...ops.base import require
from ..contents import MAX_SIZE, Contents, Names, reading, supported
from ..disk import PathLike, read_at_most
from .builder import pruned
from .description import described
from .evaluation import Refusal, refusals
from .node import Scope
from .origins import Exporter
from .parameters import Parameters, plain
from .sizes import BATCH, Pinned, symbol
from .views import BatchAxisError, View, dims_of

OLDEST_OPSET = 7  # before it, broadcasting had other rules


def read(
    source: PathLike | onnx.ModelProto,
    input_dims: Mapping[str, Any] | None = None,
    batch_axes: Mapping[str, int] | None = None,
    trainable: Collection[str] | None = None,
    exported_for_training: bool = False,
) -> Contents:
    model, folder = (
        (source, None) if isinstance(source, onnx.ModelProto) else (_parse(source), Path(source).parent)
    )
    if model.functions:
        with reading("its functions"):
            model = onnx.inliner.inline_local_functions(model)
    graph, input_dims, batch_axes = model.graph, input_dims or {}, batch_axes or {}
    parameters = Parameters(Exporter(model), [trainable] if isinstance(trainable, str) else trainable)
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.input, *graph.output)}
    double = any(types[x.name] == onnx.TensorProto.DOUBLE for x in (*graph.input, *graph.output))
    dtype = "float64" if double else "float32"
    constants = Scope(_opset(model), folder, parameters, dtype, types, exported_for_training)
    stored = {tensor.name for tensor in graph.initializer}
    inputs = {x.name: x for x in graph.input if x.name not in stored}
    for name in {*input_dims, *batch_axes} - inputs.keys():
        raise UnknownName.among("input", name, inputs)
    tensors = stored | {name for node in graph.node for name in node.output}
    for name in set(parameters.chosen or ()) - tensors:
        raise UnknownName.among("initializer", name, stored)
    if not batch_axes and (contents := described(model, constants, input_dims)):
        return contents
    nodes, used = pruned(graph.node, {output.name for output in graph.output})
    nodes = _load_constants(graph, nodes, constants)

    def attempt(batch: int | None, axes: dict[str, int], pinned: dict[str, int], thorough: bool) -> Any:
        """The scope after the nodes, and what they refused: everything if ``thorough``, or else the first."""
        scope = replace(constants, batch=batch, values=dict(constants.values), recipes={}, names={})
        parameters.uses, free = [], (f"free{number}" for number in itertools.count(1))
        sizes = (pinned.get(name) or symbol(name) for name in free)
        refused = [x for name in inputs for x in _input(scope, inputs[name], axes[name], input_dims, sizes)]
        for refusal in refusals(nodes, used, scope):
            error = refusal.error
            if isinstance(error, Pinned) and re.fullmatch(r"free\d+", error.name) and error.value > 0:
                return attempt(batch, axes, pinned | {error.name: error.value}, thorough)
            refused.append(refusal)
            if not thorough:
                break
        return scope, refused or _unfit_outputs(graph, scope.values)

    failures = []
    for batch, axes in _batch_guesses(inputs, nodes, batch_axes):
        scope, refused = attempt(batch, axes, {}, thorough=False)
        if not refused:
            outputs = _outputs(graph, scope.values)
            _name(outputs, scope)
            parameters.warn_of_guesses()
            return Contents(Network(outputs, dtype=dtype))
        failures.append(((len(scope.values), not isinstance(refused[0].error, BatchAxisError)), batch, axes))
    _, batch, axes = max(failures, key=lambda failure: failure[0])  # the guess that got furthest
    raise _summary(attempt(batch, axes, {}, thorough=True)[1], axes)


def _summary(refused: list[Refusal], axes: Mapping[str, int]) -> Exception:
    """One error for all that is unsupported, in which the nodes that have the same reason share a line."""
    if not isinstance(refused[0].error, NotImplementedError):
        return refused[0].error
    parts = defaultdict(list)
    for part, error in refused:
        if isinstance(error, NotImplementedError):
            parts[str(error).removeprefix(f"{part}: ")].append(part)
    lines = [
        f"{part}{f' and {len(more)} more' if more else ''}: {why}" for why, (part, *more) in parts.items()
    ]
    text = "\n- ".join([f"{len(lines)} things are not supported:", *lines]) if lines[1:] else lines[0]
    if any(isinstance(error, BatchAxisError) for _, error in refused):
        text += f"\nThe inputs were taken to have batch_axes={dict(axes)}"
    return NotImplementedError(text)


def _load_constants(
    graph: onnx.GraphProto, nodes: list[onnx.NodeProto], scope: Scope
) -> list[onnx.NodeProto]:
    """Put the initializers into ``scope``, and return the nodes that do more than name one."""
    supported(not graph.sparse_initializer, "sparse initializers are not supported")
    for tensor in graph.initializer:
        with reading(f"initializer {tensor.name!r}"):
            scope.values[tensor.name] = scope.initializer(tensor)
    exporter, others = scope.parameters.exporter, []
    for node in nodes:
        if exporter.names_a_copy(node) and node.input[0] in scope.values:
            origin, values = exporter.origin(node.output[0]), plain(scope.values[node.input[0]])
            scope.values[origin.name] = scope.parameters.register(origin, values)
        else:
            others.append(node)
    return others


def _parse(path: PathLike) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(read_at_most(onnx.checker.MAXIMUM_PROTOBUF, path))
    except DecodeError:
        raise ValueError("not an ONNX model, or a truncated or corrupt one") from None


def _opset(model: onnx.ModelProto) -> int:
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)
    if opset is None or not model.graph.output:
        raise ValueError("not an ONNX model, or a truncated one: it lacks an opset or outputs")
    newest = onnx.defs.onnx_opset_version()
    supported(
        model.ir_version <= onnx.IR_VERSION, f"IR version {model.ir_version} is newer than {onnx.IR_VERSION}"
    )
    supported(opset <= newest, f"opset version {opset} is newer than {newest}, the last that onnx knows here")
    supported(opset >= OLDEST_OPSET, f"opset version {opset} is older than {OLDEST_OPSET}")
    return opset


def _sizes(declared: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in declared.type.tensor_type.shape.dim]


def _batch_guesses(
    inputs: Mapping[str, onnx.ValueInfoProto], nodes: list[onnx.NodeProto], given: Mapping[str, int]
) -> Iterator[tuple[int | None, dict[str, int]]]:
    """ONNX does not say which axis is the batch. These are the likely choices, each with its batch size."""
    # Only sequences and their states come time-major. PyTorch unrolls some recurrent layers into MatMul.
    sequences = any(node.op_type in ("GRU", "LSTM", "RNN", "MatMul") for node in nodes)
    choices = []
    for name, declared in inputs.items():
        dims = declared.type.tensor_type.shape.dim
        supported(dims, f"input {name!r} must be a tensor with a declared batch axis")
        require(given.get(name, 0) in range(len(dims)), f"input {name!r} has no axis {given.get(name)}")
        named = [axis for axis, dim in enumerate(dims) if "batch" in str(dim.dim_param).lower()]
        likely = dict.fromkeys([*named, *range(min(len(dims), 1 + sequences))])
        choices.append([given[name]] if name in given else list(likely))
    agreed = False
    for axes in itertools.islice(itertools.product(*choices), 1024):
        sizes = {_sizes(declared)[axis] for declared, axis in zip(inputs.values(), axes)} - {None}
        if len(sizes) < 2:
            agreed = True
            yield min(sizes, default=None), dict(zip(inputs, axes))  # type: ignore[type-var]
    shapes = {name: _sizes(declared) for name, declared in inputs.items()}
    supported(agreed, f"the inputs {shapes} have no batch axis in common: weights must be initializers")


def _input(
    scope: Scope,
    declared: onnx.ValueInfoProto,
    batch_axis: int,
    given: Mapping[str, Any],
    free: Iterator[Any],
) -> Iterator[Refusal]:
    """Put an input into ``scope``. Each free axis gets a size of its own, since files misname them."""
    with reading(part := f"input {declared.name!r}"):
        dtype = helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
        if not re.fullmatch(r"bool|u?int(8|\d\d)|float\d\d", dtype.name):
            yield Refusal(part, NotImplementedError(f"its type {dtype} is not supported"))
            dtype = np.dtype(float)
        scope.narrow |= dtype.kind == "u" or dtype.name in ("int8", "int16")
        own = [size for axis, size in enumerate(_sizes(declared)) if axis != batch_axis]
        dims = own if given.get(declared.name) is None else list(given[declared.name])
        require(len(dims) == len(own), f"input_dims must give {len(own)} dims, without the batch, got {dims}")
        sizes = [next(free) if size is None else operator.index(size) for size in dims]
        require(all((size or 0) <= MAX_SIZE for size in dims_of(sizes)), f"its dims {sizes} are too large")
        layer = layers.Input(dims_of(sizes), dtype, batch_axis, name=declared.name)
        scope.values[declared.name] = View(layer, (*sizes[:batch_axis], BATCH, *sizes[batch_axis:]))


def _unfit_outputs(graph: onnx.GraphProto, values: Mapping[str, Any]) -> list[Refusal]:
    refused = []
    for output in graph.output:
        require(output.name in values, f"no node gives the output {output.name!r}")
        if BATCH not in (shape := values[output.name].shape):
            why = f"its shape {shape} has no axis for just the samples"
            refused.append(Refusal(f"output {output.name!r}", BatchAxisError(why)))
    return refused


def _outputs(graph: onnx.GraphProto, values: Mapping[str, Any]) -> list[Layer]:
    outputs = []
    for name in dict.fromkeys(output.name for output in graph.output):
        layer, batch_axis = values[name].layer, values[name].batch_axis
        if layer.name != name:
            if batch_axis or layer.name or layer.parts or isinstance(layer, layers.Part):
                layer = layers.Identity(layer, batch_axis)
            layer.name = name
        outputs.append(layer)
    return outputs


def _name(outputs: list[Layer], scope: Scope) -> None:
    """A layer is named after the first tensor that it holds. The model numbers the others."""
    alive = dict.fromkeys(layers.ancestry(outputs))
    names = Names(layer.name for layer in alive if layer.name)
    held = [(x.layer, tensor) for tensor, x in scope.values.items() if isinstance(x, View) and tensor]
    for layer, tensor in *scope.names.items(), *held:
        if layer in alive and not layer.name and not isinstance(layer, layers.Part | layers.Recurrent):
            layer.name = names.fresh(tensor)
    for stack in filter(lambda layer: layer.parts, alive):  # a tensor may have a final state's name already
        numbered = (f"{stack.kind}{number}" for number in itertools.count(1))
        free = (
            name for name in numbered if not any(taken.partition(".")[0] == name for taken in names.taken)
        )
        stack.name = names.fresh(next(free))
