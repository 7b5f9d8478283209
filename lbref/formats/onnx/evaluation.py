"""Running a graph's nodes: each is either computed now, on constants, or becomes layers."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx

from ...ops.base import require
from ..contents import reading, supported
from .combining import joined
from .constants import FOLDS, NotConstant, fold
from .node import Node, Scope, Unreadable, label
from .operators import READERS
from .sizes import BATCH, FIX_DIMS
from .views import View, number

OPERATORS = {*READERS, *FOLDS, "If", "Loop"}
WRAPPING = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Neg",
    "Abs",
    "CumSum",
    "ReduceSum",
    "ReduceProd",
    "ReduceL1",
    "ReduceSumSquare",
}
MAX_UNROLLED = 50_000  # nodes


class Refusal(NamedTuple):
    part: str
    error: Exception


def refusals(nodes: Iterable[onnx.NodeProto], used: set[str], scope: Scope) -> Iterator[Refusal]:
    """Put the nodes' outputs into ``scope.values``, and go on past those that fail.

    An input stands in for such a node's outputs. Their shapes are then wrong, so of the nodes that follow
    from them, only operators and attributes are judged. ``used`` names the tensors that something reads.
    """
    doubtful: set[str] = set()
    for proto in nodes:
        try:
            _evaluate(proto, used, scope)
        except (ValueError, NotImplementedError) as error:
            if isinstance(error, Unreadable) or doubtful.isdisjoint(proto.input):
                yield Refusal(label(proto), error)
            for inner in _inner(proto):
                if _name(inner) not in OPERATORS and label(inner) not in str(error):
                    yield Refusal(label(inner), _unknown(inner))
            views = (x for x in map(scope.values.get, proto.input) if isinstance(x, View))
            scope.values.update(dict.fromkeys(proto.output, next(views, number(0.0).reshaped([BATCH]))))
            doubtful.update(proto.output)
        if not doubtful.isdisjoint(proto.input):
            doubtful.update(filter(None, proto.output))


def _inner(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from (inner, *_inner(inner))


def _name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _unknown(node: onnx.NodeProto) -> Unreadable:
    return Unreadable(f"the operator {_name(node)} has no layer")


def _evaluate(proto: onnx.NodeProto, used: set[str], scope: Scope) -> None:
    with reading(label(proto)):
        if _name(proto) not in OPERATORS:
            raise _unknown(proto)
        node = Node(proto, scope)
        results = _results(node)
        results = results if isinstance(results, list) else [results]
        if node.unread:
            raise Unreadable(f"attribute {', '.join(sorted(node.unread))} is not supported")
        for position, name in enumerate(proto.output):
            if name in used and (position >= len(results) or results[position] is None):
                raise Unreadable(f"its output {position}, such as indices or a mask, is not supported")
    scope.values.update(zip(proto.output, results))


def _results(node: Node) -> Any:
    constant = all(x is None or isinstance(x, np.ndarray) for x in node.inputs)
    if constant and node.operator in FOLDS:
        with suppress(NotConstant):
            result = fold(node)
            if node.operator in READERS and node.proto.output[0] not in node.proto.input:
                node.scope.recipes[node.proto.output[0]] = functools.cache(functools.partial(_again, node))
            return result
    integers = any(isinstance(x, View) and x.integer for x in node.inputs)
    wraps = node.scope.narrow and integers and node.operator in WRAPPING
    supported(
        not wraps, "an input of the graph is unsigned or short, and arithmetic on such integers wraps round"
    )
    return ({"If": _chosen, "Loop": _unrolled}.get(node.operator) or READERS[node.operator])(node)


def _again(node: Node, likely: bool) -> View:
    with reading(label(node.proto)):
        return READERS[node.operator](Node(node.proto, node.scope, likely))


def _run(graph: onnx.GraphProto, scope: Scope, given: dict[str, Any]) -> list[Any]:
    """The outputs of a graph within the graph."""
    used = {name for node in graph.node for x in (node, *_inner(node)) for name in x.input if name}
    inside = replace(scope, values=ChainMap(given, scope.values), recipes=ChainMap({}, scope.recipes))
    for proto in graph.node:
        _evaluate(proto, used | {y.name for y in graph.output}, inside)
    return [inside.values[y.name] for y in graph.output]


def _initializers(graph: onnx.GraphProto, scope: Scope) -> dict[str, Any]:
    return {tensor.name: scope.initializer(tensor) for tensor in graph.initializer}


def _chosen(node: Node) -> list[Any]:
    """A branch that is known now, as where PyTorch asks whether an axis can be squeezed."""
    branches = node.attribute("else_branch"), node.attribute("then_branch")
    graph = branches[bool(node.constant(0, "cond"))]
    return _run(graph, node.scope, _initializers(graph, node.scope))


def _unrolled(node: Node) -> list[Any]:
    """A loop whose length is known now, as Keras's SimpleRNN is exported. The steps share their weights."""
    body, scope = node.attribute("body"), node.scope
    inner = list(_inner(node.proto))
    supported(all(x.op_type != "Loop" for x in inner), "it holds another loop")
    limit, going = node.constant(0, "M"), node.constant(1, "cond")
    carried, own = [scope.values[name] for name in node.proto.input[2:]], _initializers(body, scope)
    counted, steps = going is None, list[list[Any]]()
    while (limit is None or len(steps) < limit) and (counted or going):
        require(len(steps) * max(len(inner), 1) < MAX_UNROLLED, "it is too long to unroll")
        given = [np.array(len(steps)), np.array(True), *carried]
        going, *results = _run(body, scope, own | dict(zip([x.name for x in body.input], given, strict=True)))
        supported(
            isinstance(going, np.ndarray) and going.dtype == bool, f"its length is not fixed: {FIX_DIMS}"
        )
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    collected = [x for step in steps for x in step]
    supported(
        all(isinstance(x, View) for x in collected),
        "it collects values that are not computed for each sample",
    )
    return [*carried, *[joined([x.unsqueezed(0) for x in outputs], 0) for outputs in zip(*steps)]]
