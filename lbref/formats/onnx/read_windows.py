"""Operators that slide a window, and reductions, whose window is a whole axis."""

from math import prod
from typing import Any

import numpy as np

from ... import layers
from ...layers import Layer
from ...ops.base import require
from ...ops.window import slide
from ..contents import supported
from .node import Node
from .views import FIX_DIMS, View, reshape


def conv(node: Node) -> View:
    x, kernel = node.real(), node.constant(1, "W")
    window = _window(node, x, kernel.shape[2:])
    return _with_kernel(node, layers.Convolution, len(kernel), **window, padding=_padding(node, x, window))


def conv_transpose(node: Node) -> View:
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
    weights = node.weights(kernel=node.constant(1, "W"), bias=node.constant(2, "B"))
    groups = node.attribute("group", 1)
    return View(
        kind(node.real(), filters, groups=groups, has_bias="bias" in weights, weights=weights, **settings)
    )


def pool(node: Node) -> View:
    x = node.real()
    node.ignore("storage_order")  # it concerns the indices of the maxima
    averages = ("average_no_pad", "average")
    mode = "max" if node.operator == "MaxPool" else averages[node.choice("count_include_pad", 0, 1)]
    window = _window(node, x, None)
    ceil_mode = node.choice("ceil_mode", 0, 1) and _auto_pad(node) == "NOTSET"
    y = layers.Pooling(x, mode, **window, padding=_padding(node, x, window), ceil_mode=ceil_mode)
    if not disputed(y.op):
        return View(y)
    supported(None not in x.dims[1:], f"attribute ceil_mode=1 with dilations needs fixed dims: {FIX_DIMS}")
    padding = [(axis.before, max(axis.after, axis.overhang)) for axis in y.op.window((1, *x.dims))]
    return View(layers.Pooling(x, mode, **window, padding=padding))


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


def global_pool(node: Node) -> View:
    x = node.real()
    return View(_reduced(x, range(1, len(x.dims)), "max" if "Max" in node.operator else "average"))


def reduce(node: Node) -> View:
    x, axes = node.view(), node.setting("axes", 1)
    keep, nothing = node.attribute("keepdims", 1), node.attribute("noop_with_empty_axes", 0)
    if not axes and nothing:
        return x
    axes = [x.axis(axis) for axis in axes or range(x.ndim)]
    y = _reduced(
        node.real(x.batch_axis), list(map(x.dim, axes)), "max" if "Max" in node.operator else "average"
    )
    if node.operator == "ReduceSum":
        y = layers.Scale(y, prod(x.shape[axis] for axis in axes))
    return x.holding(y).reshaped(
        [1 if i in axes else n for i, n in enumerate(x.shape) if keep or i not in axes]
    )


def _reduced(x: Layer, dims: Any, mode: str) -> Layer:
    """A window that covers the whole of those dims."""
    kernel: list[Any] = [size if dim in dims else 1 for dim, size in enumerate(x.dims)]
    supported(None not in kernel, f"it reduces over a free axis: {FIX_DIMS}")
    if 0 not in dims:
        return layers.Pooling(x, mode, tuple(kernel[1:]))
    y = layers.Pooling(reshape(x, (1, *x.dims)), mode, tuple(kernel))  # pooling leaves the first dim alone
    return reshape(y, y.dims[1:])


READERS = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": pool,
    "AveragePool": pool,
    "GlobalAveragePool": global_pool,
    "GlobalMaxPool": global_pool,
    "ReduceMean": reduce,
    "ReduceMax": reduce,
    "ReduceSum": reduce,
}
