from math import prod

from ...ops import Chain, ChannelwiseFullyConnected, Embedding, FullyConnected, MatMul, Relu
from .base import Bad, Case, integers, weight

CASES: list[Case] = [
    Case("no bias", FullyConnected(), (3, 5), (4, 5)),
    Case("no bias", Chain.of(FullyConnected(), Relu()), (3, 5), (4, 5)),
    Case("no bias", ChannelwiseFullyConnected(), (3, 2, 5), (4, 5)),
    Bad("matrix must have shape (4, 6)", FullyConnected(), (3, 2, 3), (4, 5)),
    Bad("bias must have shape (4,)", FullyConnected(), (3, 5), (4, 5), (5,)),
    Bad("matrix must have shape (4, 3)", ChannelwiseFullyConnected(), (3, 2, 3), (4, 6)),
    Case("repeated rows", Embedding(), integers(4, 3, 5), (6, 3)),
    Case("one index per sample", Embedding(), integers(5, 4), (5, 1)),
    Case("padding row", Embedding(1), integers(3, 2, 7), (3, 5)),
    Case("int32", Embedding(), integers(9, 2, 3, 2, dtype="int32"), (9, 4)),
    Case("empty batch", Embedding(), integers(4, 0, 5), (4, 3)),
    Case("large", Embedding(), integers(97, 32, 40), (97, 67)),
    Bad("indices must be between 0 and 3, got 4", Embedding(), [[0, 4]], (4, 2)),
    Bad("indices must be between 0 and 3, got -1", Embedding(), [[-1]], (4, 2)),
    Bad("indices must hold integers", Embedding(), [[0.5]], (4, 2), error=TypeError),
]

for name, x, out in [
    ("vector", (3, 7), 5),
    ("image", (2, 3, 4, 5), 6),
    ("one entry", (1, 1), 1),
    ("one sample", (1, 130), 67),
    ("one neuron", (9, 33), 1),
    ("empty batch", (0, 4), 3),
    ("large", (65, 16, 5, 5), 120),
    ("a few samples", (5, 531), 203),
    ("several blocks", (301, 397), 131),
]:
    for op in FullyConnected(), Chain.of(FullyConnected(), Relu()):
        inputs = x, weight(out, prod(x[1:])), (out,)
        CASES += [Case(name, op, *inputs)]

for name, x, out in [
    ("sequence", (2, 5, 3), 4),
    ("image", (2, 3, 4, 2), 5),
    ("no steps", (2, 0, 3), 4),
    ("large", (9, 30, 65), 50),
    ("whole vectors", (4, 70, 48), 80),
    ("several blocks", (3, 100, 1024), 300),
]:
    CASES += [Case(name, ChannelwiseFullyConnected(), x, weight(out, prod(x[2:])), (out,))]

CASES += [
    Case("matrices", MatMul(), (2, 3, 5), (2, 5, 4)),
    Case("heads", MatMul(), (2, 3, 7, 4), (2, 3, 4, 7)),
    Case("broadcast", MatMul(), (2, 3, 1, 4, 5), (2, 2, 5, 3)),
    Case("one entry", MatMul(), (1, 1, 1), (1, 1, 1)),
    Case("empty batch", MatMul(), (0, 3, 5), (0, 5, 4)),
    Case("large", MatMul(), (3, 70, 33), (3, 33, 50)),
    Bad("cannot multiply dims (3, 1) by (5, 4)", MatMul(), (2, 3, 1), (2, 5, 4)),
]
