"""The geometry of a sliding window, shared by convolution, deconvolution, pooling, halos and export."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from .base import Array, Shape, require, require_count

Ints = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


@dataclass(frozen=True)
class Axis:
    """A window along one axis. Tap j of window i reads input ``i * stride + j * dilation - before``."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        """How many inputs lie between the first tap and the last, both included."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input. Negative if the last inputs are never read."""
        return self.input_range(0, self.outputs)[1] - self.inputs

    def input_range(self, start: int, stop: int) -> tuple[int, int]:
        """The inputs that outputs ``start:stop`` need. What falls outside ``0:inputs`` is padding."""
        return start * self.stride - self.before, (stop - 1) * self.stride - self.before + self.span

    def positions(self) -> Array:
        """The input that each tap of each window reads, as (outputs, kernel)."""
        starts = np.arange(self.outputs) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation


class Window(tuple[Axis, ...]):
    """One ``Axis`` for each spatial dimension."""

    @property
    def inputs(self) -> Shape:
        return tuple(axis.inputs for axis in self)

    @property
    def outputs(self) -> Shape:
        return tuple(axis.outputs for axis in self)

    @property
    def size(self) -> int:
        return prod(axis.kernel for axis in self)

    def unfold(self, x: Array, fill: float = 0) -> Array:
        """im2col: (N, C, *inputs) -> (C, taps, N, *outputs), the value under each tap of each window."""
        padded, inside = self._padded(x, x.shape[1], x.shape[0], fill)
        padded[inside] = x.swapaxes(0, 1)
        patches = np.empty_like(padded, shape=(x.shape[1], self.size, len(x), *self.outputs))
        for i, tap in enumerate(self._taps()):
            patches[:, i] = padded[tap]
        return patches

    def fold(self, patches: Array) -> Array:
        """col2im, the adjoint of ``unfold``: an input collects from every tap that read it."""
        padded, inside = self._padded(patches, patches.shape[0], patches.shape[2], 0)
        for i, tap in enumerate(self._taps()):
            padded[tap] += patches[:, i]
        return padded[inside].swapaxes(0, 1)

    def _padded(self, like: Array, channels: int, batch: int, fill: float) -> tuple[Array, tuple[Any, ...]]:
        sizes = [axis.before + axis.inputs + max(axis.overhang, 0) for axis in self]
        inside = [slice(axis.before, axis.before + axis.inputs) for axis in self]
        return np.full_like(like, fill, shape=(channels, batch, *sizes), order="C"), (..., *inside)

    def _taps(self) -> Iterator[tuple[Any, ...]]:
        """For each tap of the kernel, the slice of the padded input that it visits."""
        along = [
            [slice(j * a.dilation, j * a.dilation + a.outputs * a.stride, a.stride) for j in range(a.kernel)]
            for a in self
        ]
        return itertools.product([...], *along)


def slide(
    inputs: Shape, kernel: Ints, stride: Ints, padding: Padding, dilation: Ints, ceil_mode: bool = False
) -> Window:
    """The window of a convolution or pooling over ``inputs``."""
    axes = []
    for size, k, s, d, pads in _per_axis_settings(inputs, kernel, stride, padding, dilation):
        span = (k - 1) * d + 1
        before, after = pads or _halves(max((-(-size // s) - 1) * s + span - size, 0))
        slack = before + size + after - span
        outputs = (-(-slack // s) if ceil_mode else slack // s) + 1
        if ceil_mode and (outputs - 1) * s >= before + size:
            outputs -= 1  # rounding up never adds a window that starts past the input
        require(outputs > 0, f"a window of {span} does not fit in {size} inputs padded by {(before, after)}")
        axes.append(Axis(size, outputs, k, s, d, before, after))
    return Window(axes)


def slide_back(
    outputs: Shape, kernel: Ints, stride: Ints, padding: Padding, dilation: Ints, extra: Ints
) -> Window:
    """The window of the convolution that gives ``outputs``. A deconvolution runs it backwards."""
    axes = []
    settings = _per_axis_settings(outputs, kernel, stride, padding, dilation)
    for (size, k, s, d, pads), more in zip(settings, per_axis("output_padding", extra, len(outputs), 0)):
        require(more < max(s, d), f"output_padding={more} must be less than stride={s} or dilation={d}")
        full = (size - 1) * s + (k - 1) * d + 1 + more
        before, after = pads or _halves(max(full - size * s, 0))
        inputs = full - before - after if pads else size * s
        require(size > 0 and inputs > 0, f"padding {(before, after)} leaves no output from {size} inputs")
        axes.append(Axis(inputs, size, k, s, d, before, after))
    return Window(axes)


def per_axis(name: str, value: Ints, rank: int, least: int = 1) -> Shape:
    """A setting given as one integer or as one for each spatial axis, as a tuple."""
    if isinstance(value, int):
        return (require_count(name, value, least),) * rank
    return tuple(require_count(name, item, least) for item in _spread(name, value, rank))


def _per_axis_settings(
    sizes: Shape, kernel: Ints, stride: Ints, padding: Padding, dilation: Ints
) -> Iterator[tuple[int, int, int, int, Shape | None]]:
    rank = len(sizes)
    require(rank, "the input needs a channel axis and at least one spatial axis")
    pads: list[Shape | None] = [None] * rank
    if isinstance(padding, str):
        require(padding == "same", f'padding must be "same" or made of integers, got {padding!r}')
    else:
        pads = [per_axis("padding", pair, 2, 0) for pair in _spread("padding", padding, rank)]
    settings = {"kernel_size": kernel, "stride": stride, "dilation": dilation}
    kernels, strides, dilations = (per_axis(name, value, rank) for name, value in settings.items())
    return zip(sizes, kernels, strides, dilations, pads)


def _spread(name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if np.iterable(value) else [value] * rank
    require(len(values) == rank, f"{name} must be one integer or {rank} of them, got {value!r}")
    return values


def _halves(total: int) -> tuple[int, int]:
    return total // 2, total - total // 2
