"""LBANN's optimizers, and the callbacks that change training, as one optimizer of ours; and back."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...layers import IdentityZero, Network, UnknownName
from ...ops.base import require
from ...training import SGD, AdaGrad, Adam, Alternate, CosineDecay, Groups, Optimizer, RMSprop
from ...training.callbacks import CallbackSchedule, Freezing, ReplaceWeights
from ...training.selection import as_selectors, select
from ..contents import reading, supported
from .schema import CALLBACKS, OPTIMIZER, chosen
from .text import Document

#: Our classes have LBANN's fields, by the same names.
OPTIMIZERS: dict[str, Any] = {"sgd": SGD, "adam": Adam, "rmsprop": RMSprop, "adagrad": AdaGrad}
#: Their other settings, which LBANN lacks.
LACKING = "weight_decay", "momentum", "centered", "initial_accumulator_value"
SCHEDULE = "_learning_rate"

Keys = tuple[str, ...]


class Limit(NamedTuple):
    """On the joint norm of the gradients of some weights objects."""

    norm: float
    objects: frozenset[Keys]


def read_optimizer(document: Document) -> Any:
    """That of files which hold no model."""
    with document.refusing(), reading(document.place("optimizer")):
        return _optimizer(document.proto.optimizer)


def _optimizer(proto: Any, clip_norm: float | None = None) -> Any:
    kinds = chosen(proto, OPTIMIZER)
    require(len(kinds) < 2, f"there are several optimizers, {kinds}")
    if not kinds or kinds[0] not in OPTIMIZERS:
        return None
    settings = {name: getattr(getattr(proto, kinds[0]), name) for name in OPTIMIZER[kinds[0]]}
    settings |= {"eps_before_correction": True} if kinds == ["adam"] else {}
    return OPTIMIZERS[kinds[0]](**settings, clip_norm=clip_norm)


def callbacks(document: Document, ending: str = "") -> Iterator[tuple[str, Any, str]]:
    """The name, the message and the place of each callback that is honoured and whose name ends so."""
    for index, callback in enumerate(document.proto.model.callback):
        for name in chosen(callback, CALLBACKS):
            if name.endswith(ending):
                yield name, getattr(callback, name), document.place("model/callback", index)


def check_callbacks(document: Document) -> None:
    """Note those that cannot be honoured as they are set, or beside the rest of the file."""
    model, seen = document.proto.model, defaultdict[str, list[Any]](list)
    own = any(chosen(weights.optimizer, OPTIMIZERS) for weights in model.weights)
    for name, p, place in callbacks(document):
        earlier = seen[SCHEDULE if name.endswith(SCHEDULE) else name]
        with document.noting(place, f"callback {name}"):
            found = own or chosen(document.proto.optimizer, OPTIMIZER)
            supported(found, "it works through the optimizer, so give that file too")
            if name.endswith(SCHEDULE):
                alike = all(set(x.weights.split()) == set(p.weights.split()) for x in earlier)
                supported(alike, "LBANN's schedules share one rate, so they must name the same weights")
                supported(getattr(p, "max_iter", 1), "it needs max_iter, as the data set's size is unknown")
            elif name == "alternate_updates":
                supported(not earlier, "there can be only one")
            penalty = model.objective_function.l2_weight_regularization
            supported(name != "clip_gradient_norm" or not penalty, "LBANN adds the L2 term after it clips")
        earlier.append(p)


class Trainer:
    """``objects`` has the keys in each weights object, and ``own`` the optimizers that some have."""

    def __init__(
        self, document: Document, network: Network, objects: Mapping[Any, Keys], own: Mapping[str, Any]
    ) -> None:
        self.document, self.network, self.objects = document, network, objects
        trainable = set(network.trainable())
        #: The message of each trained object's optimizer.
        self.protos = {
            keys: own.get(name, document.proto.optimizer)
            for name, keys in objects.items()
            if trainable.intersection(keys)
        }

    def optimizer(self) -> Optimizer | None:
        with self.document.noting(self.document.place("optimizer"), "optimizer"):
            optimizer = self._groups() if self.protos else _optimizer(self.document.proto.optimizer)
            for _, p, place in callbacks(self.document, "replace_weights"):
                with self.document.noting(place, "callback replace_weights"):
                    optimizer = ReplaceWeights(optimizer, self._copies(p), p.batch_interval or 1)
            for _, p, place in callbacks(self.document, "alternate_updates"):
                with self.document.noting(place, "callback alternate_updates"):
                    first, second = (self._switched(names.split()) for names in (p.layers_1, p.layers_2))
                    turns = [Freezing(optimizer, tuple(sorted(x))) for x in (second - first, first - second)]
                    optimizer = Alternate(turns, [p.iters_1, p.iters_2])
            return optimizer
        return None

    def _named(self, p: Any) -> set[Keys]:
        """The trained objects that a callback is for. No names stand for all."""
        for name in set(p.weights.split()) - self.objects.keys():
            raise UnknownName.among("weights object", name, [x for x in self.objects if isinstance(x, str)])
        return {self.objects[name] for name in p.weights.split() or self.objects} & self.protos.keys()

    def _limits(self) -> dict[Keys, Limit]:
        """For each object that is clipped."""
        limits: dict[Keys, Limit] = {}
        for _, p, _ in callbacks(self.document, "clip_gradient_norm"):
            named = frozenset(self._named(p))
            supported(named.isdisjoint(limits), "some weights are clipped by two callbacks")
            limits |= {keys: Limit(p.value, named if p.global_norm else frozenset([keys])) for keys in named}
        return limits

    def _groups(self) -> Any:
        """A member for each set of objects that have the same settings, and are clipped together."""
        schedules = [(name, p) for name, p, _ in callbacks(self.document, SCHEDULE)]
        scheduled = self._named(schedules[0][1]) if schedules else set()
        rules = tuple((name.removesuffix(SCHEDULE), _rule(p)) for name, p in schedules)
        limits = self._limits()
        joint = next((x.norm for x in limits.values() if x.objects == self.protos.keys()), None)
        shares = defaultdict(list)
        for keys, proto in self.protos.items():
            shares[proto.SerializeToString(), keys in scheduled, None if joint else limits.get(keys)].append(
                keys
            )
        members, rates = {}, set()
        for (_, follows_rules, limit), objects in shares.items():
            supported(
                not limit or limit.objects == set(objects), "weights of one norm differ in their optimizers"
            )
            member = members[sum(objects, ())] = _optimizer(self.protos[objects[0]], limit and limit.norm)
            if member and follows_rules:
                rates.add(member.learn_rate)
                member.learn_rate = CallbackSchedule(member.learn_rate, rules)
        if not any(members.values()):
            return None
        supported(all(members.values()), "some weights have their own and others none: give its file too")
        supported(len(rates) < 2, "LBANN's schedules share one rate, but the weights start from several")
        others = members.pop(max(members, key=len))
        return (
            Groups(members, others, clip_norm=joint)
            if members
            else replace(others, clip_norm=joint or others.clip_norm)
        )

    def _layers(self, names: Sequence[str]) -> list[Any]:
        """None stands for a layer that nothing in the network depends on."""
        known = [proto.name for proto in self.document.proto.model.layer]
        for name in set(names).difference(known):
            raise UnknownName.among("layer", name, known)
        return list(map(self.network.layers.get, names))

    def _copies(self, p: Any) -> dict[str, str]:
        sources, destinations = (self._layers(x.split()) for x in (p.source_layers, p.destination_layers))
        require(len(sources) == len(destinations), "it needs one source layer for each destination")
        copies, keys = dict[str, str](), self.network.keys
        for source, destination in (pair for pair in zip(sources, destinations) if pair[1] is not None):
            supported(source, f"the source of {destination.name} is no part of the outputs or the objective")
            theirs, own = ([w.shape for w in x.weights.values()] for x in (source, destination))
            require(own == theirs, f"{destination.name} has weights of shapes {own}, its source {theirs}")
            copies |= {
                keys[a]: keys[b] for a, b in zip(destination.weights.values(), source.weights.values())
            }
        return copies

    def _switched(self, names: Sequence[str]) -> set[str]:
        """What to freeze for these layers. In LBANN, a frozen batch norm goes on measuring its batches."""
        found = [layer for layer in self._layers(names) if layer is not None]
        weights = self.network.held(layer.name for layer in found).intersection(self.network.trainable())
        return weights | {self.network.name(layer) for layer in found if isinstance(layer, IdentityZero)}


def _rule(p: Any) -> dict[str, Any]:
    """A schedule's fields. A polynomial's epochs count only where it has no ``max_iter``."""
    unused = {"weights", *["num_epochs"] * hasattr(p, "max_iter")}
    fields = {name: getattr(p, name) for name in p.DESCRIPTOR.fields_by_name if name not in unused}
    return {name: x if isinstance(x, int | float) else tuple(x) for name, x in fields.items()}


def write_optimizer(proto: Any, optimizer: Any, network: Network, objects: Mapping[str, Keys]) -> None:
    """``objects`` has the keys in each of the trained weights objects."""
    groups = optimizer if type(optimizer) is Groups else Groups({}, _plain(optimizer))
    owners = dict.fromkeys(network.weights, groups.others)
    for selectors, member in reversed(list(groups.groups.items())):
        owners |= dict.fromkeys(select(network, as_selectors(selectors)), member)
    messages: dict[Any, Any] = {member: _message(_plain(member)) for member in groups.members()}
    messages[None] = {"no_optimizer": {}}
    proto.MergeFrom(type(proto)(optimizer=messages[groups.others]))
    moved = defaultdict(list)
    for weights in (x for x in proto.model.weights if x.name in objects):
        member, *more = {owners[key] for key in objects[weights.name]}
        supported(not more, "in LBANN a scale and its bias have one optimizer")
        moved[member].append(weights.name)
        if member is not groups.others:
            weights.MergeFrom(type(weights)(optimizer=messages[member]))
    if groups.clip_norm:
        proto.model.callback.add(clip_gradient_norm={"global_norm": True, "value": groups.clip_norm})
    for member in filter(None, moved):
        names = " ".join(moved[member] if len(moved) > 1 else ())
        for name, fields in _schedule(member.learn_rate)[1]:
            proto.model.callback.add(**{name + SCHEDULE: {**fields, "weights": names}})
        if member.clip_norm:
            clip = {"weights": names, "global_norm": True, "value": member.clip_norm}
            proto.model.callback.add(clip_gradient_norm=clip)


def _plain(optimizer: Any) -> Any:
    kind = type(optimizer)
    supported(kind in OPTIMIZERS.values(), f"{kind.__name__} cannot be written for LBANN: give optimizer=")
    return optimizer


def _message(optimizer: Any) -> dict[str, Any]:
    (kind,) = (name for name, known in OPTIMIZERS.items() if type(optimizer) is known)
    for name in (name for name in LACKING if name not in OPTIMIZER[kind]):
        supported(not getattr(optimizer, name, 0), f"LBANN's {kind} has no {name}")
    if not getattr(optimizer, "eps_before_correction", True):
        warnings.warn("LBANN's Adam adds eps before the bias correction", stacklevel=1)
    settings = {name: getattr(optimizer, name) for name in OPTIMIZER[kind]}
    return {kind: settings | {"learn_rate": _schedule(optimizer.learn_rate)[0]}}


def _schedule(rate: Any) -> tuple[float, Collection[Any]]:
    """The first rate, and the rules that change it."""
    if type(rate) is CosineDecay and not rate.warmup:
        fields = {"lr_max": rate.learn_rate, "lr_min": rate.final, "decay_steps": rate.steps}
        return rate.learn_rate, [("cosine_decay", fields)]
    if type(rate) is CallbackSchedule:
        return rate.learn_rate, rate.rules
    supported(not callable(rate), f"no callback of LBANN's gives the learn rate {rate!r}")
    return rate, ()
