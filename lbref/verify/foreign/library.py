"""What the checks need from an array library. This is NumPy's version, which has no autograd."""

import importlib
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ops import Array, Shape
from ..kernels.tolerance import EPS
from .forms import Form

Tensors = dict[str, Any]
Move = Callable[[Array], Array]
#: From some outputs and their gradients to the inputs' gradients. A ``Move`` is applied to each saved value.
Pullback = Callable[[Tensors, Tensors, Move | None], Tensors]

#: The class of each library's tensors, and our module for it. None is imported before the user has done so.
LIBRARIES = {"torch": ("Tensor", "in_torch"), "jax": ("Array", "in_jax")}


@dataclass
class Library:
    """Runs one ``function`` from named tensors to named tensors. ``wide`` keeps all of it in float64."""

    function: Callable[[Tensors], Tensors]
    wide: bool
    #: Whether a pullback may be given a ``Move``.
    movable: bool
    seed: int
    #: The user's objects that the function can reach, by name.
    captured: dict[str, Any]
    #: By ``id``, the tensor among those that each input stands in for.
    weights: dict[int, str]

    name = "numpy"
    #: Whether the function has been seen to use something narrower than float64, and to draw random numbers.
    widened = random = False

    @staticmethod
    def form(x: Any) -> Form:
        return Form.of(x.dtype.name, x.shape, tuple(stride // x.itemsize for stride in x.strides))

    @staticmethod
    def spelled(array: str, shape: Shape, form: Form, variable: bool) -> str:
        """Source code for a tensor, given that of a NumPy array."""
        return f'{array}.astype("{form.dtype}")'

    def tensor(self, x: Array, form: Form) -> Any:
        """A copy of ``x``. What lies between its entries is NaN."""
        if not form.layout:
            return np.array(x, form.dtype, order="C")
        memory = np.full(form.extent(x.shape), np.nan if form.dtype in EPS else 0, form.dtype)
        strides = [stride * memory.itemsize for stride in form.strides(x.shape)]
        view = np.lib.stride_tricks.as_strided(memory, x.shape, strides).view(memory.dtype)
        view[...] = x
        return view

    def vjp(self, tensors: Tensors, wanted: Collection[str]) -> tuple[Tensors, Pullback | None]:
        return self.function(tensors), None

    def carries_gradient(self, y: Any) -> bool:
        return True


def named(name: str) -> type[Library]:
    if name == "numpy":
        return Library
    return importlib.import_module(f"{__package__}.{LIBRARIES[name][1]}").Autograd


def loaded() -> list[str]:
    return [name for name in LIBRARIES if sys.modules.get(name)]


def library_name(x: Any) -> str | None:
    """Whose tensor it is, if it is one. JAX's random keys are constants."""
    if isinstance(x, np.ndarray):
        return "numpy"
    for name in loaded():
        if isinstance(x, getattr(sys.modules[name], LIBRARIES[name][0])):
            return None if str(x.dtype).startswith("key<") else name
    return None
