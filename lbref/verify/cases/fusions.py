"""Each affine map, followed by each run of ops that may ride along in its kernel."""

import itertools
from typing import Any

from ...ops import (
    Chain,
    ChannelwiseFullyConnected,
    Convolution,
    Deconvolution,
    FullyConnected,
    Normalize,
    Relu,
    Sum,
)
from .base import Case, positive, weight

# the op, and the shapes of x, its weights and its bias
HEADS: list[tuple[Any, ...]] = [
    (Convolution(padding=1), (2, 3, 5, 4), (6, 3, 3, 2), (6,)),
    (Deconvolution(stride=2, groups=2), (2, 4, 3, 4), (4, 3, 3, 2), (6,)),
    (FullyConnected(), (3, 2, 5), (6, 10), (6,)),
    (ChannelwiseFullyConnected(), (2, 3, 5), (6, 5), (6,)),
]

CASES: list[Case] = []

for head, x, weights, bias in HEADS:
    (y,) = head.output_shapes(x, weights, bias)
    channels = y[1:2]
    operands = {Normalize(): [channels, positive(*channels), channels, channels], Sum(): [y], Relu(): []}
    for count in 1, 2, 3:
        for tail in itertools.combinations(operands, count):
            if Normalize() in tail and isinstance(head, ChannelwiseFullyConnected):
                continue  # its channels are not its outputs
            inputs = x, weight(*weights), bias, *[shape for op in tail for shape in operands[op]]
            CASES += [Case("fused", Chain.of(head, *tail), *inputs, training=tail == (Relu(),))]
