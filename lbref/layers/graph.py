"""What layers lower to: ops on tensors of known shape, in an order in which they can run."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..ops import Cast, Op, Shape
from ..ops.axes import Axes, axes_of
from ..ops.base import shapes_of
from ..ops.bfloat16 import in_precision
from ..ops.calls import describe_outputs, input_dtype, padded_inputs


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    dtype: np.dtype
    #: On one rank of several: which part of the whole tensor this is.
    partition: Any = None

    def __str__(self) -> str:
        return f"{self.name}[{'x'.join(map(str, self.shape))}]"


@dataclass(frozen=True, eq=False)
class Node:
    op: Any
    inputs: tuple[Any, ...]  # tensors, and None for an absent one
    outputs: tuple[Tensor, ...]
    layer: str
    #: A backend or its name, where it is not the model's.
    backend: Any = None
    #: "bfloat16" if the factors of its matrix products are rounded to that.
    precision: str | None = None

    @cached_property
    def axes(self) -> Axes | None:
        """What the op declares, for these shapes."""
        return axes_of(self.op, shapes_of(self.inputs), shapes_of(self.outputs))

    @property
    def definition(self) -> Op:
        return in_precision(self.op, self.precision)

    def flops(self, requires_gradient: Container[Tensor] | None = None) -> int:
        """Those of its matrix products: forward, or backward if some tensors ``requires_gradient``."""
        total = 0
        for letters, factors in self.axes.products.items() if self.axes else ():
            passes = 1
            if requires_gradient is not None:  # each factor's gradient is a product of the same size
                passes = 2 - sum(x not in requires_gradient for i in factors if (x := self.inputs[i]))
            total += 2 * passes * self.axes.multiply_adds(letters)  # type: ignore[union-attr]
        return total

    def __str__(self) -> str:
        inputs = ", ".join(x.name if x else "-" for x in self.inputs)
        return f"{', '.join(map(str, self.outputs))} = {self.op}({inputs})" + (
            f" in {self.precision}" if self.precision else ""
        )


class Place(NamedTuple):
    """A part of a model's training state: the arrays of neighbouring ``keys`` in one of its blocks."""

    block: str  # "weight", "gradient", or the name of an optimizer's state
    keys: tuple[str, ...]
    #: Of a weight that is sharded, as by ZeRO: whether this is all of it, and not just this rank's shard.
    whole: bool = False

    def __str__(self) -> str:
        keys = " .. ".join(dict.fromkeys((self.keys[0], self.keys[-1])))
        return (
            keys if self.block == "weight" else f"{'d' if self.block == 'gradient' else self.block}({keys})"
        )


@dataclass(repr=False)
class Graph:
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    #: The seed and the step count, from which dropout draws its masks.
    counter: Tensor = field(default_factory=lambda: Tensor("counter", (2,), np.dtype(np.int64)))
    #: The outputs that were asked for, by layer.
    results: dict[Any, Tensor] = field(default_factory=dict)
    objective: Tensor | None = None
    #: The next value of each running statistic, by its weight's key.
    updates: dict[str, Tensor] = field(default_factory=dict)
    #: The gradient of each weight that is trained, as backward leaves it.
    gradients: dict[str, Tensor] = field(default_factory=dict)
    #: The nodes that follow backward: they add up gradients over ranks, measure them, and update weights.
    epilogue: list[Node] = field(default_factory=list)
    #: The tensors, other than ``weights``, that are read from the training state or written to it.
    places: dict[Tensor, Place] = field(default_factory=dict)

    def add(self, op: Op, *inputs: Any, layer: str, backend: Any = None) -> tuple[Tensor, ...]:
        """Append a node, and return its outputs."""
        inputs = padded_inputs(op, inputs)
        outputs = tuple(
            Tensor(f"{layer}:{len(self.nodes)}{f'.{i}' if i else ''}", shape, dtype)
            for i, (shape, dtype) in enumerate(describe_outputs(op, inputs))
        )
        self.nodes.append(Node(op, inputs, outputs, layer, backend))
        return outputs

    def add_in(
        self, real: np.dtype, op: Op, *inputs: Any, layer: str, backend: Any = None
    ) -> tuple[Tensor, ...]:
        """``add``, after converting the inputs for arithmetic in the dtype ``real``."""
        converted = []
        for name, x in zip(op.input_names(len(inputs)), inputs):
            dtype = x and input_dtype(op, name, x.dtype, real)
            converted.append(self.add(Cast(dtype.name), x, layer=layer)[0] if x and dtype != x.dtype else x)
        return self.add(op, *converted, layer=layer, backend=backend)

    def goals(self) -> list[Tensor]:
        """The tensors that are read once the nodes have run."""
        return [*self.results.values(), *filter(None, [self.objective]), *self.updates.values()]

    def pruned(self, goals: Iterable[Tensor] | None = None) -> "Graph":
        """Without the nodes that lead to no goal."""
        needed, nodes = set(self.goals() if goals is None else goals), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return replace(self, nodes=nodes[::-1])

    def __repr__(self) -> str:
        return "\n".join(map(str, self.nodes + self.epilogue))


@contextmanager
def blame(layer: str) -> Iterator[None]:
    """Put a layer's name in front of the complaints about it."""
    try:
        yield
    except (ValueError, TypeError, NotImplementedError) as error:
        if error.args and isinstance(error.args[0], str):
            error.args = (f"{layer}: {error.args[0]}", *error.args[1:])
        raise
