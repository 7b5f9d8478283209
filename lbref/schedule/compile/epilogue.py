"""What follows backward, as nodes on the training state: first for each weight, then for each bucket."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf

from ...backend import Spec
from ...backend.spec import Shard, aligned
from ...layers import Graph, Place, Tensor
from .steps import GRADIENT, WEIGHT, Step


def with_gradients(graph: Graph, keys: Sequence[str]) -> Graph:
    """With a tensor for the gradient of each of these weights.

    A running statistic has no gradient, so its next value waits in that place until the step is committed.
    """
    gradients = {key: replace(graph.weights[key], name=f"d({key})") for key in keys}
    places = {x: Place(GRADIENT, (key,)) for key, x in (gradients | graph.updates).items()}
    return replace(graph, gradients=gradients, places=places)


def buckets(
    kinds: Mapping[str, object],
    specs: Mapping[str, Spec],
    limit: float = inf,
    sizes: Mapping[str, int] = {},
) -> list[tuple[str, ...]]:
    """The keys of ``kinds``, in runs of neighbours of one kind and dtype. The last run comes first.

    A run ends once it has ``limit`` entries, counted by ``sizes`` where ranks must agree on that.
    """
    runs: list[list[str]] = []
    last, filled = None, 0
    for key, spec in reversed(list(specs.items())):
        kind = (kinds[key], spec.dtype) if key in kinds else None
        if kind and (kind != last or filled >= limit):
            runs.append([])
            filled = 0
        if last := kind:
            runs[-1].append(key)
            filled += sizes.get(key, spec.size)
    return [tuple(run[::-1]) for run in runs]


def within_whole(spec: Spec, block: str) -> bool:
    """Whether a block has other ranks' shards round this one. It then shares no bucket with a neighbour."""
    return isinstance(spec, Shard) and block in spec.kept


def flat(place: Place, specs: Mapping[str, Spec]) -> Tensor:
    """A place as one vector. The gaps that align its arrays hold zeros."""
    *others, last = (specs[key] for key in place.keys)
    nbytes = sum(aligned(spec.nbytes) for spec in others) + last.nbytes
    return Tensor(str(place), (nbytes // last.dtype.itemsize,), last.dtype)


def bucketed(graph: Graph, specs: Mapping[str, Spec], apart: Collection[str]) -> Graph:
    """With one entrywise node for each bucket of weights, where the epilogue has one for each weight.

    Neighbours share a node if they have the same other inputs, unless one is to be kept ``apart``.
    """
    nodes = {graph.places[node.outputs[0]].keys[0]: node for node in graph.epilogue}
    places = {x: place for x, place in graph.places.items() if place.keys[0] not in nodes}
    apart = {*apart, *[key for key in nodes if within_whole(specs[key], WEIGHT)]}
    kinds = {
        key: (type(node.op), node.backend, key in apart and key, *[x for x in node.inputs if x in places])
        for key, node in nodes.items()
    }

    def widened(x: Tensor | None, keys: tuple[str, ...]) -> Tensor | None:
        if x is None or x in places:
            return x
        place = graph.places[x]._replace(keys=keys)
        places[whole := flat(place, specs)] = place
        return whole

    merged = []
    for keys in reversed(buckets(kinds, specs)):
        node = nodes[keys[0]]
        inputs, outputs = (tuple(widened(x, keys) for x in side) for side in (node.inputs, node.outputs))
        merged.append(replace(node, inputs=inputs, outputs=outputs))  # type: ignore[arg-type]
    return replace(graph, epilogue=merged, places=places)


def hoisted(steps: Sequence[Step], later: Iterable[Step]) -> list[Step]:
    """``steps``, with each of ``later`` in turn as soon as the training state that it reads is written.

    So an allreduce starts while backward goes on, and a gradient is measured while it is in the cache.
    """
    written = {
        (slot.place.block, key): i
        for i, step in enumerate(steps)
        for slot in step.writes
        for key in (slot.place.keys if slot.place else ())
        if slot.place
    }
    after: dict[int, list[Step]] = defaultdict(list)
    ready = 0
    for step in later:
        places = [slot.place for slot in step.reads if slot.place]
        ready = max([ready, *[written.get((place.block, key), 0) for place in places for key in place.keys]])
        last = steps[ready]
        after[ready].append(replace(step, layer=last.layer, phase=last.phase, micro_batch=last.micro_batch))
    return [each for i, step in enumerate(steps) for each in (step, *after[i])]
