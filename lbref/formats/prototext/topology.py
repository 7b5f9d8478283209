"""The layers of a file as a graph of names, before any of ours is made."""

import graphlib
from typing import Any

from ...ops.base import require
from ..contents import Names
from .schema import LAYER_TYPES, chosen
from .text import Document

MOVES = "identity", "split", "slice", "reshape", "permute", "concatenation"


class Topology:
    def __init__(self, document: Document) -> None:
        self.protos, self.places = by_name(document, "layer")
        self.kinds = {name: self._kind(name) for name in self.protos}
        self.parents, self.children = self._edges()
        model = document.proto.model
        #: The layers that the objective, a metric or a hint refers to.
        self.named = {
            *[term.layer for term in model.objective_function.layer_term],
            *[metric.layer_metric.layer for metric in model.metric],
            *[proto.hint_layer for proto in model.layer],
        }

    def _kind(self, name: str) -> str:
        kinds = chosen(self.protos[name], LAYER_TYPES)
        require(len(kinds) == 1, f"{self.places[name]}: {name} must have one layer type, got {kinds}")
        return kinds[0]

    def _edges(self) -> tuple[dict[str, dict[str, None]], ...]:
        """An edge may be given at either end. As in LBANN, one that is given twice counts once."""
        for name, proto in self.protos.items():
            named = {"parents": proto.parents, "children": proto.children, "hint_layer": [proto.hint_layer]}
            for field, others in named.items():
                for other in (other for other in others if other and other not in self.protos):
                    raise ValueError(f"{self.places[name]}: {field} has {other!r}, which is no layer")
        parents = {name: dict.fromkeys(proto.parents) for name, proto in self.protos.items()}
        children = {name: dict.fromkeys(proto.children) for name, proto in self.protos.items()}
        for name in self.protos:
            for parent in parents[name]:
                children[parent].setdefault(name)
            for child in children[name]:
                parents[child].setdefault(name)
        return parents, children

    def needs(self, name: str) -> list[str]:
        """The layers that must be made before this one."""
        return [*self.parents[name], *filter(None, [self.protos[name].hint_layer])]

    def order(self) -> list[str]:
        try:
            return list(graphlib.TopologicalSorter({x: self.needs(x) for x in self.protos}).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1]
            raise ValueError(
                f"{self.places[cycle[0]]}: the layers {' > '.join(cycle)} form a cycle"
            ) from None

    def is_idle(self, name: str) -> bool:
        """Whether an input is only there to take a field that the data reader has, while others are used."""
        reached = [name]
        for parent in reached:
            reached += [child for child in self.children[parent] if child not in reached]
        passed_on = all(self.kinds[x] in ("identity", "split", "dummy") for x in reached[1:])
        return passed_on and len(reached) < len(self.protos) and self.named.isdisjoint(reached)

    def holds_indices(self, name: str) -> bool:
        """Whether an input is read only by embeddings and as labels. LBANN keeps such indices as floats."""
        pending, seen, uses = [name], {name}, set()
        for parent in pending:
            for child in self.children[parent]:
                if self.kinds[child] not in MOVES:
                    labels = (
                        self.protos[child].cross_entropy.use_labels
                        and list(self.parents[child])[-1] == parent
                    )
                    uses.add(labels or self.kinds[child] == "embedding")
                elif child not in seen:
                    seen.add(child)
                    pending.append(child)
        return uses == {True}


def by_name(document: Document, kind: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The model's layers or weights objects, and where each begins. Those without a name get one."""
    protos, places = {}, {}
    given = getattr(document.proto.model, kind)
    names = Names(proto.name for proto in given)
    for index, proto in enumerate(given):
        proto.name, place = (
            proto.name or names.fresh(f"{kind}{index}"),
            document.place(f"model/{kind}", index),
        )
        require(proto.name not in protos, f"{place}: the name {proto.name!r} is used twice")
        protos[proto.name], places[proto.name] = proto, place
    return protos, places
