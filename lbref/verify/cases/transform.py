from ...ops import Broadcast, Cast, Concatenation, Constant, Identity, Reshape, Slice, StopGradient, Transpose
from .base import SHAPES, Bad, Case, integers

CASES = [
    *[Case(name, Identity(), shape) for name, shape in SHAPES.items()],
    Case("integers", Identity(), integers(9, 2, 3)),
    Case("image", StopGradient(), (2, 3, 4, 5)),
    Case("to float64", Cast("float64"), (2, 3, 4)),
    Case("from integers", Cast("float32"), integers(9, 2, 3)),
    Case("flatten", Reshape((-1,)), (2, 3, 4, 5)),
    Case("unflatten", Reshape((3, -1, 2)), (2, 24)),
    Case("empty batch", Reshape((2, 3)), (0, 6)),
    Bad("cannot reshape dims (6,) to (4,)", Reshape((4,)), (2, 6)),
    Case("swap", Transpose((1, 0)), (2, 3, 4)),
    Case("rotate", Transpose((1, 2, 0)), (2, 3, 4, 5)),
    Bad("must reorder the dims", Transpose((0, 0)), (2, 3, 4)),
    Case("channels", Slice(0, 1, 3), (2, 5, 3, 2)),
    Case("last step", Slice(0, -1), (2, 5, 3)),
    Case("last axis", Slice(-1, None, -2), (2, 3, 4, 5)),
    Case("nothing", Slice(0, 2, 2), (2, 5)),
    Bad("1:9 is not within 0:5", Slice(0, 1, 9), (2, 5)),
    Case("channels", Concatenation(), (2, 3, 4, 2), (2, 1, 4, 2), (2, 5, 4, 2)),
    Case("last axis", Concatenation(-1), (2, 3, 4), (2, 3, 1)),
    Case("an empty part", Concatenation(), (2, 0), (2, 3)),
    Bad("may differ only along axis 0", Concatenation(), (2, 3, 4), (2, 3, 5)),
    Case("matrix", Broadcast(3), (2, 5)),
    Case("scalar", Broadcast(4), ()),
    Case("image", Constant(1.5, (2, 3, 4, 5), "float32")),
]
