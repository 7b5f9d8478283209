"""What every builder in the zoo returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..layers import CategoricalAccuracy, Embedding, Input, Layer, Network, Recurrent, SoftmaxCrossEntropy
from ..layers.base import fill
from ..model import Model
from ..model_costs import Planner
from ..ops import Array

Data = dict[str, Array]


@dataclass(frozen=True)
class Blueprint:
    """A network with its loss and metrics. It holds no arrays, so it is cheap to send to engines."""

    outputs: tuple[Layer, ...]
    loss: Layer | None
    metrics: tuple[Layer, ...] = ()
    #: The length of a free axis in a random batch.
    steps: int = 16

    @property
    def network(self) -> Network:
        return Network(self.outputs, self.loss)

    def model(self, **keywords: Any) -> Model:
        """A new model of this network. It takes ``Model``'s keywords."""

        return Model(list(self.outputs), **{"loss": self.loss, **keywords})

    def planner(self, **keywords: Any) -> Planner:
        """For ``estimate`` and ``choose_strategy``, with no weights. It takes ``Planner``'s keywords."""
        return Planner(list(self.outputs), **{"loss": self.loss, **keywords})

    def random_batch(self, size: int, seed: int = 0, steps: int | None = None) -> Data:
        return random_batch(self.network, size, seed, self.steps if steps is None else steps)


def random_batch(network: Network, size: int, seed: int = 0, steps: int = 16) -> Data:
    """Valid noise for every input of a network. A free axis has length ``steps``."""
    rng, batch = np.random.default_rng(seed), {}
    for name, source in network.inputs.items():
        shape = (size, *fill(source.dims, steps))
        if source.integer:
            values: Array = rng.integers(*_integer_range(network, source, steps), shape)
        else:
            values = rng.standard_normal(shape, np.float32)
        batch[name] = np.moveaxis(values, 0, source.batch_axis)
    return batch


def _integer_range(network: Network, source: Input, steps: int) -> tuple[int, int]:
    """The half-open range that the first reader of an integer input accepts."""
    for reader in network.children(source):
        if isinstance(reader, Embedding):
            return 0, reader.num_embeddings
        if isinstance(reader, Recurrent | SoftmaxCrossEntropy | CategoricalAccuracy):
            first, second, lengths, *_ = reader.operands
            dims = fill(first.dims, steps)
            if source is not lengths:
                return 0, dims[reader.op.axis]
            longest = dims[0] if isinstance(reader, Recurrent) else fill(second.dims, steps)[0]
            return max(longest // 4, 1), longest + 1
    return 0, 2
