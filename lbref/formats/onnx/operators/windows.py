"""Operators that slide a window."""

from dataclasses import replace
from typing import Any

import numpy as np

from .... import layers, ops
from ....layers import Layer
from ....layers.base import fill
from ....ops.base import require
from ....ops.window import Window, slide
from ...contents import supported
from ..builder import Builder
from ..node import Node
from ..parameters import plain
from ..sizes import FIX_DIMS, unknown
from ..views import View

FREE_SIZE = 5040  # stands in for a free axis, in settings that do not depend on it


def read_conv(node: Node) -> View:
    x, kernel = node.real(), node.constant(1, "W")
    window = _window(node, x, kernel.shape[2:])
    return _with_kernel(node, layers.Convolution, len(kernel), **window, padding=_padding(node, x, window))


def read_conv_transpose(node: Node) -> View:
    x, kernel = node.real(), node.constant(1, "W")
    window, rank = _window(node, x, kernel.shape[2:]), kernel.ndim - 2
    extra, wanted = node.attribute("output_padding", [0] * rank), node.attribute("output_shape")
    auto_pad, padding = _auto_pad(node), _pads(node, rank)
    if wanted or auto_pad.startswith("SAME"):
        supported(not wanted or None not in x.dims, f"attribute output_shape needs fixed dims: {FIX_DIMS}")
        for i, (k, s, d) in enumerate(zip(*window.values())):
            size = x.dims[i + 1] or 1
            total = (size - 1) * s + (k - 1) * d + 1 + extra[i] - (wanted[i - rank] if wanted else size * s)
            extra[i] += max(-total, 0)  # an output that is longer than the stamps reach
            less, more = max(total, 0) // 2, (max(total, 0) + 1) // 2
            padding[i] = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
    filters = kernel.shape[1] * node.attribute("group", 1)
    return _with_kernel(node, layers.Deconvolution, filters, **window, padding=padding, output_padding=extra)


def _with_kernel(node: Node, kind: type[layers.Convolution], filters: int, **settings: Any) -> View:
    bias = node.tracked(2, "B")
    made_up = bias is not None and node.proto.input[2] in node.scope.recipes and not plain(bias).any()
    # PyTorch's default exporter computes zeros for a layer that has no bias.
    weights = node.weights(
        kernel=node.tracked(1, "W"), bias=None if made_up and not node.trains(bias) else bias
    )
    groups = node.attribute("group", 1)
    y = kind(node.real(), filters, groups=groups, has_bias="bias" in weights, weights=weights, **settings)
    return _slid(node, y)


def _slid(node: Node, y: Layer) -> View:
    """A free axis has a size of its own afterwards."""
    return node.view().holding(
        y, {i: unknown("Window", node.proto.output[0].encode().hex(), i) for i in range(2, len(y.dims) + 1)}
    )


def read_pool(node: Node) -> View:
    x = node.real()
    node.ignore("storage_order")  # it concerns the indices of the maxima
    averages = ("average_no_pad", "average")
    mode = "max" if node.operator == "MaxPool" else averages[node.choice("count_include_pad", 0, 1)]
    window = _window(node, x, None)
    ceil_mode = node.choice("ceil_mode", 0, 1) and _auto_pad(node) == "NOTSET"
    y = layers.Pooling(x, mode, **window, padding=_padding(node, x, window), ceil_mode=ceil_mode)
    if not disputed(y.op):
        return _slid(node, y)
    supported(None not in x.dims[1:], f"attribute ceil_mode=1 with dilations needs fixed dims: {FIX_DIMS}")
    padding = [(axis.before, max(axis.after, axis.overhang)) for axis in y.op.window((1, *x.dims))]
    return _slid(node, layers.Pooling(x, mode, **window, padding=padding))


def disputed(op: Any) -> bool:
    """Whether what ``ceil_mode`` adds may count towards this pooling's averages.

    For PyTorch, ONNX Runtime and us it never does. For ONNX's reference it does, and its tests hold
    importers to that with dilated windows, which PyTorch does not have.
    """
    return op.mode == "average" and op.ceil_mode and np.max(op.dilation) > 1


def _window(node: Node, x: Layer, kernel: Any) -> dict[str, Any]:
    ones = [1] * (len(x.dims) - 1)
    settings = {
        "kernel_size": ("kernel_shape", kernel),
        "stride": ("strides", ones),
        "dilation": ("dilations", ones),
    }
    window = {ours: tuple(node.attribute(theirs, default)) for ours, (theirs, default) in settings.items()}
    require(max(map(max, window.values())) <= 2**16, f"the window {window} is too large")
    return window


def _auto_pad(node: Node) -> str:
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _pads(node: Node, rank: int) -> list[tuple[int, int]]:
    pads = node.attribute("pads", [0] * 2 * rank)
    require(len(pads) == 2 * rank, f"attribute pads must have {2 * rank} entries, got {pads}")
    require(max(pads) <= 2**16, f"attribute pads={pads} is too large")
    supported(min(pads) >= 0, f"attribute pads={pads} is negative")
    return list(zip(pads[:rank], pads[rank:]))


def _padding(node: Node, x: Layer, window: dict[str, Any]) -> Any:
    auto_pad, pads = _auto_pad(node), _pads(node, len(x.dims) - 1)
    if auto_pad != "SAME_LOWER":
        return "same" if auto_pad == "SAME_UPPER" else tuple(pads)
    known = all(size or stride == 1 for size, stride in zip(x.dims[1:], window["stride"]))
    supported(known, f"attribute auto_pad=SAME_LOWER depends on a free axis: {FIX_DIMS}")
    sizes = tuple(size or 1 for size in x.dims[1:])
    upper = slide(sizes, window["kernel_size"], window["stride"], "same", window["dilation"])
    return tuple((axis.after, axis.before) for axis in upper)


def read_global_pool(node: Node) -> View:
    x, largest = node.real(), "Max" in node.operator
    if None in x.dims[1:]:
        return _slid(node, layers.Reduction(x, "max" if largest else "mean", range(1, len(x.dims)), True))
    return _slid(node, layers.Pooling(x, "max" if largest else "average", x.dims[1:]))  # type: ignore[arg-type]


def write_convolution(add: Builder, x: str) -> str:
    op, shape = add.layer.op, add.layer.weights["kernel"].shape
    window, kernel = op.window(_shape(add), shape), add.weight("kernel")
    settings = _settings(window)
    if _pads_vary(add, window):
        settings |= {"pads": None, "auto_pad": "SAME_UPPER"}
        if max(settings["dilations"]) > 1:  # ONNX Runtime refuses the two together, so the gaps become zeros
            places = np.zeros([axis.span for axis in window], int)
            taken = tuple(slice(None, None, axis.dilation) for axis in window)
            places[taken] = np.arange(1, window.size + 1).reshape(shape[2:])
            taps = add.Concat(np.zeros((*shape[:2], 1)), add.Reshape(kernel, [0, 0, -1]), axis=2)
            kernel = add.Gather(taps, places, axis=2)
            settings |= {"dilations": None, "kernel_shape": places.shape}
    return add.Conv(x, kernel, add.weight("bias"), group=op.groups, **settings)


def write_deconvolution(add: Builder, x: str) -> str:
    op = add.layer.op
    window = op.window(_shape(add), add.layer.weights["kernel"].shape)
    extra = [axis.after - axis.overhang for axis in window]
    weights = add.weight("kernel"), add.weight("bias")
    if all(more < axis.stride for more, axis in zip(extra, window)):
        return add.ConvTranspose(x, *weights, group=op.groups, output_padding=extra, **_settings(window))
    # ONNX Runtime wants less output padding than the stride. More zeros in the input reach just as far.
    longer = [-(-more // axis.stride) for more, axis in zip(extra, window)]
    x = add.Pad(x, [0] * (len(window) + 4) + longer)
    window = Window(replace(a, after=a.overhang + n * a.stride) for a, n in zip(window, longer))
    return add.ConvTranspose(x, *weights, group=op.groups, **_settings(window))


def write_pooling(add: Builder, x: str) -> str:
    op = add.layer.op
    window = op.window(_shape(add))
    settings = _settings(window) | {"ceil_mode": int(op.ceil_mode)}
    operator = "MaxPool" if op.mode == "max" else "AveragePool"
    if op.mode != "max":
        settings["count_include_pad"] = int(op.mode == "average")
    if _pads_vary(add, window):
        dense = all(axis.dilation == 1 and axis.kernel >= axis.stride for axis in window)
        supported(dense, 'on a free axis, ONNX Runtime has padding="same" only for windows with no gaps')
        settings |= {"pads": None, "auto_pad": "SAME_UPPER", "ceil_mode": 0}
    elif disputed(op) or any(max(axis.before, axis.after) >= axis.kernel for axis in window):
        return _padded_apart(add, operator, x, window)
    return add.node(operator, 1, x, **settings)[0]


def _padded_apart(add: Builder, operator: str, x: str, window: Window) -> str:
    """With a node of its own for padding that is disputed, or too wide for ONNX Runtime."""
    op, fixed = add.layer.op, None not in add.layer.dims[1:]
    uniform = op.mode != "average_no_pad" and not op.ceil_mode
    supported(fixed or uniform, "ONNX can express this dilated or widely padded pooling only for fixed dims")
    after = [max(axis.overhang, 0) if fixed else axis.after for axis in window]
    # Negative zero, so that runtimes do not fold this padding back into the pooling.
    value = -np.inf if op.mode == "max" else -0.0
    x = add.Pad(x, [0, 0, *[axis.before for axis in window], 0, 0, *after], value)
    y = add.node(operator, 1, x, **_settings(window) | {"pads": None})[0]
    return y if op.mode == "max" or uniform else add.Mul(y, window.size / op.divisor(window))


def write_unpooling(add: Builder, x: str, original: str) -> str:
    layer, dims = add.layer, add.layer.dims
    window = slide(dims[1:], layer.kernel_size, layer.stride or layer.kernel_size, layer.padding, 1)
    places = add.node("MaxPool", 2, original, **_settings(window))[1]  # they count through the whole batch
    zeros = add.Expand(0.0, add.Reshape(add.Size(original), [1]))
    y = add.ScatterElements(zeros, add.Reshape(places, [-1]), add.Reshape(x, [-1]), reduction="add")
    return add.Reshape(y, [-1, *dims])


def _shape(add: Builder) -> tuple[int, ...]:
    return (1, *fill(add.layer.operands[0].dims, FREE_SIZE))


def _pads_vary(add: Builder, window: Window) -> bool:
    """Whether "same" padding depends on a size that is not known yet."""
    free = [axis for axis, size in zip(window, add.layer.operands[0].dims[1:]) if size is None]
    return isinstance(add.layer.op.padding, str) and any(1 not in (axis.stride, axis.span) for axis in free)


def _settings(window: Window) -> dict[str, Any]:
    return {
        "kernel_shape": [axis.kernel for axis in window],
        "strides": [axis.stride for axis in window],
        "dilations": [axis.dilation for axis in window],
        "pads": [axis.before for axis in window] + [axis.after for axis in window],
    }


READERS: dict[str, Any] = {
    "Conv": read_conv,
    "ConvTranspose": read_conv_transpose,
    **dict.fromkeys(("MaxPool", "AveragePool"), read_pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), read_global_pool),
}
WRITERS: dict[type, Any] = {
    ops.Convolution: write_convolution,
    ops.Deconvolution: write_deconvolution,
    ops.Pooling: write_pooling,
    layers.Unpooling: write_unpooling,
}
