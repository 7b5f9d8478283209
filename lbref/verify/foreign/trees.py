"""Nested arguments and results, with a name for each leaf."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any


def mapped(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """A copy of ``tree`` with ``function(path, leaf)`` for each leaf. A path reads like "layers.0.weight"."""

    def child(key: Any, value: Any) -> Any:
        return mapped(function, value, f"{path}.{key}" if path else str(key))

    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*map(child, tree._fields, tree))
    if isinstance(tree, tuple | list):
        return type(tree)([child(i, value) for i, value in enumerate(tree)])
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, value in tree.items():
            result[key] = child(key, value)
        return result
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, child(field.name, getattr(tree, field.name)))
        return record
    if (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([tree]):
        values, structure = jax.tree.flatten(tree)  # a class that its author registered with JAX
        return structure.unflatten([child(i, value) for i, value in enumerate(values)])
    return (
        {key: child(key, value) for key, value in tree.items()}
        if isinstance(tree, Mapping)
        else function(path, tree)
    )


def leaves(tree: Any, wanted: Callable[[Any], object], path: str = "") -> dict[str, Any]:
    found = {}

    def note(name: str, leaf: Any) -> Any:
        if wanted(leaf):
            found[name] = leaf
        return leaf

    mapped(note, tree, path)
    return found
