from ...ops import Arange, Gather, Resample, Scatter, TopK
from ...ops.tables import padding, resizing, taking, tiling
from .base import Bad, Case, integers, ties


def resized(mode: str, *pairs: tuple[int, int]) -> Resample:
    coordinates = "asymmetric" if mode == "nearest" else "half_pixel"
    return Resample((None, *[resizing(size, count, mode, coordinates) for size, count in pairs]))


CASES = [
    *[
        Case(mode, Resample((None, padding(5, 2, 1, mode), padding(4, -1, 3, mode))), (2, 3, 5, 4))
        for mode in ("reflect", "edge", "wrap")
    ],
    Case("constant", Resample((padding(3, 0, 2), None, padding(4, 5, -1)), 1.5), (2, 3, 5, 4)),
    Case("tiles", Resample((tiling(2, 5), tiling(1, 3), tiling(4, 3))), (2, 2, 1, 4)),
    Case("every other, backwards", Resample((None, taking(7, [6, 4, 2, 0]))), (3, 2, 7)),
    Case("repeated indices", Resample((taking(4, [3, 0, -1, 3]), None)), (3, 4, 21)),
    Case("nearest", resized("nearest", (3, 6), (4, 8)), (2, 19, 3, 4)),
    Case("nearest volume", resized("nearest", (2, 4), (3, 7), (4, 3)), (2, 3, 2, 3, 4)),
    Case("bilinear", resized("linear", (3, 6), (4, 8)), (2, 19, 3, 4)),
    Case("trilinear", resized("linear", (2, 4), (3, 5), (5, 3)), (1, 2, 2, 3, 5)),
    Case("bicubic", resized("cubic", (4, 9), (5, 4)), (2, 2, 4, 5)),
    Case("area", resized("area", (7, 3), (5, 1)), (2, 3, 7, 5)),
    Case("large", resized("linear", (21, 42), (19, 38)), (3, 35, 21, 19)),
    Case("empty batch", resized("nearest", (3, 6)), (0, 2, 3)),
    Case("integers", Resample((padding(4, 1, 2),), 7), integers(5, 3, 4)),
    Bad("do not fit the dims (5,)", Resample((tiling(4, 8),)), (2, 5)),
    Case("positions", Arange((3, 5), 1, 2)),
    Case("samples", Arange((4,), 0)),
    Case("entries", Gather(1), (2, 3, 5, 4), integers(5, 2, 3, 7, 4)),
    Case("rows", Gather(), (3, 6, 20), integers(6, 3, 4, 1)),
    Case("columns", Gather(-1), (3, 4, 6), integers(6, 3, 1, 9, dtype="int32")),
    Case("from the end", Gather(), (2, 3), [[-1, 0], [2, -3]]),
    Case("outside", Gather(0, "zero"), (2, 3), [[-1, 0, 3], [2, 2, 99]]),
    Case("integers", Gather(), integers(9, 2, 5), integers(5, 2, 3)),
    Bad("indices must be between -3 and 2, got 3", Gather(), (1, 3), [[3]]),
    Bad("indices must hold integers", Gather(), (1, 3), [[1.0]], error=TypeError),
    Bad("do not fit dims (3, 4)", Gather(), (2, 3, 4), integers(3, 2, 3, 2)),
    Case("entries", Scatter(5, 1), (2, 3, 7, 4), integers(5, 2, 3, 7, 4)),
    Case("rows", Scatter(6), (3, 9, 20), integers(6, 3, 9, 1)),
    Case("one hot", Scatter(4, -1), (3, 5, 1), integers(4, 3, 5, 1)),
    Case("outside", Scatter(3, 0, "zero"), (2, 3), [[-1, 0, 3], [2, 2, 99]]),
    Bad("indices must be between -3 and 2, got -4", Scatter(3), (1, 1), [[-4]]),
    Bad("3 entries need as many indices, got 2", Scatter(3), (1, 3), [[0, 1]]),
    Case("classes", TopK(3), (4, 11)),
    Case("ties", TopK(4, 1), ties(2, 3, 9, 2)),
    Case("all", TopK(5, -1), (2, 3, 5)),
    Bad("k=4 is more than the 3 entries", TopK(4), (2, 3)),
]
