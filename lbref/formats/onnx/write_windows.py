"""Convolution, deconvolution and pooling as ONNX nodes, with their padding spelled out where it can be."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...layers.base import fill
from ...ops.window import Window
from ..contents import supported
from .builder import Builder
from .read_windows import disputed

FREE_SIZE = 5040  # stands in for a free axis, in settings that do not depend on it


def convolution(add: Builder, x: str) -> str:
    op, values = add.layer.op, add.array("kernel")
    window, kernel = op.window(_shape(add), values.shape), add.weight("kernel")
    settings = _settings(window)
    if _pads_vary(add, window):
        settings |= {"pads": None, "auto_pad": "SAME_UPPER"}
        if max(settings["dilations"]) > 1:  # ONNX Runtime refuses the two together, so the gaps become zeros
            spread: Any = np.zeros((*values.shape[:2], *[axis.span for axis in window]))
            spread[(..., *[slice(None, None, axis.dilation) for axis in window])] = values
            kernel = add.constant(spread)
            settings |= {"dilations": None, "kernel_shape": spread.shape[2:]}
    return add.Conv(x, kernel, add.weight("bias"), group=op.groups, **settings)


def deconvolution(add: Builder, x: str) -> str:
    op = add.layer.op
    window = op.window(_shape(add), add.array("kernel").shape)
    extra = [axis.after - axis.overhang for axis in window]
    weights = add.weight("kernel"), add.weight("bias")
    if all(more < axis.stride for more, axis in zip(extra, window)):
        return add.ConvTranspose(x, *weights, group=op.groups, output_padding=extra, **_settings(window))
    # ONNX Runtime wants less output padding than the stride. More zeros in the input reach just as far.
    longer = [-(-more // axis.stride) for more, axis in zip(extra, window)]
    x = add.Pad(x, [0] * (len(window) + 4) + longer)
    window = Window(replace(a, after=a.overhang + n * a.stride) for a, n in zip(window, longer))
    return add.ConvTranspose(x, *weights, group=op.groups, **_settings(window))


def pooling(add: Builder, x: str) -> str:
    op = add.layer.op
    window = op.window(_shape(add))
    settings = _settings(window) | {"ceil_mode": int(op.ceil_mode)}
    operator = "MaxPool" if op.mode == "max" else "AveragePool"
    if op.mode != "max":
        settings["count_include_pad"] = int(op.mode == "average")
    if _pads_vary(add, window):
        plain = all(axis.dilation == 1 and axis.kernel >= axis.stride for axis in window)
        supported(plain, 'on a free axis, ONNX Runtime has padding="same" only for windows with no gaps')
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
