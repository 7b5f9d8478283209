"""A model's weights as a user sees them: whole NumPy arrays, by key."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...layers import UnknownName
from ...ops import Array
from ...ops.base import require
from ...viz.style import Table
from ..compile.checks import on_host
from ..compile.request import as_array
from .engine import Engine
from .signals import Uninterrupted
from .store import Block


class Weights(Mapping[str, Array]):
    """Reading a key gives a read-only snapshot. Assigning to it changes the model."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.network, self.state = engine, engine.network, engine.state

    def __iter__(self) -> Iterator[str]:
        return iter(self.network.weights)

    def __len__(self) -> int:
        return len(self.network.weights)

    def __contains__(self, key: object) -> bool:
        return key in self.network.weights

    def __getitem__(self, key: str) -> Array:
        if not self.engine.placement.holds_whole(self._known(key)):
            raise RuntimeError(f"{key} is split between ranks: call model.gather_weights() on every rank")
        with self.state.lock:
            values = self.state.store.values
            snapshot = self.engine.backend.download(values.wholes.get(key, values[key]))
        snapshot.flags.writeable = False
        return snapshot

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, weights: Mapping[str, Any]) -> None:
        """Set some weights from a dict, or from another model's ``weights``. On an error, none changes."""
        checked = self.checked(self.matched(weights))
        with self.state.lock, Uninterrupted():
            self.state.store.touch()
            self.upload(self.state.store.values, checked, "weight")

    def matched(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Another model's weights under this one's keys: those of the layers in both, or else by name."""
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must be a dict or a model's .weights, got {type(weights).__name__}")
        if not isinstance(weights, Weights):
            return weights
        theirs = weights.network.keys
        pairs = {key: theirs[weight] for weight, key in self.network.keys.items() if weight in theirs}
        pairs = pairs or {key: key for key in self if key in weights}
        require(pairs or not (self and weights), "the two models have no layer or weight's key in common")
        return {mine: weights[other] for mine, other in pairs.items()}

    def checked(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Arrays that have the keys and shapes of weights."""
        arrays = {self._known(key): as_array(key, value) for key, value in arrays.items()}
        for key, array in arrays.items():
            shape = self.network.weights[key].shape
            require(array.shape == shape, f"{key}: expected shape {shape}, got {array.shape}")
        return arrays

    def upload(self, block: Block, arrays: Mapping[str, Any], what: str | None = None) -> None:
        """Put this rank's part of each checked array into the weights, their gradients or optimizer state.

        Ranks will compare ``what`` they were given before they next run.
        """
        backend, placement = self.engine.backend, self.engine.placement
        for key, array in arrays.items():
            whole = on_host(array, backend)
            part = placement.select_weight(key, whole, sharded=key not in block.wholes)
            backend.upload(block.wholes.get(key, block[key]), part)
            if what and placement.size > 1:
                placement.assigned(f"{what} {key}", whole.astype(block[key].dtype), self.state.step_count)

    def gather(self, block: Block, keys: Any) -> dict[str, Array]:
        """The inverse of ``upload``. Every rank must call it."""
        backend, placement = self.engine.backend, self.engine.placement
        return {key: placement.gather_weight(key, backend.download(block[key])) for key in keys}

    def _known(self, key: str) -> str:
        if key not in self:
            raise UnknownName.among("weight", key, self)
        return key

    def _table(self) -> Table:
        specs = self.state.store.specs
        rows = [(key, weight.shape, specs[key].dtype) for key, weight in self.network.weights.items()]
        return Table(("key", "shape", "dtype"), rows)

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
