"""What a step costs on several ranks: measured for a ``Model``, or predicted for that or a ``Planner``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any

from .backend import Backend, get_backend
from .layers import Layer, Network, ParallelStrategy
from .layers.base import as_strategy
from .layers.strategy import Strategies
from .ops.base import require, require_count
from .schedule import Engine, MemoryOptions, Placement
from .training import SGD, Optimizer
from .training.base import require_optimizer
from .training.batches import read_now
from .training.step import shown_request

if TYPE_CHECKING:
    from .parallel import Choice, CostModel, Trace


class Predictions:
    network: Network
    engine: Engine
    comm: Any
    parallel_strategy: Any
    _backend_given: Any

    def estimate(
        self,
        batch: Any,
        costs: "CostModel",
        strategy: Any = None,
        *,
        ranks: int | None = None,
        optimizer: Optimizer | None = None,
        training: bool | None = None,
    ) -> "Trace":
        """The trace that ``costs`` predicts under ``strategy``, by default the model's own.

        batch: a batch, or just its number of samples.
        ranks: any number; by default, as many as ``costs`` was calibrated on.
        """
        from .parallel import Layout
        from .parallel.cost import estimate

        work, size = self._workload(batch, costs, ranks, optimizer, training)
        strategy = self.parallel_strategy if strategy is None else self._strategy(strategy)
        work = replace(work, options=work.options.under(strategy))
        return costs.run(
            estimate, costs, work, Layout.of(self.network, size, strategy, work.options.micro_batches)
        )

    def choose_strategy(
        self,
        batch: Any,
        costs: "CostModel",
        *,
        ranks: int | None = None,
        memory_limit: float | None = None,
        optimizer: Optimizer | None = None,
        training: bool | None = None,
    ) -> "Choice":
        """The quickest way to split a step that is found within ``memory_limit`` bytes a rank."""
        from .parallel.cost import choose

        limit = inf if memory_limit is None else memory_limit
        require(isinstance(limit, Real) and limit > 0, f"memory_limit must be some bytes, got {limit!r}")
        return costs.run(choose, costs, *self._workload(batch, costs, ranks, optimizer, training), limit)

    def _workload(self, batch: Any, costs: Any, ranks: Any, optimizer: Any, training: Any) -> tuple[Any, int]:
        from .parallel.cost import Workload, rank_count

        size, optimizer = rank_count(ranks, costs, self.comm), require_optimizer(optimizer or SGD(0.0))
        request = shown_request(self.engine, training, optimizer)
        with self.engine.state.lock:
            return Workload.of(self.engine, self._backend_given, request, optimizer, batch), size

    def _strategy(self, given: Any) -> Any:
        given = getattr(given, "strategies", given)  # what ``choose_strategy`` returned
        by_layer = isinstance(given, Mapping) and any(isinstance(x, ParallelStrategy) for x in given.values())
        if not (by_layer or isinstance(given, Strategies)):
            return as_strategy(given)
        named: Any = {
            self.network.name(self.network.layer(x)): as_strategy(each) for x, each in given.items()
        }
        return Strategies(named, **vars(given) if isinstance(given, Strategies) else {})


class Costs(Predictions):
    def trace(
        self, batch: Any, optimizer: Optimizer | None = None, training: bool | None = None, repeats: int = 5
    ) -> "Trace":
        """Every rank's compute, messages, bytes and memory in one step. Every rank must call it.

        It is the median of ``repeats`` steps, taken on a copy of the weights.
        """
        from .parallel.cost import record

        optimizer, repeats = require_optimizer(optimizer or SGD(0.0)), require_count("repeats", repeats)
        request = shown_request(self.engine, training, optimizer)
        with self.engine.state.lock:
            return record(
                self.engine, request, read_now(self.engine, request, batch), optimizer, self.comm, repeats
            )


class Planner(Predictions):
    """A model without weights, to plan a run too large for this machine. It takes ``Model``'s arguments."""

    def __init__(
        self,
        outputs: Layer | Sequence[Layer],
        loss: Any = None,
        *,
        backend: str | Backend = "auto",
        dtype: Any = "float32",
        precision: str | None = None,
        micro_batches: int = 1,
        micro_batch_statistics: bool = False,
        recompute: bool = False,
    ) -> None:
        self.network, self._backend_given = Network(outputs, loss, dtype, precision), backend
        self.comm = self.parallel_strategy = None
        count = require_count("micro_batches", micro_batches)
        options = MemoryOptions(True, count, micro_batch_statistics, recompute)
        self.engine = Engine(self.network, get_backend(backend), Placement(), 0, options)
