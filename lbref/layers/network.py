"""A set of layers seen as a whole: their names, their weights' keys and the objective."""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..ops.base import require
from .ancestors import ancestry
from .base import Layer, Part, Weight, real_dtype
from .losses import L2WeightRegularization, LayerTerm, as_terms
from .recurrent import int8_ranges
from .sources import Input


class UnknownName(KeyError, ValueError):
    """A name that the model does not have, with the nearest ones that it does."""

    def __str__(self) -> str:
        return str(self.args[0])

    @classmethod
    def among(cls, what: str, name: object, known: Iterable[str]) -> "UnknownName":
        known = list(known)
        near = known if len(known) <= 8 else difflib.get_close_matches(str(name), known, 5, 0)
        return cls(f"no {what} is called {name!r}; the model has {', '.join(map(repr, near)) or 'none'}")


class Network:
    """All that ``outputs`` and ``loss`` depend on. ``uniform`` ignores layers' own dtypes and backends."""

    def __init__(
        self,
        outputs: Any,
        loss: Any = None,
        dtype: Any = "float32",
        precision: str | None = None,
        uniform: bool = False,
        int8: Mapping[str, Any] | None = None,
    ) -> None:
        self.outputs: tuple[Layer, ...] = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
        if not self.outputs or not all(isinstance(layer, Layer) for layer in self.outputs):
            raise TypeError(f"a model's outputs must be a layer or a list of layers, got {outputs!r}")
        self.terms, self.dtype, self.precision, self.uniform = (
            as_terms(loss),
            real_dtype(dtype),
            precision,
            uniform,
        )
        require(precision in (None, "bfloat16"), f'precision must be None or "bfloat16", got {precision!r}')
        self.loss_layers = tuple(term.layer for term in self.terms if isinstance(term, LayerTerm))
        self.names = _name_layers(ancestry([*self.outputs, *self.loss_layers]))
        #: Parents first.
        self.layers = {name: layer for layer, name in self.names.items()}
        self.inputs = {name: layer for name, layer in self.layers.items() if isinstance(layer, Input)}
        self.keys: dict[Weight, str] = {}
        #: For each weight's key, the layer that it is named after, and its key within that layer.
        self.owners: dict[str, tuple[Layer, str]] = {}
        self._name_weights()
        #: For each LSTM that computes in int8, by name: the (low, high) of its input and of its hidden state.
        self.int8 = {
            self.name(self.layer(which)): int8_ranges(self.layer(which), ranges)
            for which, ranges in (int8 or {}).items()
        }
        self.weights = {key: weight for weight, key in self.keys.items()}
        for term in self.terms:
            if isinstance(term, L2WeightRegularization):
                self.penalized(term)

    def _name_weights(self) -> None:
        # A shared weight is named after the layer that declared it, if that layer is here.
        declared = {
            w for layer in self.names for key, w in layer.weights.items() if key not in layer.borrowed
        }
        for layer, name in self.names.items():
            for key, weight in layer.weights.items():
                if weight not in self.keys and not (key in layer.borrowed and weight in declared):
                    require(f"{name}.{key}" not in self.owners, f"two weights have the key '{name}.{key}'")
                    self.keys[weight] = f"{name}.{key}"
                    self.owners[f"{name}.{key}"] = layer, key

    def layer(self, which: str | Layer) -> Layer:
        """A layer of this network, from itself or its name."""
        layer = self.layers.get(which) if isinstance(which, str) else which
        if layer is None or layer not in self.names:
            raise UnknownName.among("layer", getattr(which, "name", None) or which, self.layers)
        return layer

    def name(self, layer: Layer) -> str:
        """A layer's name here. One from outside, such as a metric, goes by its own name or its kind."""
        return self.names.get(layer) or layer.name or layer.kind

    def children(self, layer: Layer) -> tuple[Layer, ...]:
        """The layers that read ``layer``. A further output counts only if something is made from it."""
        used = ancestry([*self.outputs, *self.loss_layers])
        return tuple(other for other in used if layer in other.parents)

    def dtype_of(self, layer: Layer) -> np.dtype:
        return self.dtype if self.uniform or layer.dtype is None else layer.dtype

    def backend_of(self, key: str) -> Any:
        """The backend that a weight's layer asked for. None is the model's."""
        return None if self.uniform else self.owners[key][0].backend

    def trainable(self, frozen: Iterable[str] = ()) -> tuple[str, ...]:
        """The keys that an optimizer updates while the layers and weights in ``frozen`` are frozen."""
        held = self.held(frozen)
        return tuple(key for key, weight in self.weights.items() if weight.trainable and key not in held)

    def held(self, frozen: Iterable[str]) -> set[str]:
        """The keys of the weights that these names of layers, or keys, stand for."""
        names = set(frozen)
        own = {
            self.keys[w] for name in names & self.layers.keys() for w in self.layers[name].weights.values()
        }
        return own | (names & self.weights.keys())

    def penalized(self, term: L2WeightRegularization) -> list[str]:
        keys = list(self.trainable() if term.weights is None else term.weights)
        for key in keys:
            if key not in self.weights:
                raise UnknownName.among("weight", key, self.weights)
        return keys


def _name_layers(layers: list[Layer]) -> dict[Layer, str]:
    given = {layer.name for layer in layers}
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    names = {}
    for layer in layers:
        if not isinstance(layer, Part):
            candidates = (f"{layer.kind}{number}" for number in numbers[layer.kind])
            names[layer] = layer.name or next(name for name in candidates if name not in given)
            names.update({part: f"{names[layer]}.{suffix}" for suffix, part in layer.parts.items()})
    seen = set()
    for name in names.values():
        require(name not in seen, f"two layers are named {name!r}")
        seen.add(name)
    return names
