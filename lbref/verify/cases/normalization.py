from ...ops import BatchNormalization, Chain, CorrectVariance, Moments, Normalize, Relu, RunningAverage, Sum
from .base import SHAPES, Bad, Case, normal, positive

CASES: list[Case] = [
    Case("large mean", Moments(), normal(6, 3, 5, 5, mean=1000)),
    Case("large mean", BatchNormalization(), normal(6, 3, 5, 5, mean=1000), (3,), (3,)),
    Case("large mean in large planes", Moments(), normal(2, 3, 9, 5, mean=1000)),
    Case("large epsilon", BatchNormalization(epsilon=0.3), (4, 3, 2, 2), (3,), (3,)),
    Case("large epsilon", Normalize(0.3), (4, 3, 2), (3,), positive(3), (3,), (3,)),
    Case("plain", RunningAverage(0.8, 1.25), (19,), positive(19), (19,), positive(19)),
    Case("some at the floor", CorrectVariance(1.25, 0.9), positive(19)),
    Bad("must have a batch axis and a channel axis", Moments(), (3,)),
    Bad("variance must have shape (3,)", Normalize(), (2, 3), (3,), (2,), (3,), (3,)),
    Bad("scale must have shape (3,)", BatchNormalization(), (2, 3, 4), (4,), (3,)),
    Bad("running_mean must have shape (3,)", RunningAverage(), (3,), (3,), (2,), (3,)),
]

for name, x in (SHAPES | {"vector": (6, 7), "64 channels": (8, 64, 6, 6)}).items():
    channels = x[1:2]
    given = x, channels, positive(*channels), channels, channels
    CASES += [Case(name, Moments(), x), Case(name, Normalize(), *given)]
    if name == "one entry":
        continue  # it has no spread to normalize by
    measured = x, channels, channels, channels, positive(*channels)
    CASES += [
        Case(name, BatchNormalization(), *measured[:3]),
        Case(f"{name}, running", BatchNormalization(0.8), *measured),
    ]
    if name not in ("vector", "image", "large"):
        continue
    CASES += [Case(name, Chain.of(Normalize(), Relu()), *given)]
    for link in 0, 1:
        summed = Chain((Normalize(), Sum()), (5, 2), (0, link))
        rectified = Chain((Normalize(), Sum(), Relu()), (5, 2, 1), (0, link, 0))
        CASES += [Case(f"{name}, link {link}", op, *given, x) for op in (summed, rectified)]
