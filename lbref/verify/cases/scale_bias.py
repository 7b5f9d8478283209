from ...ops import ChannelwiseScaleBias, EntrywiseScaleBias
from .base import SHAPES, Bad, Case

CASES = [
    *[Case(name, EntrywiseScaleBias(), x, x[1:], x[1:]) for name, x in SHAPES.items()],
    *[Case(name, ChannelwiseScaleBias(), x, x[1:2], x[1:2]) for name, x in SHAPES.items()],
    Case("long batch", EntrywiseScaleBias(), (3001, 5), (5,), (5,)),
    Bad("scale must have shape (3, 4)", EntrywiseScaleBias(), (2, 3, 4), (4,), (3, 4)),
    Bad("bias must have shape (3,)", ChannelwiseScaleBias(), (2, 3, 4), (3,), (4,)),
]
