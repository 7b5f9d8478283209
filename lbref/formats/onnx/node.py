"""One ONNX node, as the functions that turn it into layers see it."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from ...layers import Layer, Weight
from ...ops import Array
from ...ops.base import require
from ..contents import supported
from ..disk import inside
from .lifting import beside, lifted
from .parameters import Parameters, is_tracked, plain
from .sizes import FIX_DIMS
from .views import View, holds_truth


class Unreadable(NotImplementedError):
    """An operator, attribute or output that is not supported, whatever the node's inputs are."""


@dataclass
class Scope:
    """What the nodes of one graph share."""

    opset: int
    #: Where the model's other files are. None for a model that came from memory.
    folder: Path | None
    parameters: Parameters
    #: That of the graph's real numbers.
    dtype: str
    #: ONNX's type of each tensor for which the file declares one.
    types: Mapping[str, int]
    #: Whether the user says that the nodes in training mode are so only because of how they were exported.
    exported_for_training: bool = False
    #: The batch size, if the graph fixes it. The model that is made from it never does.
    batch: int | None = None
    #: By tensor: an array if it is known already, and otherwise a ``View``.
    values: MutableMapping[str, Any] = field(default_factory=dict)
    #: For each constant that a node computed, a function that computes it with layers. See ``lifted``.
    recipes: MutableMapping[str, Callable[[bool], View]] = field(default_factory=dict)
    #: The tensors after which the layers that hold constants are named.
    names: dict[Layer, str] = field(default_factory=dict)
    #: Whether an input holds integers that are unsigned or of less than 32 bits, whose sums wrap round.
    narrow: bool = False

    def views(self) -> Iterator[View]:
        return (x for x in self.values.values() if isinstance(x, View))

    def initializer(self, tensor: onnx.TensorProto) -> Array:
        return self.parameters.register(self.parameters.exporter.origin(tensor.name), self.array(tensor))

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

    def __init__(self, proto: onnx.NodeProto, scope: Scope, likely: bool = False) -> None:
        self.proto, self.scope, self.operator = proto, scope, proto.op_type
        #: Whether it computes a constant that looks as if it had been learned.
        self.likely = likely
        for name in filter(None, proto.input):
            require(name in scope.values, f"nothing before it gives its input {name!r}")
        self.inputs: list[Any] = [plain(scope.values[name]) if name else None for name in proto.input]
        if self.operator == "CastLike" and (isinstance(self.input(1), View) or self.input(1).dtype == object):
            self.inputs[1] = np.zeros((), self._type(1))  # only its type counts, so a constant stays one
        self.arguments = scope.parameters.exporter.arguments(proto)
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
        if value not in allowed:
            raise Unreadable(f"attribute {name}={value!r} is not supported")
        return value

    def ignore(self, *names: str) -> None:
        self.unread.difference_update(names)

    def input(self, position: int) -> Any:
        return self.inputs[position] if position < len(self.inputs) else None

    def constant(self, position: int, name: str, sizes: bool = False) -> Any:
        """An input that is known already, or None if it is absent. With ``sizes``, it may hold a ``Size``."""
        value = self.input(position)
        known = value is None or isinstance(value, np.ndarray)
        supported(known, f"its input {name} must be an initializer or a constant")
        supported(
            sizes or value is None or value.dtype != object, f"its input {name} is not fixed: {FIX_DIMS}"
        )
        return value

    def setting(self, name: str, position: int, default: Any = None, sizes: bool = False) -> Any:
        """What older opsets give as an attribute, and newer ones as an input."""
        value = self.constant(position, name, sizes)
        return self.attribute(name, default) if value is None else value.tolist()

    def view(self, position: int = 0) -> View:
        """An input as a layer, even if it is a constant."""
        require(self.input(position) is not None, f"it lacks its input {position}")
        return self.inputs[position] if isinstance(self.inputs[position], View) else lifted(self, position)

    def views(self, *positions: int) -> list[View]:
        """Inputs, by default all, whose last axes correspond. See ``beside``."""
        given = {i: self.inputs[i] for i in positions or range(len(self.inputs))}
        batched = [i for i, x in given.items() if isinstance(x, View) and x.batch_axis is not None]
        if not batched:
            return list(map(self.view, given))
        lead = given[batched[0]]
        place = lead.batch_axis - lead.ndim, lead.share, lead.outer
        return [x if i in batched else beside(self, i, *place) for i, x in given.items()]

    def per_sample(self, position: int, axis: int) -> View:
        """An input that has the batch along an axis, as a constant does where the batch size is fixed."""
        x = self.inputs[position]
        x = x if isinstance(x, View) else beside(self, position, axis - x.ndim)
        return x.batched(axis) if x.batch_axis is None and x.shape[axis] == 1 else x

    def is_boolean(self, position: int) -> bool:
        x = self.inputs[position]
        return x.dtype == bool if isinstance(x, np.ndarray) else x.integer or holds_truth(x.layer)

    def _type(self, position: int) -> Any:
        """A layer does not tell truth values from integers, so for those the file must."""
        if declared := self.scope.types.get(self.proto.input[position]):
            return helper.tensor_dtype_to_np_dtype(declared)
        real = isinstance(self.inputs[position], View) and not self.is_boolean(position)
        supported(real, f"the file does not declare the type of its input {position}")
        return self.scope.dtype

    def real(self, batch_axis: int = 0) -> Layer:
        """The first input, which must hold real numbers and have its batch axis there."""
        supported(
            not self.view().integer, "its input holds integers (int or uint), not floating-point numbers"
        )
        return self.view().expect(batch_axis)

    def fill_value(self) -> Array:
        return self.attribute("value", np.zeros((), np.float32)).reshape(())

    def learned(self, given: Array) -> bool:
        """A guess, for where the file does not say. What is subtracted or divided by prepares the data."""
        if self.scope.parameters.exporter.torchscript:  # its initializers are all from the state dict
            usual = self.operator not in ("Sub", "Div")
        else:
            usual = self.operator in ("Add", "Sum", "Mul", "Expand", "Tile")
        return self.operator == "PRelu" or (given.size > 1 and (usual or self.likely))

    def tracked(self, position: int, name: str) -> Any:
        """A ``constant`` of real numbers, from which weights can be made. See ``parameters``."""
        if self.constant(position, name) is None:
            return None
        given = self.scope.values[self.proto.input[position]]
        supported(is_tracked(given), f"its input {name} must hold floating-point numbers")
        return given

    def trains(self, given: Array, likely: bool | None = None) -> bool:
        return self.scope.parameters.trains(given, self.arguments, likely)

    def weight(self, key: str, given: Array, trained: bool, beside: Weight | None = None) -> Weight:
        return self.scope.parameters.weight(key, given, trained, self.arguments, beside)

    def weights(self, **arrays: Array | None) -> dict[str, Weight]:
        """A layer's weights, from tracked constants."""
        weights: dict[str, Weight] = {}
        for key, given in arrays.items():
            if given is not None:
                weights[key] = self.weight(key, given, self.trains(given), next(iter(weights.values()), None))
        return weights

    def training_mode(self, on: Any) -> None:
        """Our layers take their mode from the call, so a node must not be meant to stay in training mode."""
        switched = self.scope.exported_for_training or self.scope.parameters.exporter.follows_the_mode(
            self.proto
        )
        if on and not switched:
            raise Unreadable(
                "it is in training mode in inference too, but predict would turn that off. "
                "If it should be off there, give exported_for_training=True"
            )


def label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(filter(None, node.output))!r}"
