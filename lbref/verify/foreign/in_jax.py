"""JAX as a ``Library``. float64 is switched on only for this thread, and only while the function runs."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from ...ops import Array, Shape
from .forms import Form
from .library import Library, Move, Pullback, Tensors

NARROW = jnp.float32, jnp.float16, jnp.bfloat16
#: Primitives whose code was fixed for the dtypes that they were traced with.
OPAQUE = "callback", "ffi", "pallas", "bitcast"
#: Primitives that only call one inner program. Once gradients have been taken, that is all they mean.
CALLS = "jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"
#: What a function raises if it branches on its values. It then has no program to rewrite.
NEEDS_VALUES = jax.errors.ConcretizationTypeError, jax.errors.NonConcreteBooleanIndexError


class Autograd(Library):
    name = "jax"
    _as_written = False

    @staticmethod
    def form(x: Any) -> Form:
        return Form(x.dtype.name)

    @staticmethod
    def spelled(array: str, shape: Shape, form: Form, variable: bool) -> str:
        return f'jax.numpy.asarray({array}, "{form.dtype}")'

    def tensor(self, x: Array, form: Form) -> Any:
        with jax.enable_x64(True) if self.wide or form.dtype == "float64" else contextlib.nullcontext():
            return jax.device_put(np.array(x, form.dtype))

    def vjp(self, tensors: Tensors, wanted: Collection[str]) -> tuple[Tensors, Pullback]:
        in_float64 = self.wide or any(x.dtype == jnp.float64 for x in tensors.values())
        precision = partial(jax.enable_x64, True) if in_float64 else contextlib.nullcontext
        variables = {name: tensors[name] for name in wanted}
        given = variables, {name: x for name, x in tensors.items() if name not in variables}
        with precision():
            (reals, saved, outputs), declared = self._run(self._forward, given, given)

        def pullback(outputs: Tensors, dys: Tensors, move: Move | None) -> Tensors:
            with precision():
                moved = jax.tree.map(partial(_moved, move), saved) if move else saved
                seeds = {k: jnp.asarray(dys.get(k, jnp.zeros_like(y)), y.dtype) for k, y in reals.items()}
                return self._run(_backward, (seeds, moved), declared[:2])[0]

        return dict(outputs), pullback

    def _forward(self, variables: Tensors, constants: Tensors) -> Any:
        """The outputs that hold floats, JAX's pullback, and all outputs."""

        def split(own: Tensors) -> tuple[Tensors, Tensors]:
            outputs = OrderedDict(self.function(constants | own))  # JAX would sort a plain dict
            return {
                k: y for k, y in outputs.items() if jnp.issubdtype(jnp.result_type(y), jnp.floating)
            }, outputs

        return jax.vjp(split, variables, has_aux=True) if variables else ({}, None, split({})[1])

    @cached_property
    def _compiled(self) -> dict[Any, Any]:
        return {}

    def _run(self, function: Callable[..., Any], arguments: Any, declared: Any) -> tuple[Any, Any]:
        """The results, and the dtypes that they have as the function was written. So has ``declared``."""
        key = function, tuple((np.shape(x), jnp.result_type(x)) for x in jax.tree.leaves(declared))
        if self.wide and not self._as_written and key not in self._compiled:
            try:
                program, shapes = jax.make_jaxpr(function, return_shape=True)(*declared)
                self._compiled[key] = jax.jit(partial(self._evaluate, program)), shapes
            except NEEDS_VALUES:
                self._as_written = True
        if not self.wide or self._as_written:
            return (results := function(*arguments)), results
        compiled, shapes = self._compiled[key]
        return jax.tree.unflatten(jax.tree.structure(shapes), compiled(*jax.tree.leaves(arguments))), shapes

    def _evaluate(self, program: Any, *arguments: Any) -> list[Any]:
        """Run a jaxpr so that whatever is computed from a float64 array stays float64."""
        jaxpr, constants = (
            (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, ())
        )
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments]))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [v.val if isinstance(v, Literal) else known[v] for v in variables]

        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self._apply(equation, read(equation.invars))))
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        primitive, settings = equation.primitive, dict(equation.params)
        if primitive.name in CALLS:
            inner = settings.get("jaxpr") or settings["call_jaxpr"]
            return self._evaluate(inner, *operands)
        if any(word in primitive.name for word in OPAQUE):
            operands = [jnp.asarray(x, v.aval.dtype) for x, v in zip(operands, equation.invars)]
        elif any(jnp.result_type(x) == jnp.float64 for x in operands):
            operands = list(map(self._widen, operands))
            settings = {key: self._widen_setting(value) for key, value in settings.items()}
        results = primitive.bind(*operands, **settings)
        return results if primitive.multiple_results else [results]

    def _widen(self, x: Any) -> Any:
        if jnp.result_type(x) in NARROW:
            x, self.widened = jnp.asarray(x, jnp.float64), True
        return x

    def _widen_setting(self, value: Any) -> Any:
        """A dtype, or the body of a loop or a branch."""
        if isinstance(value, np.dtype) and value in NARROW:
            self.widened = True
            return np.dtype("float64")
        if isinstance(value, ClosedJaxpr):
            shapes = [
                jax.ShapeDtypeStruct(a.shape, jnp.float64 if a.dtype in NARROW else a.dtype)
                for a in value.in_avals
            ]
            return jax.make_jaxpr(lambda *own: list(map(self._widen, self._evaluate(value, *own))))(*shapes)
        if type(value) is tuple:
            return tuple(map(self._widen_setting, value))
        return None if isinstance(value, jax.lax.DotAlgorithmPreset) else value


def _backward(dys: Tensors, pullback: Any) -> Tensors:
    return pullback(dys)[0]


def _moved(move: Move, x: Any) -> Any:
    return jnp.asarray(move(np.asarray(x)), x.dtype) if getattr(x, "dtype", None) == jnp.float64 else x
