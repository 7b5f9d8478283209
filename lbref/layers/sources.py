"""Layers with no parents."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from ..ops.base import require, require_count
from .base import Dims, Layer, Lowering
from .graph import Tensor, blame


def as_dims(dims: Any, hint_layer: Layer | None = None, free: bool = False, what: str = "dims") -> Any:
    """Dims as a tuple, taken from a hint layer if there is one."""
    require((dims is None) != (hint_layer is None), f"give either {what} or a hint_layer")
    dims = hint_layer.dims if hint_layer is not None else dims if np.iterable(dims) else (dims,)
    return tuple(None if free and size is None else require_count(what, size) for size in dims)


class Input(Layer):
    """Data from outside. None in ``dims`` leaves an axis, such as time, free.

    ``dtype`` says whether it holds integers (kept as int64) or real numbers (kept in the model's dtype).
    ``batch_axis`` says where the batch axis is in the arrays that will be given.
    """

    def __init__(
        self, dims: Sequence[int | None] | int, dtype: Any = None, batch_axis: int = 0, **options: Any
    ):
        with blame(options.get("name") or "Input"):
            self.dims = as_dims(dims, free=True)
            kind = np.dtype(dtype).kind
            require(kind in "fiub", f"dtype must be a floating-point or integer type, got {dtype!r}")
            self.batch_axis = check_batch_axis(batch_axis, self.dims)
        self.output_types = [(self.dims, np.dtype(np.float64 if kind == "f" else np.int64))]
        super().__init__(**options)

    def _probe(self) -> list[tuple[Dims, np.dtype]]:
        return self.output_types


class Constant(Layer):
    """``value`` in every entry of every sample: a real number, or with ``integer`` an integer."""

    def __init__(
        self,
        value: float,
        dims: Any = None,
        hint_layer: Layer | None = None,
        integer: bool = False,
        **options: Any,
    ) -> None:
        self.value, self.dims = (int if integer else float)(value), as_dims(dims, hint_layer)
        require(not integer or self.value == value, f"Constant: {value} is not an integer")
        super().__init__(**options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        dtype = "int64" if isinstance(self.value, int) else emit.dtype.name
        return emit(ops.Constant(self.value, (emit.batch, *self.dims), dtype))  # type: ignore[arg-type]


class WeightsLayer(Layer):
    """Its one weight, ``values``, as every sample's output: a learned initial state, for example."""

    def __init__(self, dims: Any = None, hint_layer: Layer | None = None, **options: Any) -> None:
        self.shape = as_dims(dims, hint_layer)
        super().__init__(**options)

    def setup(self) -> None:
        self.declare("values", self.shape, 0)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        return emit(ops.Broadcast(emit.batch), emit.weight("values"))


def check_batch_axis(axis: int, dims: Dims) -> int:
    require(axis in range(len(dims) + 1), f"batch_axis must be between 0 and {len(dims)}, got {axis!r}")
    return axis
