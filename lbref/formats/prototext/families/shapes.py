"""Layers that only move entries, and those that have no parents."""

from typing import Any

from .... import layers, ops
from ....layers import Layer
from ...contents import supported
from .common import Native, Options, Out, fields, fixed, hinted, plain_reader, plain_writer, write_native
from .indexing import resampled


def read_identity(p: Any, options: Options, x: Layer) -> Layer:
    """Our export cuts a GRU's final state from its output, under the name that the state has here anyway."""
    stack = x.operands[0] if isinstance(x, layers.Slice) else None
    if isinstance(stack, layers.GRU) and options["name"] == stack.final_hidden.name and stack.num_layers == 1:
        steps = stack.dims[0] or 0
        if getattr(x, "op", None) == ops.Slice(0, steps - 1, steps):
            return stack.final_hidden
    return layers.Identity(x, **options)


def read_reshape(p: Any, options: Options, x: Layer) -> Layer:
    hint = options.get("hint_layer")
    if hint is not None and hint.dims.count(None) > 1:
        return layers.Reshape(x, like=hint)
    return layers.Reshape(x, hinted([size if size > 0 else -1 for size in p.dims], options), **options)


def read_constant(p: Any, options: Options) -> Layer:
    hint = options.get("hint_layer")
    if hint is not None and None in hint.dims:
        return layers.Tessellate(layers.Constant(p.value, ()), like=hint)
    return layers.Constant(p.value, hinted(p.num_neurons, options), **options)


def write_reshape(out: Out, layer: Any, x: str, model: str | None = None) -> str:
    if model and layer.operands[1].dims == layer.dims:
        return out.add("reshape", x, hint_layer=model)
    dims = layer.dims if layer.dims.count(None) == 1 else fixed(layer)
    return out.add("reshape", x, dims=[size or -1 for size in dims] or [1])


def write_final_hidden(out: Out, layer: Any, x: str) -> str:
    stack = layer.operands[0]
    supported(stack.num_layers == 1 and stack.dims[0], "LBANN's GRU gives only its top layer, at fixed steps")
    return _piece(out, x, 0, stack.dims[0] - 1, stack.dims[0])


def write_slice(out: Out, layer: Any, x: str) -> str | Layer:
    if layer.step != 1:
        return resampled(layer)
    dims, op = layer.operands[0].dims, layer.op
    from_start = op.stop is not None and min(op.start or 0, op.stop) >= 0
    supported(dims[op.axis] or from_start, "LBANN cannot count from the end of a free axis")
    start, stop, _ = slice(op.start, op.stop).indices(dims[op.axis] or op.stop)
    return _piece(out, x, op.axis % len(dims), start, stop)


def _piece(out: Out, x: str, axis: int, start: int, stop: int) -> str:
    """LBANN's slice has a piece for each child, so ours gets one child, which others may read."""
    return out.add("identity", out.add("slice", x, axis=axis, slice_points=[start, stop]))


FIELDS: dict[str, Any] = {
    **fields({"dims": ["int64"]}, "reshape weights_layer"),
    "permute": {"axes": ["int64"]},
    "concatenation": {"axis": "int64"},
    "constant": {"value": "double", "num_neurons": ["int64"]},
}
READERS: dict[str, Any] = {
    **dict.fromkeys(("identity", "split", "evaluation", "dummy"), read_identity),
    "stop_gradient": plain_reader(layers.StopGradient),
    "reshape": read_reshape,
    "permute": lambda p, options, x: layers.Transpose(x, p.axes, **options),
    "concatenation": lambda p, options, *x: layers.Concatenation(x, axis=p.axis, **options),
    "constant": read_constant,
    "weights_layer": lambda p, options: layers.WeightsLayer(hinted(p.dims, options), **options),
}
WRITERS: dict[type, Any] = {
    Native: write_native,
    layers.Input: lambda out, layer: out.add("input", data_field=out.data_field(layer)),
    layers.Constant: plain_writer("constant", lambda x: {"value": x.value, "num_neurons": x.dims or [1]}),
    layers.WeightsLayer: plain_writer("weights_layer", lambda x: {"dims": x.dims or [1]}),
    layers.Part: write_final_hidden,
    layers.Identity: plain_writer("identity"),
    layers.StopGradient: plain_writer("stop_gradient"),
    layers.Reshape: write_reshape,
    layers.Transpose: plain_writer("permute", lambda x: {"axes": x.op.axes}),
    layers.Slice: write_slice,
    layers.Concatenation: plain_writer("concatenation", lambda x: {"axis": x.op.axis % len(x.dims)}),
}
