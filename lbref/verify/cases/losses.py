from math import inf, nan

from ...ops import (
    ArgMax,
    BinaryCrossEntropy,
    CategoricalAccuracy,
    CrossEntropy,
    MeanAbsoluteError,
    MeanSquaredError,
    NegativeLogLikelihood,
    Objective,
    SigmoidBinaryCrossEntropy,
    SoftmaxCrossEntropy,
    SquaredNorm,
)
from .base import SHAPES, Bad, Case, Draw, integers, normal, padded, positive, ties


def probabilities(*shape: int) -> Draw:
    return lambda rng: rng.uniform(0.02, 0.98, shape)


CASES: list[Case] = [
    Case("sure", BinaryCrossEntropy(), [[0.0, 1.0], [0.0, 1.0]], [[0.0, 1.0], [1.0, 0.0]], training=False),
    Case("huge logits", SigmoidBinaryCrossEntropy(), normal(4, 9, scale=200), probabilities(4, 9)),
    Case("ties", MeanAbsoluteError(), ties(4, 9), ties(4, 9)),
    Case("0 log 0", CrossEntropy(), [[0.0, 0.25, 0.75]], [[0.0, 1.0, 0.0]], training=False),
    Case("0 log 0", NegativeLogLikelihood(), [[-inf, -1.4, -0.3]], [[0.0, 1.0, 0.0]], training=False),
    Case("ties", ArgMax(), ties(9, 5)),
    Case("last axis", ArgMax(-1), (2, 3, 7)),
    Case("mean", Objective((1 / 7,)), (7,)),
    Case("with a penalty", Objective((0.25, 1e-2, -2.0)), (4,), (), (4, 3)),
    Case("empty batch", Objective((1.0,)), (0,)),
    Case("large", Objective((1e-3,)), positive(1000)),
    Bad("truth must have shape (2, 3)", MeanSquaredError(), (2, 3), (2, 1)),
    Bad("truth must have shape (2, 3)", CrossEntropy(), (2, 3), (2,)),
    Bad("1 scales came with 2 terms", Objective((1.0,)), (2,), (2,)),
]

for name, shape in SHAPES.items():
    CASES += [
        Case(name, MeanSquaredError(), shape, shape),
        Case(name, MeanAbsoluteError(), shape, shape),
        Case(name, SigmoidBinaryCrossEntropy(), shape, probabilities(*shape)),
        Case(name, BinaryCrossEntropy(), probabilities(*shape), probabilities(*shape)),
        Case(name, CrossEntropy(), positive(*shape), positive(*shape)),
        Case(name, NegativeLogLikelihood(), shape, positive(*shape)),
        Case(name, SquaredNorm(), shape),
        Case(name, ArgMax(), shape),
    ]

LENGTHS = [2, 4, 0]
LABELS = [[1, 4, -1, 99], [0, 2, 3, 3], [-7, 5, 5, 5]]  # what lies past a length may be anything
IGNORED = [[1, -100, 0, 4], [-100, -100, -100, -100], [2, 2, -100, 3]]
NAN_IF_IGNORED = [
    [[nan if label < 0 else 0.3 * label * c for c in range(5)] for label in row] for row in IGNORED
]

for kind in SoftmaxCrossEntropy, CategoricalAccuracy:
    CASES += [Case(name, kind(), s, integers(s[1], s[0], *s[2:])) for name, s in SHAPES.items()]
    CASES += [
        Case("sequence", kind(-1), (3, 4, 5), integers(5, 3, 4)),
        Case("middle axis", kind(1), (2, 3, 5, 2), integers(5, 2, 3, 2)),
        Case("lengths", kind(-1), padded((3, 4, 5), LENGTHS), LABELS, LENGTHS),
        Case("lengths, classes first", kind(), padded((3, 5, 4), LENGTHS, axis=2), LABELS, LENGTHS),
        Case("ignored", kind(-1, ignore_index=-100), NAN_IF_IGNORED, IGNORED),
        Case("ignored, summed", kind(ignore_index=-100, reduction="sum"), (3, 5, 4), IGNORED),
        Case("ignored samples", kind(ignore_index=1), (9, 3), integers(3, 9)),
        Case("ignored, lengths", kind(-1, ignore_index=3), padded((3, 4, 5), LENGTHS), LABELS, LENGTHS),
        Case("ties", kind(), ties(12, 3), integers(3, 12)),
        Case("int32", kind(), (4, 3), integers(3, 4, dtype="int32")),
        Case("huge scores", kind(), normal(6, 9, mean=500, scale=40), integers(9, 6)),
        Case("many classes", kind(-1), (8, 20, 501), integers(501, 8, 20)),
        Bad("labels must be between 0 and 2, got 3", kind(), (2, 3), [0, 3]),
        Bad("labels must be between 0 and 2, got -1", kind(), (2, 3), [0, -1]),
        Bad("labels must be between 0 and 2, got -1", kind(ignore_index=-100), (2, 3), [-100, -1]),
        Bad('reduction must be "mean" or "sum"', kind(reduction="none"), (2, 3), [0, 1]),
        Bad("labels must hold integers", kind(), (2, 3), [0.0, 1.0], error=TypeError),
        Bad("labels must have shape (2,)", kind(), (2, 3), [[0], [1]]),
        Bad("lengths must be between 0 and 4", kind(-1), (3, 4, 5), LABELS, [1, 5, 0]),
    ]

CASES += [
    Case("smoothed", SoftmaxCrossEntropy(label_smoothing=0.2), (2, 8, 6), integers(8, 2, 6)),
    Case(
        "smoothed, ignored",
        SoftmaxCrossEntropy(-1, ignore_index=-100, label_smoothing=0.1),
        (3, 4, 37),
        IGNORED,
    ),
    Case("impossible classes", SoftmaxCrossEntropy(), [[-inf, 0.5, 2.0]], [1], training=False),
    Case("top 3", CategoricalAccuracy(-1, top_k=3), (6, 9, 21), integers(21, 6, 9)),
    Case("top 2, ties", CategoricalAccuracy(top_k=2), ties(40, 5), integers(5, 40)),
]
