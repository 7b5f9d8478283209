"""A user's own code, in whatever form and array library it comes, as something that can be checked."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..backend import Unsupported
from ..ops import Op
from ..ops.base import as_tuple


@dataclass(frozen=True)
class Functions:
    """Plain ``forward(*inputs) -> y`` and ``backward(dy, *inputs) -> gradients``, one for each input.

    The pair ``(forward, backward)`` is short for this. With several outputs, y and dy are tuples. As the twin
    of an op, a function that has a parameter called ``op`` is given the op, and so its settings. It may raise
    ``NotImplementedError`` for those it does not cover. ``asarray`` turns NumPy arrays into what the
    functions take, such as ``cupy.asarray``.

    If backward's first parameter is ``saved``, ``cache`` or ``ctx``, the two work like an op's methods:
    ``forward(*inputs) -> (y, saved)`` and ``backward(saved, *dys)``.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    asarray: Callable[[Any], Any] | None = None

    @property
    def saves(self) -> bool:
        first = self.backward and next(iter(signature(self.backward).parameters), None)
        return first in ("saved", "cache", "ctx")


def signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # compiled functions, such as torch's, may not say what they take
        return inspect.signature(lambda *inputs: None)


def to_numpy(x: Any) -> Any:
    """Any library's tensor on the host. NumPy has no bfloat16 of its own, so that comes in float32."""
    if hasattr(x, "detach"):
        return (x.float() if str(x.dtype) == "torch.bfloat16" else x).numpy(force=True)
    if x is None:
        return None
    x = np.asarray(x.get() if hasattr(x, "get") and hasattr(x, "__cuda_array_interface__") else x)
    return x.astype(np.float32) if x.dtype.kind == "V" and x.dtype.name == "bfloat16" else x


def library_of(inputs: Sequence[Any]) -> Callable[[Any], Any] | None:
    """How to make more arrays like ``inputs``, if they are not NumPy's."""
    for x in inputs:
        if hasattr(x, "detach"):
            return partial(sys.modules["torch"].asarray, device=x.device)
        if hasattr(x, "__cuda_array_interface__"):
            return sys.modules["cupy"].asarray
    return None


class Subject:
    """One face for an op, an object with an op's two methods, and plain functions. It may twin ``op``."""

    def __init__(self, code: Any, op: Op | None = None, asarray: Callable[[Any], Any] | None = None) -> None:
        if isinstance(code, tuple | list) or (callable(code) and not hasattr(code, "forward")):
            code = Functions(*as_tuple(code))
        if isinstance(code, type) or not callable(getattr(code, "forward", None)):
            raise TypeError(
                f"expected an op, such as ops.Relu(), or a pair (forward, backward), got {code!r}"
            )
        self.code, self.op, self.plain = code, op, isinstance(code, Functions)
        self.saves = not self.plain or code.saves
        self.asarray = (code.asarray if self.plain else None) or asarray
        self.name = getattr(code.forward, "__name__", "forward") if self.plain else type(code).__name__
        self.has_backward = getattr(code, "backward", None) is not None
        self._forward = self._given_op(code.compute if isinstance(code, Op) else code.forward)
        self._backward = self._given_op(code.backward) if self.has_backward else None
        #: What the code wrote to although it may only read it: (which pass, which argument).
        self.overwritten: set[tuple[str, str]] = set()

    def _given_op(self, function: Callable[..., Any]) -> Callable[..., Any]:
        takes_op = self.plain and "op" in signature(function).parameters
        return partial(function, op=self.op) if takes_op and self.op else function

    def input_names(self, count: int) -> tuple[str, ...]:
        if isinstance(self.op or self.code, Op):
            return (self.op or self.code).input_names(count)
        parameters = signature(self.code.forward).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return tuple(names[i] if i < len(names) else f"x{i}" for i in range(count))

    def present(self, inputs: Sequence[Any]) -> list[Any]:
        """Absent inputs are left off the end, so that the code need not know of options it does not have."""
        inputs = list(inputs)
        while inputs and inputs[-1] is None and not isinstance(self.code, Op):
            inputs.pop()
        return inputs

    def require_takes(self, inputs: Sequence[Any]) -> None:
        given = self.present(inputs)
        try:
            signature(self._forward).bind(*given)
        except TypeError:
            names = ", ".join(self.input_names(len(given)))
            raise Unsupported(f"{self.name} does not take {names}") from None

    def forward(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], Any]:
        """The code's forward pass, on arrays of its own kind."""
        return self.call(self.present(inputs), {})

    def call(self, given: Sequence[Any], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
        result = self._forward(*given, **keywords)
        if not self.saves:
            return as_tuple(result), given
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"{self.name}.forward must return (y, saved), got {type(result).__name__}")
        return as_tuple(result[0]), result[1]

    def backward(self, saved: Any, dys: Sequence[Any], count: int) -> list[Any]:
        if self._backward is None:
            raise Unsupported(f"{self.name} has no backward pass: give its backward function too")
        arguments = (saved, *dys) if self.saves else (tuple(dys) if len(dys) > 1 else dys[0], *saved)
        return [*as_tuple(self._backward(*arguments)), *[None] * count][:count]

    def lend(self, arrays: Sequence[Any]) -> list[Any]:
        """Row-major copies for the code to use, so that it cannot spoil the originals."""
        copies = [x if x is None else np.array(x, order="C") for x in arrays]
        return [x if x is None else self.asarray(x) for x in copies] if self.asarray else copies

    def watch(self, phase: str, names: Sequence[str], lent: Sequence[Any], originals: Sequence[Any]) -> None:
        """Note which of the arrays that were lent have been written to."""
        for name, copy, original in zip(names, lent, originals):
            if copy is not None and to_numpy(copy).tobytes() != original.tobytes():
                self.overwritten.add(("forward" if ("forward", name) in self.overwritten else phase, name))
