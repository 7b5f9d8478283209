"""The two questions: is this gradient right, and does this kernel agree with the reference?"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..backend import Backend, get_backend
from ..model import Model
from ..ops import Op
from ..ops.base import require
from .cases import Case, label, select
from .foreign.callables import is_lone_callable, only_torch
from .foreign.library import library_name
from .foreign.trees import leaves
from .gradients.model import check_model
from .gradients.op import check_op
from .kernels.conformance import DTYPES, about, verify
from .kernels.model import compare_model
from .kernels.op import Comparison
from .report.checks import Report


def gradcheck(
    subject: Any,
    *inputs: Any,
    method: str = "auto",
    directions: int = 1,
    wrt: Sequence[str] | None = None,
    backend: str | Backend | None = None,
    dtype: Any = "float64",
    seed: int = 0,
    explain: bool = True,
    **keywords: Any,
) -> Report:
    """Check a backward pass against finite differences of its forward pass. Nothing given is changed.

    ``gradcheck(op, x, w)``, ``gradcheck(forward, backward, x, w)``, ``gradcheck(model, batch)`` or
    ``gradcheck(case)``. For plain functions, see ``Functions``. In ``gradcheck(f, *tensors, **keywords)``,
    f is a PyTorch function, ``autograd.Function`` or module, or a JAX function. Its autograd is checked.

    method: "entries" moves each entry alone, and turns to LBANN's fourth-order difference wherever a cheaper
        one disagrees; "lbann" uses it throughout; "directions" moves each whole tensor along ``directions``
        random directions. "auto" takes "entries" for a small op, and "directions" otherwise.
    wrt: the inputs or weights to check, by name. By default, all that hold floats or, if some tensors
        require a gradient, those.
    backend: check this backend's float64 kernels, and not the reference.
    dtype: "float32" for functions that take nothing else, at a far looser tolerance.
    explain: on a failure, look for the entry, a hint and the smallest failing shapes.
    """
    dtype = _dtype_name(dtype)
    if isinstance(subject, Case):
        subject, inputs = subject.op, tuple(subject.draw(seed=seed))
    elif callable(subject) and inputs and callable(inputs[0]) and not _is_data(inputs[0]):
        subject, inputs = (subject, inputs[0]), inputs[1:]
    chosen = None if backend in (None, "reference") else get_backend(backend)
    if isinstance(subject, Model):
        if keywords:
            raise TypeError(f"gradcheck got an unexpected keyword argument {next(iter(keywords))!r}")
        require(dtype == "float64", f"a model's gradients are checked in float64, got dtype={dtype!r}")
        report = check_model(subject, _batch(inputs), chosen, wrt, explain, method, directions, seed)
    else:
        report = check_op(
            subject,
            inputs,
            chosen,
            wrt,
            dtype,
            explain,
            keywords,
            method=method,
            directions=directions,
            seed=seed,
        )
    report.about = about(chosen) if chosen else {}
    return report


def compare(
    subject: Any,
    *inputs: Any,
    backend: str | Backend | None = None,
    kernel: Any = None,
    dtype: Any = None,
    training: bool = True,
    wrt: Sequence[str] | None = None,
    vary: str | Mapping[str, str] | None = None,
    strides: bool | None = None,
    seed: int = 0,
    explain: bool = True,
    **options: Any,
) -> Any:
    """Hold a ``backend`` with its ``options``, or a ``kernel`` of your own, to the float64 reference.

    ``compare(op, x, w, backend="onednn")``, ``compare(case, kernel=...)`` and ``compare(model, batch,
    backend=...)`` give a ``Report``. Without inputs there is a ``Table``: of the whole record for a class,
    ``compare(ops.GRU, kernel=...)``, and of the cases with the same settings for an instance.

    The reference may also be a PyTorch, JAX or NumPy callable. It is run in float64, and ``options`` are then
    keywords for both it and the kernel.

    kernel: a PyTorch or JAX callable, a pair ``(forward, backward)`` (see ``Functions``), an object with an
        op's two methods, or a ``Kernel`` class.
    dtype: by default that of the inputs, or float32 if there is no float64 kernel. "bfloat16" and
        "float16" are for a kernel of your own.
    training: False plans for inference, and checks only the outputs.
    wrt: the inputs or weights whose gradients are checked, by name.
    vary: the axes along which awkward sizes are tried too, in einsum style, such as "nd, d".
    strides: whether to try the kernel on tensors that are not contiguous. By default, with ``vary``.
    """
    dtype = dtype if dtype is None else _dtype_name(dtype)
    is_table = (isinstance(subject, type) and not is_lone_callable(subject)) or (
        isinstance(subject, Op) and not inputs
    )
    if is_table or isinstance(subject, Model):
        require(
            wrt is vary is strides is None,
            "wrt=, vary= and strides= go with one op or callable and its inputs",
        )
    if isinstance(subject, Model):
        require(kernel is None, "a model runs a kernel of your own once register_twin has been given it")
        return compare_model(subject, _batch(inputs), backend, dtype, training, seed, explain, **options)
    if isinstance(subject, Case):
        options, training = subject.options | options, training and subject.training
        subject, inputs = subject.op, tuple(subject.draw(seed=seed))
    elif is_table:
        cases = select(subject) if isinstance(subject, type) else _cases_like(subject)
        return verify(backend, cases, [dtype] if dtype else DTYPES, kernel=kernel, **options)
    comparison = Comparison(subject, inputs, backend, kernel, dtype, training, seed, wrt, options)
    return comparison.run(explain, vary, strides)


def _dtype_name(dtype: Any) -> str:
    """From a name, or any library's dtype."""
    return np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def _is_data(argument: Any) -> bool:
    """A module that is passed to a function is an argument, and not its backward pass."""
    return only_torch(argument) or bool(leaves(argument, library_name))


def _batch(inputs: Sequence[Any]) -> Any:
    if len(inputs) != 1:
        raise TypeError(f"a model is checked on one batch, a dict of its inputs, got {len(inputs)} arguments")
    return inputs[0]


def _cases_like(op: Op) -> list[Case]:
    cases = [case for case in select(label(op)) if case.op == op]
    if not cases:
        raise ValueError(f"no case has the settings of {op}: give inputs, or the class for all its cases")
    return cases
