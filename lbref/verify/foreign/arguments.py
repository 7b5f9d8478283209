"""A call's arguments as an op's inputs: a flat list of named arrays. All else in them is a constant."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...ops import Array
from ...ops.base import require
from ..functions import to_numpy
from ..kernels.tolerance import EPS, rounded
from .callables import unused
from .forms import Form
from .library import Tensors, library_name, loaded, named
from .trees import leaves, mapped


class Slot:
    """Where a tensor goes."""

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass
class Arguments:
    positional: dict[str, Any]
    keywords: dict[str, Any]
    #: The library of the tensors that were given.
    library: str
    arrays: dict[str, Array]
    forms: dict[str, Form]
    #: The tensors whose gradients are checked, and those that belong to modules.
    variables: list[str]
    weights: list[str]
    #: The user's own tensors, which are only ever read.
    originals: dict[str, Any]

    @classmethod
    def of(cls, positional: dict[str, Any], keywords: dict[str, Any]) -> "Arguments":
        """If any tensor requires a gradient, those that do not are constants. Otherwise none is."""
        tensors = leaves(positional | keywords, library_name)
        library = next((name for x in tensors.values() if (name := library_name(x)) != "numpy"), "numpy")
        slots = (mapped(lambda k, x: Slot(k) if k in tensors else x, tree) for tree in (positional, keywords))
        arguments = cls(next(slots), next(slots), str(library), {}, {}, [], [], {})
        for name, x in tensors.items():
            arguments._add(name, x)
        required = [name for name, x in tensors.items() if getattr(x, "requires_grad", False)]
        arguments.variables = required or arguments.reals
        return arguments

    @classmethod
    def of_op(cls, names: Sequence[str], inputs: Sequence[Any]) -> "Arguments":
        """An op's inputs. Absent ones are left off the end."""
        positional = dict(zip(names, inputs))
        while positional and next(reversed(positional.values())) is None:
            positional.popitem()
        return cls.of(positional, {})

    def _add(self, name: str, x: Any) -> None:
        form = named(str(library_name(x))).form(x)
        if form.dtype not in EPS and not form.dtype.startswith(("int", "uint", "bool")):
            raise TypeError(
                f"{name} must hold integers, booleans or floats of 16 bits or more, got {form.dtype}"
            )
        self.originals[name], self.forms[name], self.arrays[name] = x, form, to_numpy(x)

    @property
    def reals(self) -> list[str]:
        return [name for name, form in self.forms.items() if form.dtype in EPS]

    def adopt(self, captured: dict[str, Any]) -> dict[int, str]:
        """Make inputs of modules' parameters and buffers, and return the name for each one's ``id``."""
        if "torch" not in loaded():
            return {}
        from .in_torch import state_of

        names: dict[int, str] = {}
        theirs = list(self.weights)
        for name, x in state_of(captured).items():
            if id(x) in names:
                continue
            if (match := self._counterpart(name, x, [k for k in theirs if k not in names.values()])) is None:
                self._add(match := unused(name, self.arrays), x)
                self.weights.append(match)
                self.variables += [match] * x.requires_grad
            names[id(x)] = match
        return names

    def _counterpart(self, name: str, x: Any, others: list[str]) -> str | None:
        """The same tensor, or another module's: a parameter of the same name, or one with equal values."""
        for key, original in self.originals.items():
            if original is x:
                return key
        alike = [key for key in others if self.arrays[key].shape == tuple(x.shape)]
        if name in alike and x.requires_grad:
            return name
        for key in sorted(alike, key=lambda key: key != name):
            if np.array_equal(rounded(to_numpy(x), self.forms[key].dtype), self.arrays[key]):
                return key
        return None

    def choose(self, wrt: Sequence[str] | None) -> None:
        if wrt is not None:
            names = [wrt] if isinstance(wrt, str) else list(wrt)
            require(set(names) <= set(self.reals), f"wrt must name some of {self.reals}, got {names}")
            self.variables = names

    def cast(self, dtype: str) -> None:
        for name in self.reals:
            self.forms[name] = replace(self.forms[name], dtype=dtype)

    def filled(self, tensors: Tensors) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, with these tensors in them."""

        def fill(path: str, leaf: Any) -> Any:
            return tensors[leaf.name] if isinstance(leaf, Slot) else leaf

        return mapped(fill, [*self.positional.values()]), mapped(fill, self.keywords)
