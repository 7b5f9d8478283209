"""What a tensor has besides its values and its shape: a dtype, strides and a device."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...ops import Shape


@dataclass(frozen=True)
class Form:
    """Strides are kept as a recipe, so that a tensor of another shape can be laid out alike."""

    dtype: str
    #: For each axis, innermost first: its number, and the unused entries after each step along it.
    #: None for those stands for a broadcast axis, whose stride is 0. Empty for a row-major tensor.
    layout: tuple[tuple[int, int | None], ...] = ()
    device: Any = None

    @classmethod
    def of(cls, dtype: str, shape: Shape, strides: Shape, device: Any = None) -> "Form":
        """``strides`` count entries. Overlapping and negative ones are not kept."""
        dense = cls(dtype, (), device)
        if all(n == 1 or a == b for n, a, b in zip(shape, strides, dense.strides(shape))) or 0 in shape:
            return dense
        layout: list[tuple[int, int | None]] = []
        span = 1
        for axis in sorted(range(len(shape)), key=lambda a: (abs(strides[a]), shape[a] > 1, -a)):
            if shape[axis] > 1 and strides[axis] == 0:
                layout.append((axis, None))
                continue
            gap = max(strides[axis] - span, 0) if shape[axis] > 1 else 0
            layout.append((axis, gap))
            span = (span + gap) * shape[axis]
        return cls(dtype, tuple(layout), device)

    def strides(self, shape: Shape) -> Shape:
        strides, span = [0] * len(shape), 1
        for axis, gap in self.layout or [(axis, 0) for axis in reversed(range(len(shape)))]:
            if gap is not None:
                strides[axis] = span + gap
                span = strides[axis] * shape[axis]
        return tuple(strides)

    def extent(self, shape: Shape) -> int:
        """The entries to allocate: enough that a kernel which ignores the strides stays inside."""
        return max([int(np.prod(shape)), *[n * stride for n, stride in zip(shape, self.strides(shape))]])

    def without_broadcasts(self) -> "Form":
        """For a tensor whose entries must be free to differ."""
        return replace(self, layout=tuple((axis, gap or 0) for axis, gap in self.layout))

    def arranged(self, how: str, ndim: int) -> "Form":
        """In one of the ``LAYOUTS``."""
        axes = list(reversed(range(ndim)))
        order = {"column-major": axes[::-1], "middle axes swapped": [*axes[:1], *axes[2:0:-1], *axes[3:]]}
        gaps = {"every other entry": {ndim - 1: 1}, "padded rows": {ndim - 2: 3}}.get(how, {})
        return replace(self, layout=tuple((axis, gaps.get(axis, 0)) for axis in order.get(how, axes)))


#: What a transpose, a slice of a wider tensor, a step and attention's split into heads leave behind.
LAYOUTS = ("column-major", "padded rows", "every other entry", "middle axes swapped")
