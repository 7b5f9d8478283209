"""Each affine map, followed by each run of ops that may ride along in its kernel."""

import itertools
from typing import Any

from ...ops import (
    Chain,
    ChannelwiseFullyConnected,
    Clamp,
    Composite,
    Convolution,
    Deconvolution,
    Dropout,
    FullyConnected,
    Gelu,
    HardSwish,
    Multiply,
    Normalize,
    Relu,
    Sigmoid,
    Silu,
    Sum,
    Tanh,
)
from .base import Case, integers, positive, weight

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

# Any formula of one input may end a product, and any formula may follow a norm.
DEPTHWISE = Convolution(padding=1, groups=20), (2, 20, 5, 4), (20, 1, 3, 3), (20,)
SWISH = Composite(((Sigmoid(), "x0"), (Multiply(), "x0", "t0")))
for (head, x, weights, bias), activation, training in [
    (HEADS[0], Silu(), False),
    (HEADS[1], Tanh(), True),
    (HEADS[3], Gelu(), False),
    (DEPTHWISE, HardSwish(), False),
    (DEPTHWISE, Clamp(0, 1), True),
]:
    CASES += [Case("fused", Chain.of(head, activation), x, weight(*weights), bias, training=training)]
for name, x in {"channels last": (3, 20, 3, 3), "planes": (2, 3, 7, 6)}.items():
    given = x, x[1:2], positive(x[1]), x[1:2], x[1:2]
    CASES += [Case(name, Chain((Normalize(), op), (5, 1), (0, 0)), *given) for op in (SWISH, HardSwish())]
    dropped = Chain((Normalize(), Dropout(0.5), Multiply()), (5, 2, 2), (0, 0, 1))
    CASES += [Case(name, dropped, *given, integers(2, *x, dtype="bool"), x)]

# The block of a mobile network, and each of its halves, in bands of rows.
EXPAND, PROJECT = (weight(40, 6, 1, 1), (40,)), (weight(6, 40, 1, 1), (6,))
SPREAD, STATISTICS = (weight(40, 1, 3, 3), (40,)), ((40,), positive(40), (40,), (40,))
POINTWISE, SLIDING = Convolution(), Convolution(padding=1, groups=40)
BLOCKS: list[Any] = [
    (
        Chain.of(POINTWISE, Normalize(), Relu(), SLIDING, Relu(), POINTWISE, Sum()),
        *((3, 6, 13, 12), *EXPAND, *STATISTICS, *SPREAD, *PROJECT, (3, 6, 13, 12)),
    ),
    (
        Chain.of(Convolution(stride=2, padding=1), Silu(), Convolution(stride=2, padding=2, groups=40)),
        *((1, 3, 70, 131), weight(40, 3, 3, 3), None, weight(40, 1, 5, 5), (40,)),
    ),
    (Chain.of(SLIDING, HardSwish(), POINTWISE), (1, 40, 30, 61), *SPREAD, *PROJECT),
]
CASES += [Case("bands", *block, training=False) for block in BLOCKS]
