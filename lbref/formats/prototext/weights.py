"""LBANN's weights objects. Each is a matrix, stored column by column, that holds one or two of ours."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import asdict, replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import layers
from ...layers import Initializer, Layer, ValueInitializer, Weight
from ...ops import Array, Shape
from ...ops.base import require, require_shape
from ..disk import inside, write_atomically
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


class Held(NamedTuple):
    """Our weights in one object, and whether its values come in Fortran's order."""

    weights: list[Weight]
    fortran: bool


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


def matrix_shape(weights: Sequence[Weight], key: str, fortran: bool) -> Shape:
    """The height and width of the object that holds ``weights``, of which the first has this key."""
    shape = weights[0].shape
    if "matrix" in key or key == "embeddings":
        return shape if fortran else shape[::-1]
    return prod(shape), len(weights)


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
        parts = np.split(_values(settings, matrix_shape(weights, key, fortran), folder), len(weights))
        initializers = [ValueInitializer(x.reshape(shape, order="F" if fortran else "C")) for x in parts]
    trained = not proto.optimizer.HasField("no_optimizer")
    return [
        replace(w, initializer=first, trainable=w.trainable and trained)
        for w, first in zip(weights, initializers)
    ]


def _values(settings: Any, shape: Shape, folder: Path) -> Array:
    """Column by column, from the text or from a NumPy file."""
    if hasattr(settings, "file"):
        matrix = np.load(inside(folder, settings.file), mmap_mode="r", allow_pickle=False)
        require(matrix.dtype.kind == "f", f"{settings.file} must hold floating-point numbers")
        require_shape(settings.file, (matrix.size, 1) if shape[1] == 1 else matrix.shape, shape)
        return np.array(matrix).ravel("C" if shape[1] == 1 else "F")
    values = np.array(settings.values_d or settings.values)
    require(values.size == prod(shape), f"it has {values.size} values, and its layer needs {prod(shape)}")
    return values


def as_file(matrix: Array, text: Path) -> dict[str, Any]:
    """Write a NumPy file beside ``text``. Its name is its checksum, so an older text keeps its own files."""
    np.save(buffer := io.BytesIO(), np.ascontiguousarray(matrix))
    name = f"{text.name}.weights/{hashlib.sha256(buffer.getvalue()).hexdigest()[:16]}.npy"
    (text.parent / name).parent.mkdir(exist_ok=True)
    write_atomically(text.parent / name, buffer.getvalue())
    return {"numpy_initializer": {"file": name}}


def named_initializer(weights: Sequence[Weight]) -> dict[str, Any] | None:
    """The ``initializer`` message that draws these weights as we would, if there is one."""
    first: Any = weights[0].initializer
    kinds = [kind for kind, known in INITIALIZERS.items() if type(first) is known]
    return {kinds[0]: asdict(first)} if kinds and all(w.initializer == first for w in weights) else None
