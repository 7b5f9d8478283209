"""The vocabulary of a checkpoint: which settings of which objects it holds, and how they look in JSON.

These tables are the format. They are written out, and not read from signatures, so that no change to a
class can change what a file means. Every setting is stored, so neither can a new default.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .. import layers, ops, training
from ..ops import Array
from ..ops.base import require
from ..training.kfac import KFAC

_WINDOW = "kernel_size stride padding dilation"
_STACK = "hidden_size num_layers bidirectional reverse dropout"

#: Each layer's settings, which are its keywords of the same names.
LAYERS = {
    "Input": "dims batch_axis",
    "Constant": "value dims",
    "WeightsLayer": "dims",
    "Convolution": f"out_channels {_WINDOW} groups has_bias",
    "Deconvolution": f"out_channels {_WINDOW} groups has_bias output_padding",
    "Pooling": f"mode {_WINDOW} ceil_mode",
    "FullyConnected": "num_neurons has_bias",
    "ChannelwiseFullyConnected": "num_neurons has_bias",
    "Embedding": "num_embeddings embedding_dim padding_idx",
    "BatchNormalization": "decay epsilon variance statistics_group_size",
    "GRU": f"{_STACK} linear_before_reset",
    "LSTM": f"{_STACK} projection_size cell_clip",
    "RNN": f"{_STACK} nonlinearity",
    "Apply": "op",
    "LeakyRelu": "negative_slope",
    "Elu": "alpha",
    "Scale": "constant",
    "Dropout": "keep_prob",
    "Identity": "batch_axis",
    "Reshape": "dims",
    "Transpose": "axes",
    "Slice": "axis start stop",
    **dict.fromkeys(("Softmax", "LogSoftmax", "Concatenation", "SoftmaxCrossEntropy"), "axis"),
    "CategoricalAccuracy": "axis",
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "StopGradient", "Sum", "Multiply"), ""),
    **dict.fromkeys(("EntrywiseScaleBias", "ChannelwiseScaleBias", "MeanSquaredError", "CrossEntropy"), ""),
}

_GRID = " ".join(
    f"{x}_groups {x}_splits" for x in ("sample", "depth", "height", "width", "channel", "filter")
)
_ENTRYWISE = "learn_rate weight_decay clip_norm"

#: The same for other objects. An op, ours or the user's, is stored with all its fields.
OBJECTS: dict[str, tuple[type, str]] = {
    "SGD": (training.SGD, f"{_ENTRYWISE} momentum nesterov"),
    "Adam": (training.Adam, f"{_ENTRYWISE} beta1 beta2 eps adamw_weight_decay eps_before_correction"),
    "KFAC": (
        KFAC,
        "optimizer damping kronecker_decay factor_interval inverse_interval kl_clip disable_layers "
        "max_factor_size",
    ),
    "StepDecay": (training.StepDecay, "learn_rate every factor"),
    "CosineDecay": (training.CosineDecay, "learn_rate steps warmup final"),
    "ParallelStrategy": (
        layers.ParallelStrategy,
        f"{_GRID} replications enable_subgraph sub_branch_tag sub_branch_resource_percentage collective_join",
    ),
}
OPS: dict[str, Any] = {f"ops.{name}": op for name, op in vars(ops).items() if dataclasses.is_dataclass(op)}


def encode(value: Any, arrays: dict[str, Array]) -> Any:
    """A setting as JSON. A tuple is an array, and whatever JSON lacks is an object that says what it is."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, range):
        return [encode(item, arrays) for item in value]
    if type(value) is list:
        return {"list": encode(tuple(value), arrays)}
    if type(value) is dict:
        return {"dict": encode(tuple(value.items()), arrays)}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        arrays[name := f"settings/{len(arrays)}"] = value
        return {"array": name}
    tag, fields = _describe(value)
    return tag | {"settings": {name: encode(item, arrays) for name, item in fields.items()}}


def _describe(value: Any) -> tuple[dict[str, str], Mapping[str, Any]]:
    kind = type(value)
    if kind is OBJECTS.get(kind.__name__, [None])[0]:
        return {"type": kind.__name__}, {
            name: getattr(value, name) for name in OBJECTS[kind.__name__][1].split()
        }
    tag = {"type": f"ops.{kind.__name__}"} if kind in OPS.values() else {"class": kind.__name__}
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
            case {"type": name, "settings": settings}:
                require(name in OBJECTS or name in OPS, f"{name!r} is unknown to this release of lbref")
                return (OBJECTS[name][0] if name in OBJECTS else OPS[name])(**self.settings(settings))
            case {"class": name, "settings": settings}:
                require(name in self.classes, f"it uses your class {name}: call load(path, ops=[{name}])")
                return _instance(self.classes[name], self.settings(settings))
        require(not isinstance(value, dict), f"{value} is not a setting")
        return value

    def settings(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in record.items()}


def _instance(kind: Any, settings: dict[str, Any]) -> Any:
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_asdict"):
        return kind(**settings)
    plain = object.__new__(kind)  # its attributes were saved, and those need not be its arguments
    vars(plain).update(settings)
    return plain
