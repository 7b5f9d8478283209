"""A program that repeats a failure. What a notebook defined is taken to be in scope where it is pasted."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...ops import Array, Op
from ...ops.calls import Adopted
from ..foreign.arguments import Arguments
from ..foreign.callables import innermost, is_lone_callable
from ..foreign.library import named as named_library
from ..foreign.op import Foreign
from ..functions import Functions
from .checks import Report

#: Up to this many entries are spelled out. More are read from a file.
LITERAL = 600


class Source(str):
    """Code, which stays unquoted inside a list or a dict."""

    __repr__ = str.__str__


def attach(
    report: Report,
    names: Sequence[str],
    inputs: Sequence[Any],
    kind: Any,
    check: str,
    code: Any,
    **keywords: Any,
) -> None:
    """Record the failing inputs, and a program that calls ``lb.check(code, *inputs, **keywords)``.

    ``kind`` is the ``Arguments`` that the inputs belong in, or a function that converts each, or None.
    """
    call = kind if isinstance(kind, Arguments) else None
    report.inputs = {
        k: x for k, x in zip(names, inputs) if x is not None and not (call and k in call.weights)
    }
    literal = sum(x.size for x in report.inputs.values()) <= LITERAL
    values: dict[str, Any] = {
        k: _literal(x) if literal else f"saved[{k!r}]" for k, x in report.inputs.items()
    }
    imports = list(_imports([code, keywords.get("kernel")]))
    role = "forward" if not isinstance(code, Foreign) else "reference" if check == "compare" else "f"
    settings = {
        k: spelled(v, "forward" if role == "forward" else k) if k == "kernel" else repr(v)
        for k, v in keywords.items()
    }
    if call:
        spell = partial(_tensor, call)
        given, named = call.filled(
            {k: Source(spell(k, text, report.inputs[k])) for k, text in values.items()}
        )
        names, settings = list(call.positional), settings | {key: repr(value) for key, value in named.items()}
        imports += [f"import {call.library}"] * (call.library != "numpy")
    else:
        given = [
            Source(f"{_converter(kind)}({values[k]})" if kind else values[k]) if k in values else None
            for k in names
        ]
        imports += _library_import(kind)
    lines = ["import numpy as np", "import lbref as lb", *dict.fromkeys(imports), ""]
    if not literal:
        lines += ['saved = np.load("failure.npz")  # written by report.save("failure.npz")']
    lines += ["inputs = [", *[f"    {value!r},  # {name}" for name, value in zip(names, given)], "]"]
    arguments = [spelled(code, role), "*inputs", *[f"{key}={text}" for key, text in settings.items()]]
    report.reproducer = "\n".join([*lines, f"report = lb.{check}({', '.join(arguments)})", "print(report)"])


def _tensor(call: Arguments, name: str, array: str, x: Array) -> str:
    form = call.forms[name]
    if call.library == "numpy" and form.dtype == x.dtype.name:
        return array
    return named_library(call.library).spelled(array, x.shape, form, name in call.variables)


def _literal(x: Array) -> str:
    values = ", ".join(str(v) if np.isfinite(v) else f'float("{v}")' for v in x.flat)
    return f'np.array([{values}], "{x.dtype}").reshape({x.shape})'


def spelled(code: Any, role: str = "forward") -> str:
    """An expression for an op or a user's functions. A lambda has no name, and goes by its role."""
    if isinstance(code, Functions):
        functions = spelled((code.forward, code.backward))[1:-1]
        return f"lb.verify.Functions({functions} {code.asarray and _converter(code.asarray)})"
    if isinstance(code, tuple | list):
        return f"({', '.join(map(spelled, code, ('forward', 'backward')))},)"
    if isinstance(code, Adopted):
        return spelled(code.op)
    if isinstance(code, Foreign):
        return spelled(code.code, role)
    if isinstance(code, type) or is_lone_callable(code) or code is None:
        name = "None" if code is None else getattr(_named(code), "__name__", "")
        return name if name.isidentifier() else role
    fields = repr(code).partition("(")[2] if hasattr(code, "__dataclass_fields__") else ")"
    return f"{type(code).__name__}({fields}"


def _named(code: Any) -> Any:
    """An ``autograd.Function`` for its ``apply``. A partial has no name of its own, and keeps none."""
    return code if isinstance(code, partial) else innermost(code)


def _converter(asarray: Any) -> str:
    """Such as "torch.asarray"."""
    function = getattr(asarray, "func", asarray)
    return f"{function.__module__.partition('.')[0]}.{function.__name__}"


def _library_import(asarray: Any) -> list[str]:
    return [f"import {_converter(asarray).partition('.')[0]}"] if asarray else []


def _imports(code: Any) -> Iterator[str]:
    if isinstance(code, tuple | list):
        for part in code:
            yield from _imports(part)
    elif isinstance(code, Functions):
        yield from [*_imports([code.forward, code.backward]), *_library_import(code.asarray)]
    elif isinstance(code, Foreign):
        yield from _imports(code.code)
    elif hasattr(code := _named(code), "__name__") or (
        hasattr(code, "forward") and not is_lone_callable(code)
    ):
        named: Any = code if hasattr(code, "__name__") else type(code)
        module, name = getattr(named, "__module__", ""), named.__name__
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is named:
            yield f"from {module} import {name}"
        if isinstance(code, Op):
            yield from _imports(list(vars(code).values()))
