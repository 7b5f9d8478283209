"""Python's operators on layers: ``h + g``, ``2 * h``, ``h > 0``. Only ``==`` and ``!=`` compare identity."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..pytorch_names import attribute_hint


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        from .. import layers

        return getattr(layers, name)(*(operands[::-1] if reflected else operands))

    return method


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


class Operators:
    #: NumPy then leaves ``np.float32(1) + layer`` to the layer.
    __array_ufunc__ = None

    __add__, __radd__ = _both_ways("Add")
    __sub__, __rsub__ = _both_ways("Subtract")
    __mul__, __rmul__ = _both_ways("Multiply")
    __truediv__, __rtruediv__ = _both_ways("Divide")
    __floordiv__, __rfloordiv__ = _both_ways("FloorDivide")
    __mod__, __rmod__ = _both_ways("Mod")
    __pow__, __rpow__ = _both_ways("Pow")
    __matmul__, __rmatmul__ = _both_ways("MatMul")
    __and__, __rand__ = _both_ways("LogicalAnd")
    __or__, __ror__ = _both_ways("LogicalOr")
    __xor__, __rxor__ = _both_ways("LogicalXor")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("Less", "LessEqual", "Greater", "GreaterEqual"))
    __neg__, __abs__, __invert__ = map(_operator, ("Negative", "Abs", "LogicalNot"))

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{attribute_hint(name)}")
