"""An optimizer's update as a graph on one model's training state, compiled like any other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..backend import Spec
from ..layers import Graph, Node, Place, Tensor
from ..ops import Op
from ..ops.calls import padded_inputs
from ..schedule import Block, Engine, Execution
from ..schedule.compile.epilogue import bucketed
from ..schedule.compile.schedule import compile_update
from ..schedule.compile.steps import GRADIENT, WEIGHT

RATES = "rates"
#: A weight of so many entries is updated on its own. The threads then share it out as the layer's kernels do,
#: and each finds its part in its own cache.
LARGE = 1 << 16


def update_graph(engine: Engine, op: Op, moments: Sequence[str], rates: Mapping[str, str]) -> Graph:
    """A node for each weight in ``rates``, which names the rates that it reads.

    The op is entrywise, so a rank needs to know nothing of the others to update what it stores.
    """
    network, graph, shared = engine.network, Graph(), dict[str, Tensor]()

    def stored(block: str, key: str, shape: Any, dtype: np.dtype) -> Tensor:
        place = Place(block, (key,))
        graph.places[x := Tensor(str(place), shape, dtype)] = place
        return x

    for key, name in rates.items():
        like = engine.target.specs[key].shape, engine.target.specs[key].dtype
        shared[name] = shared.get(name) or stored(RATES, name, (4,), like[1])
        old, new = ([stored(block, key, *like) for block in (WEIGHT, *moments)] for _ in range(2))
        inputs = padded_inputs(op, [stored(GRADIENT, key, *like), shared[name], *old])
        graph.epilogue.append(Node(op, inputs, tuple(new), "", network.backend_of(key)))
    return graph


class BoundUpdate:
    """``op`` for the weights ``keys``, bound to their memory. It serves batches of every shape.

    ``counts`` says how often each weight has been updated. Those that agree on that share their rates.
    """

    def __init__(
        self,
        engine: Engine,
        op: Op,
        keys: tuple[str, ...],
        counts: Mapping[str, int],
        blocks: dict[str, Block],
    ) -> None:
        self.op, self.keys = op, keys
        specs, backend, placement = engine.target.specs, engine.backend, engine.placement
        rates = {key: f"{specs[key].dtype} from step {counts[key]}" for key in keys if placement.copies(key)}
        apart = {key for key in keys if backend.device == "cpu" and specs[key].size >= LARGE}
        graph = bucketed(update_graph(engine, op, list(blocks), rates), specs, apart)
        self.schedule = compile_update(engine.target, graph)

        readers = {name: key for key, name in rates.items()}  # one weight for each set of rates
        block = Block({name: Spec((4,), specs[key].dtype) for name, key in readers.items()}, backend)
        self._rates = [(key, backend.uploader(block[name])) for name, key in readers.items()]
        self._execution = Execution(
            self.schedule, engine.state.store, placement, None, blocks | {RATES: block}
        )

    def prepare(self, rates: Callable[[str], Sequence[float]]) -> Callable[[], object]:
        """Set each weight's rates, and return the call that moves the weights."""
        for key, upload in self._rates:
            upload(np.array(rates(key)))
        return self._execution.commit
