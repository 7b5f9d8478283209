"""The vocabulary of a checkpoint: the classes that it may name, and how their settings look in JSON.

A layer's settings are its constructor's arguments, and another object's are its dataclass fields. All are
stored, so a new default cannot change what a file means. A test pins the names that files already hold.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, get_args

import numpy as np

from .. import layers, ops, training
from ..layers import Input, Layer, Network, Weight
from ..layers.graph import blame
from ..layers.losses import Term
from ..ops import Array
from ..ops.base import require
from ..training.kfac import KFAC
from ..training.selection import own_layer

#: The layers that ``lbref.layers`` exports, without their base classes.
LAYERS: dict[str, type[layers.Layer]] = {
    kind.__name__: kind
    for kind in vars(layers).values()
    if isinstance(kind, type) and issubclass(kind, layers.Layer)
    if kind not in (layers.Layer, layers.Part, layers.Recurrent)
}
#: The library's classes that may be settings, by their names in a file.
TYPES: dict[str, Any] = {
    prefix + kind.__name__: kind
    for prefix, kinds in {
        "": [*vars(training).values(), KFAC, layers.ParallelStrategy, *get_args(Term)],
        "ops.": vars(ops).values(),
    }.items()
    for kind in kinds
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind is not training.CustomOptimizer
}
_NAMES = {kind: name for name, kind in TYPES.items()}


def encode(value: Any, arrays: dict[str, Array], network: Any = None, seen: list[int] | None = None) -> Any:
    """A setting as JSON. A tuple is an array, and whatever JSON lacks is an object that says what it is.

    An optimizer's settings may name layers of ``network``, and optimizers whose ids have been ``seen``.
    """
    seen = [] if seen is None else seen
    inner = partial(encode, arrays=arrays, network=network, seen=seen)
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, range):
        return list(map(inner, value))
    if type(value) is list:
        return {"list": inner(tuple(value))}
    if type(value) is dict:
        return {"dict": inner(tuple(value.items()))}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        arrays[name := f"settings/{len(arrays)}"] = value
        return {"array": name}
    if network and isinstance(value, Layer):
        return {"layer": network.name(own_layer(network, value))}
    if isinstance(value, type) and value in LAYERS.values():
        return {"layer_type": value.__name__}
    if id(value) in seen:
        return {"optimizer": seen.index(id(value))}
    tag, fields = _describe(value)
    record = tag | {"settings": {name: inner(item) for name, item in fields.items()}}
    seen += [id(value)] * isinstance(value, training.Optimizer)
    return record


def _describe(value: Any) -> tuple[dict[str, str], Mapping[str, Any]]:
    kind = type(value)
    tag = {"type": _NAMES[kind]} if kind in _NAMES else {"class": kind.__name__}
    if dataclasses.is_dataclass(kind):
        return tag, {
            field.name: getattr(value, field.name) for field in dataclasses.fields(kind) if field.init
        }
    if hasattr(value, "_asdict"):
        return tag, value._asdict()
    if not hasattr(value, "forward") or isinstance(value, type):
        raise TypeError(
            f"{value!r} cannot be saved, because a checkpoint holds no code. "
            "Use numbers, strings, arrays, and tuples or dataclasses of those"
        )
    return tag, vars(value)


class Decoder:
    """The inverse of ``encode``. It makes objects of no class but those listed here and the given ones."""

    def __init__(self, arrays: Mapping[str, Array], classes: Iterable[Any]) -> None:
        kinds = [given if isinstance(given, type) else type(given) for given in classes]
        self.arrays, self.classes = arrays, {kind.__name__: kind for kind in kinds}
        #: What has been made so far, for later settings to refer to.
        self.layers: dict[Any, Any] = {}
        self.optimizers: list[training.Optimizer] = []

    def __call__(self, value: Any) -> Any:
        match value:
            case list():
                return tuple(map(self, value))
            case {"float": text}:
                return float(text)
            case {"list": items}:
                return list(self(items))
            case {"dict": items}:
                return dict(self(items))
            case {"dtype": name}:
                return np.dtype(name)
            case {"array": name}:
                return self.arrays[name]
            case {"layer": name}:
                return self.layers[name]
            case {"layer_type": name}:
                return LAYERS[name]
            case {"optimizer": number}:
                return self.optimizers[number]
            case {"type": name, "settings": settings}:
                require(name in TYPES, f"{name!r} is unknown to this release of lbref")
                return self._noted(TYPES[name](**self.settings(settings)))
            case {"class": name, "settings": settings}:
                require(name in self.classes, f"it uses your class {name}: call load(path, ops=[{name}])")
                return self._noted(_instance(self.classes[name], self.settings(settings)))
        require(not isinstance(value, dict), f"{value} is not a setting")
        return value

    def _noted(self, made: Any) -> Any:
        self.optimizers += [made] * isinstance(made, training.Optimizer)
        return made

    def settings(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in record.items()}


def _instance(kind: Any, settings: dict[str, Any]) -> Any:
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_asdict"):
        return kind(**settings)
    plain = object.__new__(kind)  # its attributes were saved, and those need not be its arguments
    vars(plain).update(settings)
    return plain


def layer_record(network: Network, layer: Any, arrays: dict[str, Array]) -> dict[str, Any]:
    kind, name = type(layer).__name__, network.names[layer]
    with blame(name):
        if type(layer) is not LAYERS.get(kind):
            raise TypeError(
                f"a {kind} cannot be saved, because it is not one of lbref's layers. Use lb.Apply"
            )
        settings = {key: encode(value, arrays) for key, value in layer.settings().items()}
    own = None if network.uniform or layer.dtype is None else layer.dtype.name
    strategy = layer.parallel_strategy
    if strategy and callable(
        strategy.pipeline_schedule
    ):  # a file holds no code, and any order gives one result
        strategy = dataclasses.replace(strategy, pipeline_schedule="1f1b")
    return {
        "name": name,
        "type": kind,
        "parents": list(map(network.names.get, layer.operands)),
        "settings": settings,
        "weights": [[own, network.keys[weight]] for own, weight in layer.weights.items()],
        "dtype": "int64" if isinstance(layer, Input) and layer.integer else own,
        "parallel_strategy": encode(strategy, arrays),
    }


def rebuild_layers(
    records: Iterable[Mapping[str, Any]], weights: Mapping[str, Weight], decode: Decoder
) -> dict[Any, Any]:
    """The layers that have these records, and their further outputs, by name."""
    made: dict[Any, Any] = {None: None}
    for record in records:
        with blame(record["name"]):
            layer = made[record["name"]] = _layer(record, made, weights, decode)
        made |= {part.name: part for part in layer.parts.values()}
    return made


def _layer(
    record: Mapping[str, Any], made: Mapping[Any, Layer], weights: Mapping[str, Weight], decode: Decoder
) -> Layer:
    require(
        record["type"] in LAYERS, f"the layer type {record['type']!r} is unknown to this release of lbref"
    )
    settings = decode.settings(record["settings"])
    require(settings.get("num_layers", 0) <= len(record["weights"]), "it has more layers than weights")
    layer = LAYERS[record["type"]].rebuild(
        [made[name] for name in record["parents"]],
        settings,
        name=record["name"],
        weights={own: weights[key] for own, key in record["weights"]},
        dtype=record["dtype"],
        parallel_strategy=decode(record["parallel_strategy"]),
    )
    # A shared weight's key says which layer it belongs to.
    layer.borrowed -= {own for own, key in record["weights"] if key == f"{layer.name}.{own}"}
    return layer
