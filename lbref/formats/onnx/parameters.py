"""Which constants become weights that train, and which of those are one and the same weight.

Every entry of a real constant is *tracked*: beside its value it has an id, which follows it through
transposes, reshapes and slices. So two layers share a weight if they get the same ids, by whatever route.
Id 0 is a plain number, and -i is something computed from the constant that has entry i.
"""

import bisect
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ...layers import Weight
from ...ops import Array
from ...ops.base import require
from ..contents import weight_of
from .origins import NUMBER, Exporter, Origin

CHOOSE = "Give trainable=[...] with the initializers to train, or trainable=[] to train none"


def track(values: Array, ids: Any = 0) -> Array:
    """Real numbers as pairs of a value and an id. Anything else stays as it is."""
    if values.dtype.kind != "f":
        return values
    pairs = np.empty(values.shape, [("value", values.dtype), ("id", np.int32)])
    pairs["value"], pairs["id"] = values, ids
    return pairs


def is_tracked(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.names is not None


def plain(x: Any) -> Any:
    return x["value"] if is_tracked(x) else x


class Rearranged(NotImplementedError):
    """A node needs the entries of ``weight`` in another shape: in the same order, or else ``transposed``."""

    weight: Weight
    transposed: bool


class Use(NamedTuple):
    """A weight, and how the node that first needed it came by it."""

    weight: Weight
    given: Array
    key: str
    beside: Weight | None
    arguments: frozenset[str]
    folded: bool
    #: The least and the greatest id, and a checksum that ignores the entries' order.
    span: tuple[int, int]
    checksum: tuple[int, int] | None


class Parameters:
    def __init__(self, exporter: Exporter, chosen: Collection[str] | None) -> None:
        self.exporter, self.chosen = exporter, chosen
        #: The constants, and the first id of each.
        self.origins, self.starts = [Origin("", False)], [0, 1]
        self.uses: list[Use] = []
        #: For PyTorch's tensors that may be parameters or buffers: whether they were taken to train.
        self.guesses: dict[str, bool] = {}

    def register(self, origin: Origin, values: Array) -> Array:
        if values.dtype.kind != "f":
            return values
        start, stop = self.starts[-1], self.starts[-1] + values.size
        require(stop < 2**31, "the model is too large")
        self.origins.append(
            origin if self.chosen is None else origin._replace(trained=origin.name in self.chosen)
        )
        self.starts.append(stop)
        return track(values, np.arange(start, stop, dtype=np.int32).reshape(values.shape))

    def origins_of(self, given: Array) -> list[Origin]:
        ids = np.abs(given["id"])
        low, high = (bisect.bisect(self.starts, i) for i in (ids.min(initial=2**31 - 1), ids.max(initial=0)))
        places = [high] if low >= high else np.unique(np.searchsorted(self.starts, ids, "right")).tolist()
        return [self.origins[place - 1] for place in places]

    def derived_id(self, inputs: Collection[Any]) -> int:
        """That of something computed from ``inputs``. It recalls the one that is the likeliest to train."""
        ids = [
            abs(int(pick(x["id"]))) for x in inputs if is_tracked(x) and x.size for pick in (np.min, np.max)
        ]
        rank = {False: 0, None: 1, True: 2}
        return -max(
            ids, key=lambda i: rank[self.origins[bisect.bisect(self.starts, i) - 1].trained], default=0
        )

    def trains(self, given: Array, arguments: frozenset[str], likely: bool | None = None) -> bool:
        """Whether the source trained these entries.

        Where the file does not say, a kernel, a matrix or its bias did. For others, ``likely`` is a guess.
        """
        origins, verdicts = self.origins_of(given), set()
        computed = any(origin.computed for origin in origins) or bool((given["id"] < 0).any())
        kinds = {self.exporter.kinds[name] for name in arguments}
        for origin in origins:
            if self.chosen is None and origin.name in self.exporter.kinds and len(kinds) == 1:
                verdicts |= kinds  # a buffer and a parameter that are equal are stored as one
            elif origin.trained is not None or likely is None:
                verdicts.add(origin.trained is not False)
            else:
                guess = likely and origin.initializer and (self.exporter.torchscript or not computed)
                guess = guess and (computed or not _is_mask(given["value"]))
                verdicts.add(guess)
                if self.exporter.torchscript:
                    self.guesses[origin.name] = guess
        self.refuse_if(len(verdicts) > 1, given, "is joined to constants that do not train")
        self.refuse_if(any(verdicts) and computed, given, "is trained through arithmetic on constants")
        return any(verdicts)

    def tied(self, given: Array) -> Array:
        """The entries' ids, of which some become equal if an exporter has looked a table up and dropped it.

        That leaves the table's rows, many times over, along one axis. Equal ones were one and the same.
        """
        ids, origins = given["id"], self.origins_of(given)
        if len(origins) > 1 or not origins[0].folded or given.ndim < 2 or not np.ptp(given["value"]):
            return ids
        choices = [ids]
        for axis in range(given.ndim):
            rows = np.moveaxis(given, axis, -1).reshape(-1, given.shape[axis])
            _, first, places = np.unique(rows["value"], return_index=True, return_inverse=True, axis=0)
            shape = np.moveaxis(ids, axis, -1).shape
            choices.append(np.moveaxis(rows["id"][first[places.ravel()]].reshape(shape), -1, axis))
        best = min(choices, key=lambda choice: len(np.unique(choice)))
        return best if 2 * len(np.unique(best)) <= ids.size else ids

    def refuse_if(self, condition: bool, given: Array, why: str) -> None:
        if condition:
            raise NotImplementedError(self._complaint(given, why))

    def _complaint(self, given: Array, why: str) -> str:
        name = next((x.name for x in self.origins_of(given) if x.trained is not False), "")
        unfolded = ", or export with optimize=False" * bool(self.exporter.kinds.keys() - {NUMBER})
        return f"the weight {name!r} {why}, so training would differ from the source's. {CHOOSE}{unfolded}"

    def weight(
        self, key: str, given: Array, trained: bool, arguments: frozenset[str], beside: Weight | None
    ) -> Weight:
        """A new weight, or the one that holds these entries already. ``beside`` is its layer's first."""
        values, ids = np.array(given["value"], order="C"), given["id"]
        weight = weight_of(values, trained)
        if not values.size or not (trained or key.startswith("running")) or ids.min() <= 0:
            return weight
        span = int(ids.min()), int(ids.max())
        self.refuse_if(trained and _marked(ids, span).sum() < ids.size, given, "is repeated within a layer")
        telling = len(set(values.flat[:64].tolist())) > 2
        checksum = (values.size, int(values.view(f"u{values.itemsize}").sum())) if telling else None
        folded = any(origin.folded for origin in self.origins_of(given))
        use = Use(weight, given, key, beside, arguments, folded, span, checksum)
        for earlier in self.uses:
            if earlier.weight.trainable == trained and self._same(use, earlier):
                return earlier.weight
        self.uses.append(use)
        return weight

    def _same(self, use: Use, earlier: Use) -> bool:
        (low, high), (first, last) = use.span, earlier.span
        span = min(low, first), max(high, last)
        near = low <= last and first <= high
        if near and (_marked(use.given["id"], span) & _marked(earlier.given["id"], span)).any():
            field = "id"
        elif use.checksum and use.checksum == earlier.checksum and (use.folded or earlier.folded):
            field = "value"
        else:
            return False
        new, old = use.given[field], earlier.given[field]
        equal = np.array_equal(new, old)
        if self._only_equal(use, earlier, equal):
            return False
        if equal:
            return True
        message = self._complaint(use.given, "is shared in another arrangement")
        for transposed in (False, True):
            if np.array_equal((new.T if transposed else new).ravel(), old.ravel()):
                error = Rearranged(message)
                error.weight, error.transposed = earlier.weight, transposed
                raise error
        raise NotImplementedError(message)

    def _only_equal(self, use: Use, earlier: Use, same_form: bool) -> bool:
        """Exporters store equal tensors once, such as all the biases that are still 0. That is not a tie."""
        traced = bool(use.arguments and earlier.arguments)
        if traced and same_form and use.arguments.isdisjoint(earlier.arguments):
            return True
        if use.key in ("matrix", "kernel", "embeddings") or np.ptp(use.given["value"]) != 0:
            return False
        if self.exporter.torchscript and not use.folded:
            return False  # it has a name of its own
        one_layer = use.beside is earlier.beside is not None
        return use.key != earlier.key or not (one_layer or (traced and use.arguments == earlier.arguments))

    def warn_of_guesses(self) -> None:
        if self.guesses:
            trained, fixed = (
                [x for x, guess in self.guesses.items() if guess == side] for side in (True, False)
            )
            doubt = (
                f"the file does not tell parameters from buffers: {trained} will train, and {fixed} will not"
            )
            warnings.warn(f"{doubt}. {CHOOSE}, or export with dynamo=True", stacklevel=4)


def _marked(ids: Array, span: tuple[int, int]) -> Array:
    present = np.zeros(span[1] - span[0] + 1, bool)
    present[ids - span[0]] = True
    return present


def _is_mask(values: Array) -> bool:
    """Zeros, beside ones to multiply by or beside large negative numbers to add."""
    others = values[values != 0]
    return 0 < others.size < values.size and bool((others == 1).all() or (others <= -100).all())
