from ...ops import BatchSum, CumulativeSum, Reduce
from .base import SHAPES, Bad, Case, integers, normal, ties

LINEAR = ("sum", "mean")
CASES = [
    *[Case(f"{mode} of a sample", Reduce(mode), (3, 4, 5)) for mode in (*LINEAR, "max", "min", "product")],
    *[Case(f"{mode} of pixels", Reduce(mode, (1, 2), True), (2, 19, 5, 4)) for mode in (*LINEAR, "max")],
    *[
        Case(f"{mode} of dims apart", Reduce(mode, (0, -1)), (2, 3, 4, 2))
        for mode in ("sum", "min", "product")
    ],
    *[Case(name, Reduce("mean", (0,)), shape) for name, shape in SHAPES.items()],
    Case("last dim", Reduce("sum", (-1,), True), (2, 3, 70)),
    Case("no dims", Reduce("sum", ()), (2, 3)),
    Case("long", Reduce("mean"), normal(1, 70001, mean=100)),
    Case("product with zeros", Reduce("product", (1,)), ties(4, 5, 3)),
    Case("ties", Reduce("max", (0,)), ties(3, 6, 4), training=False),
    Case("integers", Reduce("sum", (0,)), integers(9, 2, 5, 3)),
    Bad("mode must be one of", Reduce("median"), (2, 3)),
    Bad("names a dim twice", Reduce("sum", (1, -1)), (2, 3, 4)),
    Bad("axis=2 is not one of the 2 dims", Reduce("sum", (2,)), (2, 3, 4)),
    Bad("no entries have no max", Reduce("max"), (2, 0)),
    Case("image", BatchSum(), (5, 3, 4, 2)),
    Case("scalars", BatchSum(), (7,)),
    Case("empty batch", BatchSum(), (0, 3)),
    Case("time", CumulativeSum(), (2, 7, 3)),
    Case("exclusive", CumulativeSum(-1, exclusive=True), (2, 3, 5)),
    Case("reverse", CumulativeSum(1, reverse=True), (2, 3, 5, 4)),
    Case("exclusive of one, reversed", CumulativeSum(0, True, True), (2, 1, 3)),
    Case("integers", CumulativeSum(), integers(2, 3, 9)),
]
CASES += [Case("mean of many pixels", Reduce("mean", (1, 2)), (1, 35, 23, 22))]
