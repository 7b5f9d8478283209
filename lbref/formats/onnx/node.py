"""One ONNX node, as the functions that turn it into layers see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from ...layers import Layer, Weight
from ...ops import Array
from ...ops.base import require
from ..contents import supported, weight_of
from ..disk import inside
from . import gates
from .views import FIX_DIMS, View


@dataclass
class Scope:
    """What the nodes of one graph share."""

    opset: int
    #: Where the model's other files are. None for a model that came from memory.
    folder: Path | None
    #: The batch size, if the graph fixes it. The model that is made from it never does.
    batch: int | None = None
    #: By tensor: an array if it is known already, and otherwise a ``View``.
    values: dict[str, Any] = field(default_factory=dict)
    #: The tensors that are initializers, or only other names for one.
    parameters: set[str] = field(default_factory=set)
    shared: dict[Any, Weight] = field(default_factory=dict)

    def array(self, tensor: onnx.TensorProto) -> Array:
        if external_data_helper.uses_external_data(tensor):
            location = external_data_helper.ExternalDataInfo(tensor).location
            if self.folder is None:
                raise ValueError(f"the values of {tensor.name!r} are in {location!r}: give the model's path")
            inside(self.folder, location)
            try:
                external_data_helper.load_external_data_for_tensor(tensor, str(self.folder))
            except onnx.checker.ValidationError as error:
                raise ValueError(str(error)) from None
            tensor.ClearField("data_location")
        values = numpy_helper.to_array(tensor)
        supported(values.dtype.kind not in "Oc", f"{tensor.name!r} holds no real numbers")
        return values.astype(np.float32) if "float16" in values.dtype.name else values


class Node:
    """It notes which attributes were looked at, so that none can be ignored by accident."""

    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self.proto, self.scope, self.operator = proto, scope, proto.op_type
        for name in filter(None, proto.input):
            require(name in scope.values, f"nothing before it gives its input {name!r}")
        self.inputs: list[Any] = [scope.values[name] if name else None for name in proto.input]
        self.attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.unread = set(self.attributes)

    def attribute(self, name: str, default: Any = None) -> Any:
        self.ignore(name)
        if name not in self.attributes:
            return default
        value = helper.get_attribute_value(self.attributes[name])
        if isinstance(value, onnx.TensorProto):
            return self.scope.array(value)
        if isinstance(value, list):
            return [item.decode() if isinstance(item, bytes) else item for item in value]
        return value.decode() if isinstance(value, bytes) else value

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute with one of the ``allowed`` values, of which the first is ONNX's default."""
        value = self.attribute(name, allowed[0])
        supported(value in allowed, f"attribute {name}={value!r} is not supported")
        return value

    def ignore(self, *names: str) -> None:
        self.unread.difference_update(names)

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def constant(self, position: int, name: str, sizes: bool = False) -> Any:
        """An input that is known already, or None if it is absent. With ``sizes``, it may hold a ``Size``."""
        value = self.input(position)
        supported(not isinstance(value, View), f"its input {name} must be an initializer or a constant")
        supported(
            sizes or value is None or value.dtype != object, f"its input {name} is not fixed: {FIX_DIMS}"
        )
        return value

    def setting(self, name: str, position: int, default: Any = None, sizes: bool = False) -> Any:
        """What older opsets give as an attribute, and newer ones as an input."""
        value = self.constant(position, name, sizes)
        return self.attribute(name, default) if value is None else value.tolist()

    def view(self, position: int = 0) -> View:
        supported(
            isinstance(self.input(position), View), f"its input {position} must depend on the graph's inputs"
        )
        return self.inputs[position]

    def real(self, batch_axis: int = 0) -> Layer:
        """The first input, which must hold real numbers and have its batch axis there."""
        supported(
            not self.view().integer, "its input holds integers (int or uint), not floating-point numbers"
        )
        return self.view().expect(batch_axis)

    def weights(self, **arrays: Array | None) -> dict[str, Weight]:
        """The layer's weights. Nodes share them if they name the same ones, in the same form.

        One bias in common is not enough: exporters store equal vectors once, such as all those still at 0.
        """
        names = tuple(name for name, x in zip(self.proto.input, self.inputs) if isinstance(x, np.ndarray))
        weights: dict[str, Weight] = {}
        for key, values in arrays.items():
            if values is not None:
                form = self.operator if self.operator in gates.ORDER else None, values.shape, values.strides
                identity = (names, key, *form) if weights else (names[0], *form)
                weights[key] = self.scope.shared.setdefault(identity, weight_of(values))
        return weights

    def is_parameter(self, position: int) -> bool:
        return self.proto.input[position] in self.scope.parameters
