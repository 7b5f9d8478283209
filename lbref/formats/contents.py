"""What the formats have in common."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..layers import Layer, Network, ValueInitializer, Weight
from ..layers.graph import blame
from ..ops import Array

#: The most weights that a file may ask for without holding them.
MAX_VALUES = 2**29
#: The longest axis that it may give a tensor.
MAX_SIZE = 2**24


@dataclass
class Contents:
    """What was read from a file. The weights' values are in the layers' initializers."""

    network: Network
    frozen: list[str] = field(default_factory=list)
    optimizer: Any = None
    optimizer_state: dict[str, Array] | None = None
    seed: int = 0
    step_count: int = 0
    epoch_count: int = 0
    metrics: dict[str, Layer] = field(default_factory=dict)
    #: What the file holds that has no meaning here.
    skipped: list[str] = field(default_factory=list)


def weight_of(values: Array, trainable: bool = True) -> Weight:
    return Weight(np.shape(values), ValueInitializer(np.asarray(values)), (1, 1), trainable)


def supported(condition: object, message: str) -> None:
    """Like ``require``, for what is valid but has no counterpart on the other side."""
    if not condition:
        raise NotImplementedError(message)


@contextmanager
def reading(part: str) -> Iterator[None]:
    """Whatever a malformed part of a file trips over, the error is a plain one that names the part."""
    try:
        with blame(part):
            yield
    except ValueError:
        raise
    except (
        LookupError,
        AttributeError,
        TypeError,
        ArithmeticError,
        MemoryError,
        RecursionError,
        EOFError,
    ) as error:
        raise ValueError(f"{part} is malformed ({type(error).__name__}: {error})") from error


class Names:
    """A supply of names that clash neither with each other nor with the ``taken`` ones."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = dict.fromkeys(taken, 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self.taken[wanted] += 1
            name = f"{wanted}_{self.taken[wanted]}"
        self.taken[name] = 1
        return name
