"""A model's weights are stored end to end, so that an optimizer or an allreduce makes one pass."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from ...backend import Backend, Pack, Spec
from ...backend.spec import aligned
from ...ops import Array
from ..compile.epilogue import within_whole
from ..compile.steps import GRADIENT, WEIGHT

_versions = itertools.count()


def room(spec: Any, block: str) -> Spec:
    """What a block holds for a key."""
    return spec.whole if within_whole(spec, block) else spec


class Block(dict[str, Array]):
    """One array of zeros for each key, in one allocation. The gaps that align them stay zero.

    A ``Shard`` may ask for the block of this ``name`` to keep all of its weight, which is then in ``wholes``.
    """

    def __init__(self, specs: Mapping[str, Any], backend: Backend, name: str = "") -> None:
        self.specs, rooms = specs, {key: room(spec, name) for key, spec in specs.items()}
        *starts, end = itertools.accumulate((aligned(spec.nbytes) for spec in rooms.values()), initial=0)
        self.offsets, self.whole_offsets = dict(zip(specs, starts)), dict[str, int]()
        for key, spec in specs.items():
            if within_whole(spec, name):
                self.whole_offsets[key] = self.offsets[key]
                self.offsets[key] += spec.start * spec.dtype.itemsize
        self.memory = backend.allocate(end)
        backend.replay(backend.fill(self.memory, 0))()
        super().__init__({key: spec.view(self.memory, self.offsets[key]) for key, spec in specs.items()})
        self.wholes = {key: rooms[key].view(self.memory, at) for key, at in self.whole_offsets.items()}


class WeightStore:
    """This rank's weights and their gradients. Whoever writes to ``values`` calls ``touch`` first."""

    def __init__(self, specs: Mapping[str, Spec], backend: Backend) -> None:
        self.specs, self.backend = specs, backend
        self._packs: WeakValueDictionary[Hashable, Pack] = WeakValueDictionary()
        self.touch()

    @cached_property
    def values(self) -> Block:
        return Block(self.specs, self.backend, WEIGHT)

    @cached_property
    def gradients(self) -> Block:
        return Block(self.specs, self.backend, GRADIENT)

    def touch(self) -> None:
        """Make everything that was derived from the weights out of date."""
        self.version = next(_versions)

    def copy_from(self, other: "WeightStore") -> None:
        if self.version != other.version:
            self.backend.replay(self.backend.copy(self.values.memory, other.values.memory))()
            self.version = other.version

    def pack(self, key: Hashable, make: Callable[[], Pack]) -> Pack:
        """Packed weights are shared between schedules, and last as long as one of them does."""
        pack = self._packs[key] = self._packs.get(key) or make()
        return pack
