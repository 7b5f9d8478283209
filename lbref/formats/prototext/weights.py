"""LBANN's weights objects. Each is one matrix, stored column by column, that holds one or two of our weights."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ... import layers
from ...layers import Initializer, Layer, ValueInitializer, Weight
from ...ops import Array
from ...ops.base import require, require_shape
from ..disk import inside
from .schema import INITIALIZER, chosen

INITIALIZERS: dict[str, Any] = {
    "constant_initializer": layers.ConstantInitializer,
    "uniform_initializer": layers.UniformInitializer,
    "normal_initializer": layers.NormalInitializer,
    **{
        f"{rule}_{shape}_initializer".lower(): getattr(layers, f"{rule}{shape}Initializer")
        for rule in ("Glorot", "He", "LeCun")
        for shape in ("Normal", "Uniform")
    },
}


def objects(layer: Layer) -> list[tuple[str, ...]]:
    """The keys in each of the layer's weights objects, in LBANN's order. A scale and its bias are one."""
    return (
        [tuple(layer.weights)]
        if isinstance(layer, layers.EntrywiseScaleBias)
        else [(k,) for k in layer.weights]
    )


def by_columns(key: str, transpose: bool) -> bool:
    """Whether LBANN's matrix is the weight as it stands, so that its values come in Fortran's order.

    Otherwise it is the weight's transpose or one long column, and they come in C's order.
    """
    return "matrix" in key and not transpose


def pack(arrays: Sequence[Array], fortran: bool) -> Array:
    return np.concatenate([array.ravel("F" if fortran else "C") for array in arrays])


def unpack(proto: Any, weights: Sequence[Weight], key: str, fortran: bool, folder: Path) -> list[Weight]:
    """``weights``, as the weights object ``proto`` would start them."""
    kinds, shape = chosen(proto.initializer, INITIALIZER), weights[0].shape
    require(len(kinds) < 2, f"it has several initializers, {kinds}")
    kind = kinds[0] if kinds else "constant_initializer"  # a declared object starts at 0, whatever its layer
    settings = getattr(proto.initializer, kind)
    initializers: list[Initializer]
    if kind in INITIALIZERS:
        values = {field.name: getattr(settings, field.name) for field in settings.DESCRIPTOR.fields}
        # A range or a deviation of nothing stands for the default.
        unset = kind != "constant_initializer" and not any(values.values())
        initializers = [INITIALIZERS[kind](**{} if unset else values)] * len(weights)
    else:
        count = len(weights) * int(np.prod(shape))
        if kind == "value_initializer":
            flat = np.array(settings.values_d or settings.values)
        else:
            matrix = np.load(inside(folder, settings.file), mmap_mode="r", allow_pickle=False)
            require(
                isinstance(matrix, np.ndarray) and matrix.dtype.kind == "f", "its file must hold real numbers"
            )
            if len(weights) == 1 and "matrix" not in key and key != "embeddings":
                flat = matrix.ravel()
            else:
                height_by_width = (count // 2, 2) if len(weights) == 2 else shape if fortran else shape[::-1]
                require_shape(settings.file, matrix.shape, height_by_width)
                flat = matrix.ravel("F")
        require(flat.size == count, f"it has {flat.size} values, and its layer needs {count}")
        parts = np.split(np.array(flat), len(weights))
        initializers = [
            ValueInitializer(part.reshape(shape, order="F" if fortran else "C")) for part in parts
        ]
    trained = not proto.optimizer.HasField("no_optimizer")
    return [
        replace(w, initializer=first, trainable=w.trainable and trained)
        for w, first in zip(weights, initializers)
    ]


def named_initializer(weights: Sequence[Weight]) -> dict[str, Any] | None:
    """The ``initializer`` message that draws these weights as we would, if there is one."""
    first: Any = weights[0].initializer
    kinds = [kind for kind, known in INITIALIZERS.items() if type(first) is known]
    return {kinds[0]: asdict(first)} if kinds and all(w.initializer == first for w in weights) else None
