"""What the families share."""

from collections.abc import Callable
from math import prod
from typing import Any, Protocol

import numpy as np

from .... import layers
from ....layers import Dims, Layer
from ....layers.entrywise import as_layer
from ....ops import Array, Shape
from ....ops.base import require
from ...contents import supported

Options = dict[str, Any]


class Out(Protocol):
    """The file that is being written. ``add`` appends a layer or an operator, and returns its name."""

    dtype: np.dtype

    def add(self, kind: str, *parents: str, **fields: Any) -> str: ...
    def transposed(self, layer: Layer) -> bool: ...


class Native(Layer):
    """A layer or an operator of LBANN's among the layers that a writer returns. It is never computed."""

    def __init__(
        self, kind: str, dims: Dims, /, *parents: Layer, hint: Layer | None = None, **fields: Any
    ) -> None:
        self.native, self.fields, self.output_types = kind, fields, [(dims, np.dtype(float))]
        super().__init__(hint, *parents)

    def _probe(self) -> Any:
        return self.output_types


def write_native(out: Out, layer: Native, hint: str | None, *parents: str) -> str:
    return out.add(layer.native, *parents, hint_layer=hint, **layer.fields)


def words(text: str) -> list[str]:
    return text.split()


def fields(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


def wrapped(p: Any, name: str, default: Any) -> Any:
    return getattr(p, name).value if p.HasField(name) else default


def fixed(x: Layer) -> Shape:
    supported(None not in x.dims, f"LBANN needs fixed dims here, not {x.dims}: give input_dims")
    return x.dims  # type: ignore[return-value]


def like(x: Layer, dims: Any) -> Layer:
    """LBANN's losses compare flattened samples, and its scalars have dims (1,) where ours have none."""
    return x if x.dims == dims else layers.Reshape(x, dims)


def flat(x: Layer) -> Layer:
    return x if len(x.dims) == 1 else layers.Reshape(x, -1)


def alike(*parents: Layer) -> list[Layer]:
    """LBANN's entrywise layers do not broadcast. They need parents of one size, and give the first's dims."""
    dims = next((x.dims for x in parents if x.dims), ())
    for x in (x for x in parents if x.dims != dims):
        fits = None not in x.dims + dims and prod(x.dims) == prod(dims)  # type: ignore[arg-type]
        require(fits, f"its parents must have one size, got dims {dims} and {x.dims}")
    return [like(x, dims) for x in parents]


def broadcast(x: Any, layer: Layer) -> Layer:
    """``x`` with the dims of ``layer``. If some are free, they come from a parent that has them all."""
    if x.dims == layer.dims:
        return x
    hint = next(
        (parent for parent in layer.parents if parent.dims == layer.dims and None in parent.dims), None
    )
    dims = fixed(layer) if hint is None else None
    if isinstance(x, layers.Constant):
        return Native("constant", layer.dims, hint=hint, value=x.value, num_neurons=dims)
    x = like(x, (1,) * (len(layer.dims) - len(x.dims)) + x.dims)
    return x if x.dims == layer.dims else Native("tessellate", layer.dims, x, hint=hint, dims=dims)


def constant(values: Array) -> Layer:
    return as_layer(np.asarray(values, float))


def indices(x: Layer) -> Layer:
    """LBANN rounds down. What is far out of any range stays so, and within what an integer can hold."""
    return x if x.integer else layers.Cast(layers.Select(abs(x) < 2.0**31, layers.Floor(x), -1.0), "int64")


def along(x: Layer, axis: int, change: Callable[[Layer], Layer]) -> Layer:
    """Apply ``change`` to ``x`` as a matrix with a row for each index of a dim. It may add or drop rows."""
    axis, rank = axis % len(fixed(x)), len(x.dims)
    x = layers.Transpose(x, (axis, *range(axis), *range(axis + 1, rank))) if axis else x
    y = change(like(x, (x.dims[0], prod(fixed(x)[1:]))))
    y = like(y, (y.dims[0], *x.dims[1:]))
    return layers.Transpose(y, (*range(1, axis + 1), 0, *range(axis + 1, rank))) if axis else y


def hinted(own: Any, options: Options) -> Any:
    """A hint layer's dims overwrite the layer's own."""
    return None if "hint_layer" in options else own


def nonzero(value: float) -> float:
    """LBANN takes 0 for "use the default". This is as good as 0, and survives in float32."""
    return float(value) or 1e-37


def plain_reader(kind: Any) -> Callable[..., Layer]:
    return lambda p, options, x: kind(x, **options)


def plain_writer(kind: str, fields: Callable[[Any], dict[str, Any]] = lambda layer: {}) -> Callable[..., str]:
    return lambda out, layer, *parents: out.add(kind, *parents, **fields(layer))


def expansion(build: Callable[..., Layer]) -> Callable[..., Layer]:
    """The writer that builds other layers of ours, with the same result, from a layer and its operands."""
    return lambda out, layer, *names: build(layer, *layer.operands)
