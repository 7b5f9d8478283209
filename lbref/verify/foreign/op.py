"""A callable as an op: its library's autograd is the backward pass."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from ...backend import Unsupported
from ...ops import Array, Op
from ..functions import Functions, Subject, to_numpy
from ..kernels.tolerance import EPS
from ..kernels.twins import FORWARD_ONLY
from . import callables
from .arguments import Arguments, Slot
from .forms import Form
from .library import Library, Move, Pullback, Tensors, library_name, loaded, named
from .trees import leaves

#: Who is asking. A reference runs in float64 on row-major tensors, and a kernel on tensors like the user's.
ROLES = REFERENCE, KERNEL, GRADCHECK = "reference", "kernel", "gradcheck"


@dataclass
class Saved:
    inputs: dict[str, Array]
    tensors: Tensors
    outputs: Tensors
    pullback: Pullback | None
    move: Move | None = None

    def moved(self, move: Move) -> "Saved":
        """As if what autograd saved had been rounded."""
        return replace(self, move=move)


class Foreign(Op):
    """``code(*arguments)`` as a function of the arrays ``names``. ``code`` may also be a pair of functions.

    Its outputs are the tensors that it returns or, if it returns none, the inputs that it writes to. Other
    inputs that it is meant to write to, such as running statistics, follow as ``state``.
    """

    output_names: tuple[str, ...] = ()  # type: ignore[misc]

    def __init__(
        self,
        code: Any,
        arguments: Arguments,
        weights: dict[int, str],
        role: str,
        seed: int,
        op: Op | None = None,
    ) -> None:
        self.code, self.arguments, self.weights, self.role, self.seed = code, arguments, weights, role, seed
        self.name, self.names = callables.title(code), list(arguments.arrays)
        self.wanted: Collection[str] = arguments.variables
        self.by_hand = not callables.is_lone_callable(code)
        self.subject = Subject(code if self.by_hand else Functions(callables.callable_of(code)), op)
        self.wide = role == REFERENCE or (role == GRADCHECK and self._all_float64())
        self.library: Library | None = None
        self.state: list[str] = []
        #: The outputs that have no gradient, by position.
        self.detached: set[int] = set()
        #: How upstream gradients are laid out: one of ``LAYOUTS``, or "" for row-major.
        self.layout = ""
        self.overwritten: set[tuple[str, str]] = set()
        self._settled = self.has_autograd = False

    def _all_float64(self) -> bool:
        return all(self.arguments.forms[name].dtype == "float64" for name in self.arguments.reals)

    def input_names(self, count: int) -> tuple[str, ...]:
        return tuple(self.names)

    @property
    def label(self) -> str:
        owner = self.library.name if self.library else "numpy"
        return f"{'user' if owner == 'numpy' else owner}:{self.name}"

    @property
    def constants(self) -> list[str]:
        return [name for name in self.names if name not in self.wanted]

    @property
    def _differentiated(self) -> Collection[str]:
        return () if self.by_hand else self.wanted

    def forward(self, *arrays: Any) -> tuple[tuple[Array, ...], Saved]:
        inputs = {name: x for name, x in zip(self.names, arrays) if x is not None}
        saved = (
            self._run(self.library, inputs, self._differentiated) if self.library else self._first_run(inputs)
        )
        if self.role == KERNEL or not self._settled:
            self._settle(saved)
        written = {name: saved.tensors[name] for name in self._written if not saved.outputs}
        saved.outputs = (saved.outputs or written) | {f"new {k}": saved.tensors[k] for k in self.state}
        return tuple(map(_array, saved.outputs.values())), saved

    def backward(self, saved: Saved, *dys: Array) -> list[Any]:
        if (
            saved.pullback is None
            or self.library is None
            or (len(self.detached) == len(dys) and self.role != KERNEL)
        ):
            raise Unsupported(self.no_backward())
        given = {name: dy for i, (name, dy) in enumerate(zip(saved.outputs, dys)) if i not in self.detached}
        lent = {
            name: self.library.tensor(dy, self._form_of(saved.outputs[name])) for name, dy in given.items()
        }
        watched = {} if self.role == REFERENCE else {f"d{name}": dy for name, dy in lent.items()}
        watched |= {} if self.role == REFERENCE else {k: saved.tensors[k] for k in saved.inputs}
        before = {name: np.array(to_numpy(x)) for name, x in watched.items()}
        found = saved.pullback(saved.outputs, lent, saved.move) if lent else {}
        self.overwritten |= {("backward", k) for k, x in watched.items() if _differs(x, before[k])}
        if self.role != GRADCHECK:  # to autograd, None is a gradient of zeros
            found |= {k: np.zeros(saved.inputs[k].shape) for k in self.wanted if found.get(k) is None}
        return [
            _array(found[k]) if k in self.wanted and found.get(k) is not None else None for k in self.names
        ]

    def no_backward(self) -> str:
        reason = "none of its outputs requires a gradient" if self.detached and self.has_autograd else ""
        advice = "give its backward function too"
        advice = advice if self.role == GRADCHECK else FORWARD_ONLY
        return f"{self.name} has no backward pass{f' ({reason})' * bool(reason)}: {advice}"

    def remarks(self) -> list[str]:
        """What a report should say about how it was run."""
        assert self.library
        differentiated = len(self.detached) < len(self.output_names)
        constants = [
            k for k in self.arguments.reals if k not in self.wanted and k not in self.arguments.weights
        ]
        detached = [
            self.output_names[i]
            for i in sorted(self.detached)
            if i < len(self.output_names) - len(self.state)
        ]
        remarks = {
            f"No gradient was asked for: {', '.join(constants)}.": differentiated and constants,
            f"No gradient comes back from: {', '.join(detached)}.": differentiated and detached,
            f"Narrower dtypes inside {self.name} were widened to float64.": self.library.widened,
            f"{self.name} draws random numbers: every call had the same seed.": self.library.random,
        }
        return [remark for remark, applies in remarks.items() if applies]

    def _first_run(self, inputs: dict[str, Array]) -> Saved:
        """Find its library: the first in which it runs and returns that library's tensors."""
        given = self.arguments
        names = ["torch"] if callables.only_torch(self.code) else [given.library, "numpy", *loaded()]
        attempts = [(name, self._differentiated) for name in dict.fromkeys(names)]
        if self.role == REFERENCE and not self._differentiated and names[0] != "numpy":
            # NumPy code runs on a tensor that requires no gradient, but x.var() then means another thing.
            attempts = [
                (names[0], given.variables),
                *[own for own in attempts if own[0] == "numpy"],
                *attempts,
            ]
        errors, captured = [], callables.captured([self.code, given.positional, given.keywords])
        for name, wanted in attempts:
            library = named(name)(
                self._call, self.wide, self.role == REFERENCE, self.seed, captured, self.weights
            )
            try:
                saved = self._run(library, inputs, wanted)
            except NotImplementedError:
                raise
            except Exception as error:
                errors.append(error)
                continue
            if self.by_hand or all(library_name(y) in (name, None) for y in saved.outputs.values()):
                self.library = library
                return saved
        raise errors[0] if errors else TypeError(f"{self.name} mixes the tensors of several libraries")

    def _call(self, tensors: Tensors) -> Tensors:
        positional, keywords = self.arguments.filled(tensors)
        results, self._kept = self.subject.call(positional, keywords)
        found = leaves(results, lambda y: bool(library_name(y)) or isinstance(y, Number | np.generic))
        names = {path: _output_name(path) for path in found}
        if any(isinstance(result, dict) for result in results):  # JAX sorts keys, and Python does not
            found = dict(sorted(found.items()))
        return {names[path]: y for path, y in found.items()}

    def _run(self, library: Library, inputs: dict[str, Array], wanted: Collection[str]) -> Saved:
        tensors = {name: library.tensor(x, self._form(name, x)) for name, x in inputs.items()}
        if self.subject.asarray:
            tensors = {name: self.subject.asarray(x) for name, x in tensors.items()}
        outputs, pullback = library.vjp(tensors, wanted)
        if self.by_hand:
            pullback = partial(self._by_hand, self._kept) if self.subject.has_backward else None
        return Saved(inputs, tensors, outputs, pullback)

    def _by_hand(self, kept: Any, outputs: Tensors, dys: Tensors, move: Move | None) -> Tensors:
        slots = self.arguments.positional.values()
        gradients = self.subject.backward(kept, [dys.get(k, y * 0) for k, y in outputs.items()], len(slots))
        return {slot.name: dx for slot, dx in zip(slots, gradients) if isinstance(slot, Slot)}

    def _settle(self, saved: Saved) -> None:
        """See what it wrote to, and which of its outputs have gradients."""
        assert self.library
        returned = [to_numpy(y) for y in saved.outputs.values()]
        written = [
            name
            for name, x in saved.inputs.items()
            if _differs(saved.tensors[name], x)
            and not any(np.may_share_memory(y, to_numpy(saved.tensors[name])) for y in returned)
            and not any(y is saved.tensors[name] for y in saved.outputs.values())
        ]
        # With nothing returned, what it wrote is its result. A module's buffers are its own business.
        self._written = [] if returned else [k for k in written if k not in self.arguments.weights]
        others = [name for name in written if name not in self._written]
        if self.role == REFERENCE:
            self.state = others
        elif self.role == KERNEL:
            self.state = [name for name in self.state if name not in self._written]
        spared = {*self.state, *self.arguments.weights, *(self.constants if self.role == GRADCHECK else ())}
        self.overwritten |= {("forward", name) for name in others if name not in spared}
        outputs = saved.outputs or {name: saved.tensors[name] for name in self._written}
        if not outputs:
            raise TypeError(f"{self.name} neither returns a tensor nor writes to one")
        names = [name if returned else f"new {name}" for name in outputs]
        self.output_names = (*names, *[f"new {name}" for name in self.state])
        self.has_autograd = saved.pullback is not None
        carries = [
            self.has_autograd
            and _array(y).dtype.kind == "f"
            and (self.by_hand or self.library.carries_gradient(y))
            for y in outputs.values()
        ]
        self.detached = {i for i in range(len(self.output_names)) if not (i < len(carries) and carries[i])}
        self._settled = True

    def _form(self, name: str, x: Array) -> Form:
        form = self.arguments.forms[name]
        if self.role == REFERENCE:
            return Form("float64" if form.dtype in EPS else form.dtype, (), form.device)
        return form.without_broadcasts() if self.role == GRADCHECK else form

    def _form_of(self, y: Any) -> Form:
        form = named(library_name(y) or "numpy").form(y if library_name(y) else np.asarray(y))
        return form.arranged(self.layout, np.ndim(y)) if self.layout else replace(form, layout=())


def _output_name(path: str) -> str:
    """y, y1 and so on, followed by the path within that result."""
    position, dot, rest = path.partition(".")
    return f"y{position if position != '0' else ''}{dot}{rest}"


def _array(x: Any) -> Array:
    """On the host, with half precision held in float32."""
    x = to_numpy(x)
    return x.astype(np.float32) if x.dtype == np.float16 else x


def _differs(tensor: Any, before: Array) -> bool:
    now = to_numpy(tensor)
    return not np.array_equal(now, before) and not np.array_equal(now, before, equal_nan=True)
