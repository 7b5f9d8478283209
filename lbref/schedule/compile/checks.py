"""Labels, indices and lengths are checked on the host before any kernel runs, since kernels trust them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ...backend import Backend
from ...layers import Graph, Node, Tensor
from ...layers.graph import blame
from ...ops import Op
from ...ops.base import as_tuple
from ...ops.chain import Shaped


def has_check(op: Op) -> bool:
    return type(op).check_values is not Op.check_values


def is_index(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype.kind == "i"


def late_indices(graph: Graph) -> set[Tensor]:
    """The integer tensors that are made from real numbers, and so cannot be known in advance."""
    late: set[Tensor] = set()
    for node in graph.nodes:
        if any(x in late or x.dtype.kind == "f" for x in node.inputs if x):
            late.update(filter(is_index, node.outputs))
    return late


def check_node(node: Node, value: Callable[[Tensor], Any]) -> None:
    try:
        node.op.check_values(*[value(x) if is_index(x) else x and Shaped(x.shape) for x in node.inputs])
    except ValueError:
        with blame(node.layer):  # entered only now, since this runs at every step
            raise


class ValueChecks:
    """The ops of a graph that limit their integer inputs, and the ops that lead to those inputs."""

    def __init__(self, graph: Graph) -> None:
        late = late_indices(graph)
        self.checked = [n for n in graph.nodes if has_check(n.op) and late.isdisjoint(n.inputs)]
        indices = [x for node in self.checked for x in node.inputs if is_index(x)]
        self.feeding = graph.pruned(indices).nodes
        read = {*indices, *[x for node in self.feeding for x in node.inputs]}
        self.inputs = {name: x for name, x in graph.inputs.items() if x in read}
        self.counter = graph.counter

    def __call__(self, arrays: Mapping[str, Any], backend: Backend) -> None:
        if not self.checked:
            return
        values = {x: on_host(arrays[name], backend) for name, x in self.inputs.items()}
        values[self.counter] = np.zeros(2, np.int64)  # any counter is valid
        evaluate(self.feeding, values)
        for node in self.checked:
            check_node(node, values.__getitem__)


def on_host(array: Any, backend: Backend) -> np.ndarray:
    return backend.download(array) if hasattr(array, "__cuda_array_interface__") else np.asarray(array)


def evaluate(nodes: Iterable[Node], values: dict[Tensor, Any]) -> dict[Node, Any]:
    """Run nodes by their ops' own ``forward``, adding the outputs to ``values``. Returns what each saved."""
    saved = {}
    for node in nodes:
        outputs, saved[node] = node.definition.compute(*[x and values[x] for x in node.inputs])
        values.update(zip(node.outputs, as_tuple(outputs)))
    return saved
