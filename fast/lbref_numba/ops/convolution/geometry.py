"""The sizes of a convolution. A deconvolution has those of the one from its output to its input."""

from dataclasses import dataclass
from math import prod

import numpy as np

from lbref.backend import Order, Spec
from lbref.ops.window import Window


def kernel_order(ndim: int) -> Order:
    """(*size, C, F): the weights of one tap are a matrix, with the filters side by side for a vector load."""
    return (*range(2, ndim), 1, 0)


@dataclass(frozen=True)
class Geometry:
    batch: int
    channels: int
    filters: int
    groups: int
    window: Window
    #: Whether x has its channels first. All other tensors have them last.
    nchw: bool = False

    @property
    def x(self) -> Spec:
        x = Spec((self.batch, self.channels, *self.window.inputs), np.float32)
        return x if self.nchw else x.channels_last()

    @property
    def y(self) -> Spec:
        return Spec((self.batch, self.filters, *self.window.outputs), np.float32).channels_last()

    @property
    def kernel(self) -> Spec:
        shape = (self.filters, self.channels // self.groups, *[axis.kernel for axis in self.window])
        return Spec(shape, np.float32, kernel_order(len(shape)))

    @property
    def pointwise(self) -> bool:
        """Whether it is one matrix, applied at every position."""
        return self.groups == 1 and all(
            a.kernel == 1 and a.before == a.after == 0 and a.inputs == a.outputs for a in self.window
        )

    @property
    def depthwise(self) -> bool:
        return self.channels == self.filters == self.groups

    @property
    def contiguous_taps(self) -> bool:
        """Whether the channels that a window's taps meet along the last axis form one run in memory."""
        return self.groups == 1 and self.window[-1].dilation == 1

    @property
    def multiplications(self) -> int:
        """In one pass of the direct algorithm."""
        return self.batch * prod(self.window.outputs) * self.kernel.size
