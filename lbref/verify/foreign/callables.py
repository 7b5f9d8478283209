"""Looking into a callable: its name, its parameters' names, and what else it can reach."""

import contextlib
import dis
import inspect
import sys
from collections.abc import Container, Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from ..functions import Functions, signature
from .trees import leaves


def _torch_kind(code: Any) -> str:
    if (torch := sys.modules.get("torch")) is None:
        return ""
    if isinstance(code, type) and issubclass(code, torch.autograd.Function):
        return "Function"
    return "Module" if isinstance(code, torch.nn.Module) else ""


def is_lone_callable(code: Any) -> bool:
    """Whether it is called like a function, and brings no backward pass for us to call."""
    if _torch_kind(code):
        return True
    return callable(code) and not isinstance(code, type) and not hasattr(code, "forward")


def callable_of(code: Any) -> Any:
    return code.apply if _torch_kind(code) == "Function" else code


def innermost(code: Any) -> Any:
    """What a partial, a pair or an ``autograd.Function``'s ``apply`` stands for."""
    if isinstance(code, partial):
        return innermost(code.func)
    if isinstance(code, tuple | list | Functions):
        return innermost(code.forward if isinstance(code, Functions) else code[0])
    owner = getattr(code, "__self__", None)
    return owner if _torch_kind(owner) else code


def only_torch(code: Any) -> bool:
    return bool(_torch_kind(innermost(code)))


def title(code: Any) -> str:
    code = innermost(code)
    return getattr(code, "__name__", type(code).__name__)


def parameter_names(code: Any, count: int) -> list[str]:
    """The names of the first ``count`` positional parameters, or x0, x1 and so on."""
    own = code if isinstance(code, partial) else innermost(code)
    parameters = signature(getattr(own, "forward", own)).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if _torch_kind(own) == "Function" and "setup_context" not in vars(own):
        names = names[1:]
    return [names[i] if i < len(names) else f"x{i}" for i in range(count)]


def captured(code: Any) -> dict[str, Any]:
    """The callable, and what it holds in closures, partials and the globals that it names."""
    found: dict[int, tuple[str, Any]] = {}

    def visit(name: str, thing: Any, home: Any) -> None:
        if id(thing) in found:
            return
        found[id(thing)] = name, thing
        inner: Any = None
        if isinstance(thing, partial):
            inner = {name: (thing.func, *thing.args)} | thing.keywords
        elif inspect.ismethod(thing):
            inner = {name: thing.__self__}
        elif isinstance(thing, FunctionType) and home in (None, id(thing.__globals__)):
            inner, home = dict(_variables(thing)), id(thing.__globals__)  # a library's helpers hold no state
        for key, leaf in leaves(inner, lambda leaf: True).items():
            visit(key, leaf, home)

    for name, leaf in leaves(code, lambda leaf: True).items():
        visit(name or "self", leaf, None)
    things: dict[str, Any] = {}
    for name, thing in found.values():
        things[unused(name, things)] = thing
    return things


def unused(name: str, taken: Container[str]) -> str:
    return unused(f"{name}'", taken) if name in taken else name


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # nothing has been assigned to it yet
            yield name, cell.cell_contents
    for name in _global_names(function.__code__):
        yield name, function.__globals__.get(name)
    yield "defaults", (function.__defaults__, function.__kwdefaults__)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
