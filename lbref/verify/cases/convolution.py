from typing import Any

from ...ops import Chain, Convolution, Deconvolution, Normalize, Relu, Shape, Sum
from .base import Bad, Case, positive, weight

# name: the shape of x, the number of filters, the kernel's size, the settings
GEOMETRIES: dict[str, tuple[Shape, int, Shape, dict[str, Any]]] = {
    "plain": ((2, 3, 6, 5), 4, (3, 3), {}),
    "1-d": ((2, 3, 9), 5, (3,), {"padding": 1}),
    "1-d dilated": ((1, 2, 9), 3, (3,), {"dilation": 2}),
    "3-d": ((2, 2, 4, 5, 3), 3, (2, 3, 2), {"stride": (1, 2, 1), "padding": (1, 0, 1)}),
    "4-d": ((1, 2, 3, 4, 3, 3), 2, (2, 2, 1, 3), {"padding": (0, 1, 0, 1)}),
    "strided": ((2, 3, 8, 7), 5, (3, 3), {"stride": 2, "padding": 1}),
    "stride past kernel": ((2, 2, 9, 8), 3, (2, 1), {"stride": 3}),
    "asymmetric padding": ((2, 3, 5, 6), 2, (3, 4), {"padding": ((0, 2), (2, 1))}),
    "padding past kernel": ((1, 2, 8, 7), 3, (2, 2), {"padding": 3}),
    "same": ((2, 3, 7, 6), 2, (4, 3), {"padding": "same", "stride": 2}),
    "groups": ((2, 6, 5, 5), 9, (3, 2), {"groups": 3}),
    "depthwise": ((2, 19, 6, 5), 19, (3, 3), {"groups": 19, "padding": 1}),
    "depthwise, two filters each": ((2, 19, 6, 5), 38, (3, 3), {"groups": 19, "padding": 1}),
    "depthwise, two channels each": ((2, 38, 6, 5), 19, (3, 3), {"groups": 19, "padding": 1}),
    "everything": (
        (2, 4, 9, 8),
        6,
        (3, 2),
        {"stride": (2, 3), "padding": ((1, 2), (0, 1)), "dilation": (2, 3), "groups": 2},
    ),
    "pointwise": ((3, 17, 4, 5), 33, (1, 1), {}),
    "pointwise wide": ((3, 70, 9, 7), 83, (1, 1), {}),
    "few filters": ((2, 70, 7, 6), 4, (3, 2), {"padding": 1, "groups": 2}),
    "pointwise strided": ((2, 16, 7, 8), 32, (1, 1), {"stride": 2}),
    "one entry": ((1, 1, 1, 1), 1, (1, 1), {}),
    "kernel as big as image": ((3, 5, 4, 4), 7, (4, 4), {}),
    "taps that meet only padding": ((3, 9, 1, 2), 7, (3, 3), {"stride": (1, 2), "padding": 1}),
    "empty batch": ((0, 2, 5, 5), 3, (3, 3), {}),
    "one channel": ((9, 1, 16, 16), 6, (5, 5), {"padding": 2}),
    "stem": ((2, 3, 20, 20), 32, (7, 7), {"stride": 2, "padding": 3}),
    "large": ((4, 32, 12, 12), 48, (3, 3), {"stride": 2, "padding": 1}),
}

# 3 wide with stride 1 and many channels: where fast algorithms take over. Sizes leave partial tiles.
TILED: dict[str, tuple[Shape, int, Any]] = {
    "3x3 16 channels": ((3, 16, 13, 10), 16, 1),
    "3x3 32 channels": ((4, 32, 16, 16), 32, 1),
    "3x3 64 channels": ((5, 64, 8, 8), 64, 1),
    "3x3 odd channels": ((2, 35, 9, 11), 21, 1),
    "3x3 unpadded": ((2, 32, 11, 14), 48, 0),
    "3x3 asymmetric": ((2, 32, 10, 9), 32, ((0, 1), (2, 0))),
    "3x3 tiny image": ((9, 64, 2, 3), 64, 1),
    "3x3x3 16 channels": ((2, 16, 5, 8, 7), 16, 1),
    "3x3x3 32 channels": ((1, 32, 6, 7, 9), 32, ((0, 1), (1, 1), (1, 0))),
}

CASES: list[Case] = [
    Case("no bias", Convolution(padding=1), (2, 3, 5, 4), weight(4, 3, 3, 3)),
    Case("no bias", Deconvolution(stride=2), (2, 3, 5, 4), weight(3, 4, 2, 2)),
    Case("output padding", Deconvolution((2, 3), 1, output_padding=(1, 2)), (2, 3, 4, 3), (3, 2, 3, 3), (2,)),
    Case("dilated output padding", Deconvolution(dilation=3, output_padding=2), (2, 2, 4), (2, 3, 2), (3,)),
    Case("3-d upsampling", Deconvolution(stride=2), (2, 32, 4, 4, 4), weight(32, 16, 2, 2, 2), (16,)),
    Bad("groups=3 must divide the 4 input channels", Convolution(groups=3), (1, 4, 5), (3, 1, 3)),
    Bad("groups=2 must divide the 3 filters", Convolution(groups=2), (1, 4, 5), (3, 2, 3)),
    Bad("does not fit", Convolution(), (1, 1, 2), (1, 1, 3)),
    Bad("output_padding=2 must be less", Deconvolution(2, output_padding=2), (1, 1, 4), (1, 1, 3)),
    Bad("leaves no output", Deconvolution(padding=3), (1, 1, 2), (1, 1, 3)),
]

for kind in Convolution, Deconvolution:
    CASES += [
        Bad("dilation must be an integer of at least 1", kind(dilation=0), (1, 2, 9), (2, 2, 3)),
        Bad("padding must be an integer of at least 0", kind(padding=-1), (1, 2, 9), (2, 2, 3)),
        Bad("stride must be one integer or 1 of them", kind(stride=(1, 2)), (1, 2, 9), (2, 2, 3)),
        Bad("kernel must have shape", kind(), (1, 2, 9), (3, 3, 3)),
        Bad("bias must have shape (2,)", kind(), (1, 2, 9), (2, 2, 3), (3,)),
    ]

for name, (x, filters, size, settings) in GEOMETRIES.items():
    groups = settings.get("groups", 1)
    inputs = x, weight(filters, x[1] // groups, *size), (filters,)
    CASES += [
        Case(name, Convolution(**settings), *inputs),
        Case(name, Deconvolution(**settings), x, weight(x[1], filters // groups, *size), (filters,)),
    ]
    if name in ("plain", "1-d", "3-d", "everything", "pointwise", "one channel", "large"):
        fused = Chain.of(Convolution(**settings), Relu())
        CASES += [Case(name, fused, *inputs)]

for name, (x, filters, padding) in TILED.items():
    op, inputs = Convolution(padding=padding), (x, weight(filters, x[1], *[3] * len(x[2:])), (filters,))
    CASES += [Case(name, op, *inputs)]
    if "32 channels" in name:
        CASES += [
            Case(name, Chain.of(op, Relu()), *inputs),
            Case(f"{name}, no bias", op, *inputs[:2]),
            Case(f"{name}, direct", op, *inputs, options={"winograd": False}),
        ]

# The other geometries that have fast algorithms, each with enough work to be worth one.
MORE_TILED: list[tuple[str, Shape, int, Shape, dict[str, Any]]] = [
    ("tiles in 1-d", (4, 32, 61), 32, (5,), {"padding": 2}),
    ("tiles of 5x5", (2, 16, 15, 16), 32, (5, 5), {"padding": 2}),
    ("strided tiles", (2, 48, 16, 15), 64, (4, 4), {"stride": 2, "padding": 1}),
    ("dilated tiles", (2, 32, 16, 15), 32, (3, 3), {"dilation": 2, "padding": 2}),
    ("tiles in groups", (2, 64, 12, 11), 64, (3, 3), {"groups": 2, "padding": 1}),
    ("many tiles", (3, 16, 40, 39), 32, (3, 3), {"padding": 1}),
    ("large kernel", (2, 67, 10, 9), 70, (4, 3), {"stride": 3, "padding": 1}),
    ("depthwise, long lines", (1, 20, 6, 93), 20, (5, 5), {"groups": 20, "padding": 2, "stride": 2}),
    ("depthwise, long kernel", (2, 20, 40), 20, (15,), {"groups": 20, "padding": 7}),
    ("depthwise 3-d", (2, 24, 4, 5, 6), 24, (3, 3, 3), {"groups": 24, "padding": 1, "stride": (1, 1, 2)}),
]
for name, x, filters, size, settings in MORE_TILED:
    groups = settings.get("groups", 1)
    CASES += [
        Case(name, Convolution(**settings), x, weight(filters, x[1] // groups, *size), (filters,)),
        Case(name, Deconvolution(**settings), x, weight(x[1], filters // groups, *size), (filters,)),
    ]

# In inference, the normalization folds into the kernel, and a residual sum and a ReLU ride along.
for name, x, filters, stride, has_bias in [
    ("small", (2, 3, 6, 5), 5, 1, True),
    ("strided", (2, 16, 9, 8), 24, 2, False),
    ("3x3 32 channels", (2, 32, 14, 13), 32, 1, False),
]:
    op = Convolution(stride, padding=1)
    kernel, channels = (filters, x[1], 3, 3), (filters,)
    (y,) = op.output_shapes(x, kernel)
    folded = (
        x,
        weight(*kernel),
        channels if has_bias else None,
        channels,
        positive(filters),
        channels,
        channels,
    )
    CASES += [
        Case(name, Chain.of(op, Normalize()), *folded, training=False),
        Case(name, Chain.of(op, Normalize(), Relu()), *folded, training=False),
        Case(name, Chain.of(op, Normalize(), Sum()), *folded, y, training=False),
    ]
    for link in 0, 1:
        chain = Chain((op, Normalize(), Sum(), Relu()), (3, 5, 2, 1), (0, 0, link, 0))
        CASES += [Case(f"{name}, link {link}", chain, *folded, y, training=False)]
