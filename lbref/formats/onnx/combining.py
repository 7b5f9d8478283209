"""Several views in one layer. They must have the batch in the same place, or not at all."""

import itertools
from collections.abc import Sequence
from typing import Any

from ... import layers
from ...layers import Layer
from .moves import reshape
from .sizes import agreed
from .views import BatchAxisError, View, broadcast_shape, dims_of, number, per_sample


def aligned(*views: View) -> list[View]:
    """With the same axes, so that their layers have the same dims but for those of size 1."""
    wide = [x.widened(max(x.ndim for x in views)) for x in views]
    lead = next((x for x in wide if x.batch_axis is not None), None)
    if lead is None:
        return wide
    for x in wide:
        shared = x.batch_axis is None and x.shape[lead.batch_axis] == 1
        if not shared and _batch_place(x) != _batch_place(lead):
            shapes = " and ".join(str(x.shape) for x in views)
            raise BatchAxisError(
                f"shapes {shapes} have the batch in different places, or it broadcasts the batch"
            )
    return [x.batched(lead.batch_axis) if x.batch_axis is None and lead.share == 1 else x for x in wide]


def _batch_place(x: View) -> tuple[Any, ...]:
    return x.batch_axis, x.share == 1, dims_of([x.outer])


def entrywise(make: Any, *operands: Any) -> View:
    """The layer that ``make`` builds from views and numbers, which broadcast as in ONNX."""
    given = [x if isinstance(x, View) else number(x) for x in operands]
    views = aligned(*given)
    shape = broadcast_shape(*[x.shape for x in views])
    dims, outer = dims_of(per_sample(shape)), next((x.outer for x in views if x.outer != 1), 1)

    def parent(x: View, original: View) -> Layer:
        """Layers broadcast too, so the axes of size 1 that widening added can go again."""
        if x.layer.dims == dims and x.shape == original.shape:
            return x.layer
        return reshape(x.layer, list(itertools.dropwhile(lambda n: n == 1, x.layer.dims)))

    return View(reshape(make(*map(parent, views, given)), dims), shape, outer)


def joined(views: Sequence[View], axis: int) -> View:
    """Along an axis. One that has no batch axis joins every sample."""
    first, *rest = views = aligned(*views)
    dim, total = first.dim(axis), sum(x.shape[axis] for x in views)
    for x in rest:
        for other, (a, b) in enumerate(zip(first.sizes, x.sizes)):
            if other != dim:
                agreed(a, b)
    layer = layers.Concatenation([x.layer for x in views], axis=dim) if rest else first.layer
    return first.holding(layer, {first.axis(axis): total})
