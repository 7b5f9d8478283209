"""ONNX's Reshape, which may merge the batch with other axes or take it out of them again."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from ...ops.base import require
from ..contents import supported
from .moves import reshape
from .sizes import BATCH, agreed, free, has_batch, quotient, substituted, symbol, unknown, unknowns
from .views import BatchAxisError, View, shaped_like


def regrouped(x: View, target: Sequence[Any], batch: int | None, known: Iterable[View]) -> View:
    """``x`` in the shape ``target``, which may have a -1. ``batch`` is the batch size, if that is fixed."""
    count = batch or BATCH
    old, new = ([substituted(size, {"batch": count}) for size in shape] for shape in (x.shape, target))
    require(new.count(-1) < 2 and all(free([n]) or n >= -1 for n in new), f"it cannot reshape to {target}")
    supported(0 not in new, f"a tensor of shape {target} is empty")
    mixing = BatchAxisError(f"shape {list(target)} does not keep the samples of shape {x.shape} apart")
    misfit = ValueError(f"it cannot reshape {x.shape} to {target}") if x.batch_axis is None else mixing

    # A graph may take a length from one tensor for another's, as from the mask's for the tokens'.
    lost, found = _only_in(old, new), _only_in(new, old)
    same = dict(zip(lost, map(symbol, found))) if len(lost) == len(found) else {}
    total, rest = substituted(prod(old), same), prod(size for size in new if size != -1)
    if -1 in new:
        if not (missing := _missing_size(total, rest)):
            raise misfit
        new[new.index(-1)] = missing
    elif has_batch(total) != has_batch(rest):
        raise mixing
    elif not (lost and found):
        try:
            agreed(*[substituted(size, {"batch": 1}) for size in (total, rest)])
        except ValueError:
            raise misfit from None

    outer = 1
    if x.batch_axis is not None:
        before = substituted(prod(old[: x.batch_axis]) * x.outer, same)
        if not (places := _batch_places(new, before, count)):
            raise mixing
        axis, outer, share = min(places, key=lambda place: _unlikeliness(x, target, *place))
        new[axis] = share * BATCH
    y = x.reshaped(new, outer, known)
    if same and -1 in target:  # the guess is checked when the model runs
        y = y._replace(layer=reshape(x.layer, y.layer.dims, shaped_like(free(y.sizes), known)))
    return y


def _only_in(shape: Sequence[Any], other: Sequence[Any]) -> list[str]:
    return [name for name in unknowns(*shape) if name not in (*unknowns(*other), "batch")]


def _missing_size(total: Any, rest: Any) -> Any:
    """total / rest, or None if they are known not to divide."""
    if exact := quotient(total, rest):
        return exact
    batches = BATCH if has_batch(total) and not has_batch(rest) else 1
    own = quotient(total, batches)
    return batches * unknown("Div", own, rest) if free([own, rest]) else None


def _batch_places(shape: Sequence[Any], before: Any, count: Any) -> list[tuple[int, Any, Any]]:
    """Each axis that can hold the ``count`` samples, with its ``View.outer`` and its ``View.share``.

    The samples stay apart if the sizes in front of the batch still multiply to ``before``.
    """
    return [
        (axis, outer, outer * inner)
        for axis, size in enumerate(shape)
        if (outer := quotient(before, prod(shape[:axis]))) and (inner := quotient(size, outer * count))
    ]


def _unlikeliness(x: View, target: Sequence[Any], axis: int, outer: Any, share: Any) -> tuple[Any, ...]:
    """With a fixed batch of 1, several axes fit. All are right, but later nodes may suit only one."""
    merged, last = share != 1, axis == len(target) - 1
    return merged, target[axis] != BATCH, merged and last, outer != 1, abs(axis - x.batch_axis), axis
