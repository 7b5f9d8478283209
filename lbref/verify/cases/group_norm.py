from ...ops import GroupMean, GroupMoments, GroupNorm, GroupNormalize
from .base import Bad, Case, normal, positive

CASES: list[Case] = [
    Case("no weights", GroupNorm(1), (2, 3, 5, 4)),
    Case("no bias", GroupNorm(2, 0.3), (2, 6, 5), (6,)),
    Case("no scale", GroupNorm(3), (2, 6, 5), None, (6,)),
    Case("large mean", GroupNorm(2), normal(2, 4, 9, 5, mean=1000), (4,), (4,)),
    Case("far from 0", GroupNorm(1), [[[40000.0, 40001.0, 40002.0, 40003.0]]], training=False),
    Case("constant", GroupNorm(2), [[[1234.0] * 128] * 2], training=False),
    Case("no weights", GroupNormalize(1, 0.3), (2, 3, 7), (2, 3), normal(2, 3, scale=0.1), positive(2, 3)),
    Bad("group_size=2 must divide the 3 channels", GroupNorm(2), (2, 3, 4)),
    Bad("scale must have shape (4,)", GroupNorm(2), (2, 4, 3), (2,)),
    Bad("must have a batch axis and a channel axis", GroupMean(1), (3,)),
    Bad("centre must have shape (2, 2)", GroupMoments(2), (2, 4, 3), (2, 4)),
]

for name, (size, x) in {
    "vector": (3, (3, 6)),
    "image": (2, (2, 6, 5, 4)),
    "one group": (5, (2, 5, 2, 3, 3)),
    "instances": (1, (3, 19, 7, 6)),
    "empty batch": (2, (0, 4, 3)),
    "large": (7, (5, 35, 21, 19)),
}.items():
    groups, channels = (x[0], x[1] // size), x[1:2]
    moments = groups, normal(*groups, scale=0.1), positive(*groups)
    CASES += [
        Case(name, GroupNorm(size), x, channels, channels),
        Case(name, GroupMean(size), x),
        Case(name, GroupMoments(size), x, groups),
        Case(name, GroupNormalize(size), x, *moments, channels, channels),
    ]
