"""Choosing some of a model's weights."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakKeyDictionary

from ..layers import Layer, Network, UnknownName
from ..ops.base import require

_found: WeakKeyDictionary[Network, dict[Any, frozenset[str]]] = WeakKeyDictionary()


def as_selectors(given: Any) -> tuple[Any, ...]:
    """From one or several of: a weight's key, a layer, its name or class, a pattern over keys and names."""
    selectors = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    for each in selectors:
        if not (isinstance(each, str | Layer) or (isinstance(each, type) and issubclass(each, Layer))):
            raise TypeError(
                f'weights are chosen by key, layer, class or a pattern like "*.bias", got {each!r}'
            )
    return selectors


def select(network: Network, selectors: tuple[Any, ...]) -> frozenset[str]:
    """The keys of the weights that any of ``selectors`` chooses. Every step asks, so the answer is kept."""
    found = _found.setdefault(network, {})
    if selectors not in found:
        found[selectors] = frozenset(key for each in selectors for key in _matches(network, each))
    return found[selectors]


def own_layer(network: Network, layer: Layer | str) -> Layer:
    """A deep copy of a model has other layers than the original, with the same names."""
    return network.layer(layer if isinstance(layer, str) or layer in network.names else layer.name or layer)


def _matches(network: Network, selector: Any) -> set[str]:
    if isinstance(selector, type):
        return network.held(name for name, layer in network.layers.items() if isinstance(layer, selector))
    names = [*network.layers, *network.weights]
    name = selector if isinstance(selector, str) else network.name(own_layer(network, selector))
    matches = [name] if name in names else [each for each in names if fnmatchcase(each, name)]
    if not matches:
        raise UnknownName.among("layer or weight", name, names)
    keys = network.held(matches)
    require(keys, f"{name} has no weights")
    return keys


def frozen_after(network: Network, frozen: frozenset[str], chosen: Iterable[Any], freeze: bool) -> Any:
    """The names of the frozen layers and the keys of the weights that are frozen singly."""
    names, trainable = set(), network.trainable()
    for each in (x for group in chosen for x in ([group] if isinstance(group, str | Layer) else group)):
        names.add(each if each in trainable else network.name(network.layer(each)))
    if freeze:
        return frozen | names
    left = frozen - names - network.held(names)
    stuck = sorted(names.intersection(network.held(left)).difference(network.layers))
    require(not stuck, f"the whole layer of {stuck} is frozen: unfreeze it, and freeze its other weights")
    return left
