"""The arguments that a layer's class takes, with those that its constructor passes on to a base class."""

import re
from inspect import Parameter, Signature, signature
from typing import Any


def is_operand(parameter: Parameter) -> bool:
    return re.search(r"\bLayer\b", str(parameter.annotation)) is not None


def spelled_out(classes: tuple[type, ...]) -> Signature:
    """A constructor's signature, with the arguments of the next of ``classes`` for its ``*settings``."""
    found: dict[str, Parameter] = {}
    for kind in classes:
        if "__init__" in vars(kind):
            _, *own = signature(vars(kind)["__init__"]).parameters.values()
            passed_on = [p for p in own if p.kind is p.VAR_POSITIONAL and not is_operand(p)]
            found |= {p.name: p for p in own if p.name not in found and p not in passed_on}
            if not passed_on:
                break
            found = {name: p for name, p in found.items() if p.kind is not p.VAR_KEYWORD}
    return Signature(sorted(found.values(), key=lambda p: p.kind))


def require_flags(kind: type, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Python would take any value for a flag, such as the 8 in PyTorch's ``Linear(4, 8)``, or "none"."""
    parameters = signature(kind).parameters
    positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    for name, value in (*zip(positional, arguments), *keywords.items()):
        if name in parameters and parameters[name].annotation is bool and value not in (True, False, None):
            order = f". Its arguments are {', '.join(positional)}" if name not in keywords else ""
            raise TypeError(f"{kind.__name__}: {name} must be True or False, got {value!r}{order}")
