"""The passes that put ZeRO's collectives into a rank's graph, and that overlap them with its other steps."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..layers import Graph, Node, Place, Tensor
from ..schedule.compile.epilogue import buckets
from ..schedule.compile.steps import BACKWARD, GATHERED, GRADIENT, WEIGHT, Passes, Slot, Step
from .gradients import BUCKET_SIZE
from .layout import Layout
from .sharding import START, WAIT, Allgather, ReduceScatter

# On the graph


def read_as_shards(graph: Graph, layout: Layout, study: bool) -> list[str]:
    """The weights that go through an ``Allgather``. A run for study sums each layer's gradients at once."""
    return [
        key
        for key, sharding in layout.shardings.items()
        if sharding.stage == 3 or (key in graph.gradients and (sharding.stage == 2 or study))
    ]


def gather_weights(graph: Graph, shards: Mapping[str, Tensor], layout: Layout, study: bool) -> Graph:
    """With ``shards`` as its weights, and an ``Allgather`` before the first node that reads a layer's.

    A layer that has only vectors, such as a norm, shares that of the layer before it.
    """
    network, shardings = layout.network, layout.shardings
    owners = {key: network.name(network.owners[key][0]) for key in shards}
    # Trained and frozen weights travel apart, or backward would be asked for the gradients of both.
    kinds = {key: (shardings[key].stage, key in graph.gradients) for key in shards}
    read = {x for node in graph.nodes for x in node.inputs}
    left = {graph.weights[key]: key for key in shards if graph.weights[key] in read}
    units: dict[Node, list[list[str]]] = {}
    unit: list[str] = []
    for node in graph.nodes:
        if unit and layout.ranks(node.layer) != layout.ranks(owners[unit[0]]):
            unit = []
        for owner, kind in dict.fromkeys((owners[left[x]], kinds[left[x]]) for x in node.inputs if x in left):
            keys = [
                left.pop(x) for x, key in list(left.items()) if (owners[key], kinds[key]) == (owner, kind)
            ]
            small = not study and all(len(graph.weights[key].shape) == 1 for key in keys)
            if small and unit and owner == node.layer and kind == kinds[unit[0]]:
                unit += keys
            else:
                units.setdefault(node, []).append(unit := keys)

    def gather(keys: list[str]) -> Node:
        op = Allgather({key: shardings[key] for key in keys}, at_once=study)
        return Node(
            op, tuple(shards[k] for k in keys), tuple(graph.weights[k] for k in keys), owners[keys[0]]
        )

    nodes = [each for node in graph.nodes for each in (*map(gather, units.get(node, ())), node)]
    wholes = {graph.weights[key]: Place(WEIGHT, (key,), True) for key in shardings if key not in shards}
    return replace(graph, nodes=nodes, weights=graph.weights | dict(shards), places=graph.places | wholes)


def scatter_gradients(graph: Graph, layout: Layout, specs: Mapping[str, Any]) -> Graph:
    """Stage 1's gradients are added up as data parallelism's are, but only the first half of the way."""
    stored_whole = [key for key in graph.gradients if graph.weights[key] in graph.places]
    sizes = {key: layout.shardings[key].shards.shape[0] for key in stored_whole}
    places, starts, waits = dict(graph.places), list[Node](), list[Node]()
    kinds = {key: layout.ranks(layout.network.name(layout.network.owners[key][0])) for key in stored_whole}
    for keys in buckets(kinds, specs, BUCKET_SIZE, sizes):
        op = ReduceScatter({key: layout.shardings[key] for key in keys}, START)
        terms, travelling, sums = (
            _stored(places, GRADIENT, keys, specs, whole) for whole in (True, True, False)
        )
        starts.append(Node(op, terms, travelling, ""))
        waits.append(Node(replace(op, half=WAIT), travelling, sums, ""))
    epilogue = sorted(graph.epilogue + starts + waits, key=lambda node: node.op.half == WAIT)
    return replace(graph, epilogue=epilogue, places=places) if starts else graph


def share_update(keys: Collection[str], layout: Layout, specs: Mapping[str, Any]) -> Graph:
    """In stages 1 and 2, an update of the weights ``keys`` ends with the ranks handing their shards round."""
    graph, weights = Graph(), {key: x for key, x in layout.shardings.items() if key in keys and x.stage < 3}
    shards, wholes = (_stored(graph.places, WEIGHT, weights, specs, whole) for whole in (False, True))
    return replace(graph, epilogue=[Node(Allgather(weights), shards, wholes, "")] if weights else [])


def _stored(
    places: dict[Tensor, Place], block: str, keys: Collection[str], specs: Mapping[str, Any], whole: bool
) -> tuple[Tensor, ...]:
    """New tensors for some of the training state, which are entered in ``places``."""
    made = {}
    for key in keys:
        place, spec = Place(block, (key,), whole), specs[key].whole if whole else specs[key]
        made[Tensor(str(place), spec.shape, spec.dtype)] = place
    places |= made
    return tuple(made)


# On the steps of one micro-batch


def overlap(passes: Passes, layout: Layout) -> Passes:
    """Fetch weights a layer ahead, drop them after forward, and let gradients travel behind backward.

    Stage 2 has its weights already, so there only the backward step of an ``Allgather`` remains.
    """
    forward, backward = passes
    gathers = [step for step in forward if _is_gather(step)]
    if not gathers:
        return passes
    slots, fetched = {}, []
    for step in gathers:
        for (key, sharding), slot in zip(_op(step).weights.items(), step.writes):
            stored = Slot.at(Place(WEIGHT, (key,), True), slot.spec)
            slots[slot] = replace(slot, role=GATHERED) if sharding.stage == 3 else stored
        fetched += [step] * (sharding.stage == 3)
    forward = [step for step in forward if step in fetched or step not in gathers]
    backward = _gathered_again(fetched, backward)
    forward, backward = ([step.renamed(slots) for step in steps] for steps in (forward, backward))
    return Passes(_in_halves(forward, layout), _in_halves(backward, layout))


def _op(step: Step) -> Any:
    return step.task and step.task.node.op


def _is_gather(step: Step) -> bool:
    return isinstance(_op(step), Allgather) and not _op(step).at_once


def _gathered_again(gathers: Sequence[Step], backward: Sequence[Step]) -> list[Step]:
    """Each goes before the first step of an op that reads it, which is the same place on every rank.

    What a step's kernel reads would not be: a rank that idles reads nothing.
    """
    makers = {y: step for step in gathers for y in step.task.node.outputs}  # type: ignore[union-attr]
    steps, done = [], set[Step]()
    for step in backward:
        read = [x for node in (step.task.parts if step.task else ()) for x in node.inputs]
        for gather in dict.fromkeys(makers[x] for x in read if x in makers):
            steps += [replace(gather, phase=BACKWARD)] * (gather not in done)
            done.add(gather)
        steps.append(step)
    return steps


def _in_halves(steps: Sequence[Step], layout: Layout) -> list[Step]:
    """An allgather starts when the last has ended, and a reduce-scatter ends when the next is to start.

    Neither is in flight during a step of another sub-grid, so a pipeline can be cut there.
    """
    result: list[Step] = []
    travelling: list[Step] = []
    ranks, earliest = None, 0
    for step in steps:
        if step.layer and layout.ranks(step.layer) != ranks:
            result += travelling
            ranks, earliest, travelling = layout.ranks(step.layer), len(result), []
        if not _is_gather(step):
            result.append(step)
        elif step.dinputs:  # type: ignore[attr-defined]
            result += [*travelling, _half(step, START)]
            travelling = [_half(step, WAIT)]
        else:
            result.insert(earliest, _half(step, START))
            result.append(_half(step, WAIT))
            earliest = len(result)
    return result + travelling


def _half(step: Any, half: str) -> Step:
    """Both halves use all of the step's memory, so that it is left alone between them."""
    kernel = step.task.kernel.half(half)
    reads = [*step.reads, *step.writes] if half == WAIT and not step.dinputs else step.reads
    return replace(step, task=replace(step.task, kernel=kernel), label=kernel.label, reads=reads)
