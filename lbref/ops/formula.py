"""What an entrywise function is: a formula for its value, and one for its gradients.

The subclasses in ``arithmetic.py``, ``elementary.py``, ``logic.py`` and ``activations.py`` are the one table
of such functions. On arrays they are the reference. On the symbols of ``tracing.py`` they give the programs
from which the fast backends generate their loops.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .axes import Signature
from .base import Array, Shape, aligned, arguments_of, require, require_shape, sum_to
from .calls import CheckedOp, checked


class Entrywise(CheckedOp):
    """An op whose inputs and output share one shape, and whose entries do not interact."""

    can_run_inplace = True

    def declare_axes(self, *shapes: Any) -> Signature | str:
        return f"{', '.join(['...'] * len(shapes))} -> ..."

    def output_shapes(self, *shapes: Shape) -> tuple[Shape]:
        require(len(set(shapes)) == 1, f"the inputs must have one shape, got {', '.join(map(str, shapes))}")
        return (shapes[0],)


def padded_shape(shape: Shape, ndim: int) -> Shape:
    """The shape of an ``aligned`` array."""
    return (*shape[:1], *[1] * (ndim - len(shape)), *shape[1:])


def broadcast_shape(*shapes: Shape) -> Shape:
    """The batch axes are matched with each other, and the dims of a sample as in NumPy."""
    try:
        return np.broadcast_shapes(*[padded_shape(shape, max(map(len, shapes))) for shape in shapes])
    except ValueError:
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast") from None


@dataclass(frozen=True)
class Formula(Entrywise):
    """A function of each entry of its inputs, whose dims broadcast as in NumPy. A subclass writes

    - ``value(self, *inputs)``;
    - ``gradients(self, dy, ...)``, which takes by name those inputs that it reads, and ``y`` if it reads the
      output. It returns a gradient for each input, or None for one that has none. A step function leaves
      the method out.

    Both are NumPy on arrays of one dtype, with ``np.where`` in place of ``if``.
    """

    value: ClassVar[Callable[..., Any]]
    gradients: ClassVar[Callable[..., Any]]
    #: Whether ``value`` gives integers for integers, so that a ``Composite`` may compute it in int64.
    keeps_integers: ClassVar[bool] = False

    class Saved(NamedTuple):
        inputs: tuple[Any, ...]  # None for those that the gradients do not read
        y: Any
        shapes: tuple[Shape, ...]
        real: tuple[bool, ...]  # an integer input has no gradient

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        if "value" not in own and "gradients" not in own:
            return

        @functools.wraps(cls.value)  # so that the inputs have their names
        def forward(self: Formula, *inputs: Array) -> tuple[Array, Formula.Saved]:
            return self.evaluate(inputs)

        differentiable = hasattr(cls, "gradients")
        derived = {
            "forward": checked(forward),
            "differentiable": differentiable,
            "backward_needs": tuple(arguments_of(cls.gradients).args[2:]) if differentiable else (),
            "declare_axes": cls.declare_axes,
            "traceable": "forward" not in own and cls.backward is Formula.backward,
        }
        for name in derived.keys() - own.keys():
            setattr(cls, name, derived[name])

    def evaluate(self, inputs: Sequence[Array]) -> tuple[Array, Saved]:
        dtype: Any = self.output_dtypes(*[x.dtype for x in inputs])
        shapes = tuple(x.shape for x in inputs)
        ndim = max(map(len, shapes))
        operands = [(x if x.ndim == ndim else aligned(x, ndim)).astype(dtype, copy=False) for x in inputs]
        with np.errstate(all="ignore"):  # np.where computes both of its choices
            y = self.value(*operands)
        y = y.astype(dtype, copy=any(y is x for x in operands))
        names, needs = self.input_names(len(inputs)), self.backward_needs
        *kept, output = [
            x if needs is None or n in needs else None for n, x in zip((*names, "y"), (*operands, y))
        ]
        return y, self.Saved(tuple(kept), output, shapes, tuple(x.dtype.kind == "f" for x in inputs))

    def backward(self, saved: Saved, dy: Array) -> tuple[Any, ...]:
        require_shape("dy", dy.shape, broadcast_shape(*saved.shapes))
        with np.errstate(all="ignore"):
            shares = self.shares(dy, saved.inputs, saved.y)

        def total(share: Any, shape: Shape) -> Array:
            """An entry that was used many times gets the sum of those gradients."""
            if share is None:
                return np.zeros_like(dy, shape=shape)
            return share if share.shape == shape else sum_to(shape, share)

        return tuple(total(*pair) if real else None for *pair, real in zip(shares, saved.shapes, saved.real))

    def shares(self, dy: Any, inputs: Sequence[Any], y: Any) -> Sequence[Any]:
        """What each entry of the output adds to the gradient of each input, or None."""
        if not self.differentiable:
            return [None] * len(inputs)
        known = dict(zip(self.input_names(len(inputs)), inputs), y=y)
        shares = self.gradients(dy, *[known[name] for name in arguments_of(type(self).gradients).args[2:]])
        return shares if isinstance(shares, tuple) else [shares] * len(inputs)

    def declare_axes(self, *shapes: Any) -> Signature | str:
        term = "..." if len(set(shapes)) == 1 else "n..."
        return f"{', '.join([term] * len(shapes))} -> {term}"

    def output_shapes(self, *shapes: Shape) -> tuple[Shape]:
        return (broadcast_shape(*shapes),)


def is_formula(kind: type) -> bool:
    """Whether ``value`` and ``gradients`` define it. A subclass with another ``forward`` is no formula."""
    return vars(kind).get("traceable", False)


@dataclass(frozen=True)
class Composite(Formula):
    """Several formulas as one. Each step is a formula and its operands, and the last gives the output.

    An operand is an input "x0", "x1", ..., the result of an earlier step "t0", "t1", ..., or a number. So
    ``1 - exp(x)`` is ``((Exp(), "x0"), (Subtract(), 1, "t0"))``. Integers stay integers if they can.
    """

    steps: tuple[tuple[Any, ...], ...]

    backward_needs = None  # it computes its steps again
    integer_inputs = None

    def value(self, *x: Array) -> Array:
        return self.results(x)[f"t{len(self.steps) - 1}"]

    def results(self, inputs: Sequence[Any]) -> dict[Any, Any]:
        """The value of every operand."""
        dtype = inputs[0].dtype
        known: dict[Any, Any] = {f"x{i}": x for i, x in enumerate(inputs)}
        for i, (op, *operands) in enumerate(self.steps):
            known |= {number: dtype.type(number) for number in operands if not isinstance(number, str)}
            known[f"t{i}"] = op.value(*map(known.get, operands)).astype(dtype, copy=False)
        return known

    def gradients(self, dy: Any, *inputs_and_y: Any) -> tuple[Any, ...]:
        *inputs, y = inputs_and_y
        last = f"t{len(self.steps) - 1}"
        known, totals = self.results(inputs) | {last: y}, {last: dy}
        for i, (op, *operands) in reversed(list(enumerate(self.steps))):
            if f"t{i}" in totals:
                shares = op.shares(totals[f"t{i}"], list(map(known.get, operands)), known[f"t{i}"])
                for name, share in zip(operands, shares):
                    if share is not None:
                        totals[name] = totals[name] + share if name in totals else share
        return tuple(totals.get(f"x{i}") for i in range(len(inputs)))

    def shares(self, dy: Any, inputs: Sequence[Any], y: Any) -> Sequence[Any]:
        return self.gradients(dy, *inputs, y)

    @property
    def differentiable(self) -> bool:  # type: ignore[override]
        return self.steps[-1][0].differentiable

    @property
    def keeps_integers(self) -> bool:  # type: ignore[override]
        return all(op.keeps_integers and float not in map(type, operands) for op, *operands in self.steps)

    def output_shapes(self, *shapes: Shape) -> tuple[Shape]:
        known = {f"x{i}" for i in range(len(shapes))}
        unread = set(known)
        for i, (op, *operands) in enumerate(self.steps):
            names = {name for name in operands if isinstance(name, str)}
            require(names and names <= known, f"{op} must read some of {sorted(known)}, not {operands}")
            known, unread = known | {f"t{i}"}, unread - names | {f"t{i}"}
        require(len(unread) == 1, f"only the last result may be left unread, not {sorted(unread)}")
        return super().output_shapes(*shapes)

    def output_dtypes(self, *dtypes: Any) -> np.dtype:
        otherwise = np.dtype(np.int64 if self.keeps_integers else np.float64)
        return next((dtype for dtype in dtypes if dtype.kind == "f"), otherwise)
