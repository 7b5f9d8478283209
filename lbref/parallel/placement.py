"""A model on one rank of several."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from ..backend import Backend, Kernel, Problem, Spec
from ..backend.spec import Shard
from ..layers import Graph, Network, Tensor
from ..ops import Array, Shape
from ..ops.base import require
from ..ops.boxes import region, shift
from ..ranks.comm import Communicator
from ..schedule import MemoryOptions, Placement, Request, Step
from ..schedule.compile.steps import Passes
from . import kernels, zero
from .agreement import digest, loss_facts, mismatch, model_facts
from .collectives import Gathering
from .distribute import distribute
from .gradients import Allreduce, Reducing, Reduction, bucket_gradients
from .layout import Layout
from .partition import Partition
from .ring import Ring, RingAttention
from .sharding import Collective

#: How many numbers each rank sends in a poll. All polls are alike, so ranks that are out of step can tell.
BALLOT = 4


def place(
    network: Network,
    comm: Communicator,
    strategy: Any,
    backend: Backend,
    reduction: Any,
    options: MemoryOptions,
) -> Placement:
    if not isinstance(comm, Communicator):
        raise TypeError(
            f"comm must come from lb.Cluster, lb.simulate or lb.world(), got {type(comm).__name__}"
        )
    if not (reduction is None or callable(reduction)):
        raise TypeError(f"reduce_gradients must be a function of (comm, gradients), got {reduction!r}")
    layout = Layout.of(network, comm.size, strategy, options.micro_batches)  # checked even for one rank
    require(
        not (reduction and layout.shardings),
        "reduce_gradients replaces allreduces, and ZeRO has none: leave out either it or zero_stage",
    )
    return Distributed(layout, comm.rank, comm, backend.name, reduction) if comm.size > 1 else Placement()


class Distributed(Placement):
    """Without ``comm`` it can still make a rank's schedules, for any number of ranks, but not run them."""

    def __init__(
        self,
        layout: Layout,
        rank: int,
        comm: Any = None,
        backend: str = "",
        reduction: Reduction | None = None,
    ) -> None:
        self.layout, self.rank, self.size, self.comm = layout, rank, layout.size, comm
        self.backend, self.reduction = backend, reduction
        #: What the user has put into the training state, and a digest of that and of the model.
        self._assigned: dict[str, str] = {}
        self._standing: str | None = None
        self._shards: dict[str, Shard] = {}

    # Compiling

    def distribute(self, graph: Graph, specs: Mapping[str, Spec], request: Request) -> Graph:
        pipeline = None if request.study else self.layout.pipeline
        graph = distribute(
            pipeline.sorted(graph) if pipeline else graph, self.layout, self.rank, request.study
        )
        graph = pipeline.with_transfers(graph) if pipeline else graph
        if not graph.gradients:
            return graph
        graph = bucket_gradients(graph, specs, self.rank, at_once=request.study)
        return zero.scatter_gradients(graph, self.layout, specs)

    def finish(self, passes: Passes) -> Passes:
        return zero.overlap(passes, self.layout)

    def share_update(self, keys: Collection[str]) -> Graph:
        return zero.share_update(keys, self.layout, self._shards)

    def plan(self, problem: Problem, chosen: Backend, home: Backend) -> Kernel:
        if isinstance(problem.op, Allreduce):
            return Reducing(problem, home, self.comm, self.reduction)
        if isinstance(problem.op, Collective):
            return Gathering(problem, home, self.comm, self.rank, self._shards)
        if isinstance(problem.op, RingAttention):
            return Ring(problem, home, self.comm, lambda pair: self.plan(pair, chosen, home))
        return kernels.plan(problem, home, self.comm) or super().plan(problem, chosen, home)

    def interleave(self, micro_batches: Sequence[Passes]) -> list[Step]:
        pipeline = self.layout.pipeline
        return pipeline.interleave(micro_batches) if pipeline else super().interleave(micro_batches)

    def stage_of(self, layer: str) -> tuple[int, int]:
        pipeline = self.layout.pipeline
        return pipeline.stage_of(layer) if pipeline else super().stage_of(layer)

    def strategy_of(self, layer: str) -> str:
        return self.layout.describe(layer)

    # Single numbers

    @cached_property
    def _ballot(self) -> tuple[Array, Any]:
        answers = np.zeros((self.size, BALLOT))
        return answers, self.comm.plan_allgather(answers[self.rank], answers, "a model's step", counted=False)

    def _poll(self, *numbers: float) -> list[list[float]]:
        """For each of a few numbers, every rank's."""
        answers, plan = self._ballot
        answers[self.rank, : len(numbers)] = numbers
        plan.start().wait()
        return answers.T[: len(numbers)].tolist()

    def totals(self, terms: Sequence[float]) -> list[float]:
        """A step calls this before it changes anything, so an interrupt that waits for it tears nothing."""
        endpoint = self.comm.endpoint
        if len(terms) >= BALLOT:
            return [sum(each) for each in zip(*self.comm.share(list(terms)))]
        *totals, interrupts = map(sum, self._poll(*terms, endpoint.asked_to_stop))
        if interrupts:
            endpoint.asked_to_stop = False
            raise KeyboardInterrupt
        return totals

    def assigned(self, name: str, whole: Array, step: int) -> None:
        self._assigned[name], self._standing = f"set after {step} steps to {digest(whole)}", None

    @cached_property
    def _model(self) -> dict[str, str]:
        own = {"reduce_gradients": str(bool(self.reduction)), "micro_batches": str(self.layout.micro_batches)}
        return model_facts(self.layout, self.backend) | own

    def agree(
        self, task: Request | str, arrays: Mapping[str, Any], state: Any, optimizer: Any = None
    ) -> None:
        """Planned messages carry no shapes, so this also keeps a rank from reading one as another."""
        call = {"seed": state.seed, "steps so far": state.step_count, "epochs so far": state.epoch_count}
        call["frozen"] = sorted((task if isinstance(task, Request) and task.training else state).frozen)
        if isinstance(task, Request):
            call["loss"] = task.terms and loss_facts(self.layout.network, task.terms)
            call["results"] = [self.layout.network.name(layer) for layer in task.results], task.objective
            task = "forward" if task.study else "training" if task.training else "inference"
        batch = ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
        facts: dict[str, Mapping[str, Any]] = {
            "call": {"task": f"{task} on {batch}", **call},
            "optimizer": optimizer.settings(state) if optimizer else {},
            "batch": {name: digest(x) for name, x in arrays.items()},
        }
        self._standing = self._standing or xxhash.xxh3_64_hexdigest(
            f"{self._model}{sorted(self._assigned.items())}".encode()
        )
        self.comm.endpoint.stepping = True
        if len(set(*self._poll(xxhash.xxh3_64_intdigest(f"{self._standing}{facts}".encode()) % 2**53))) > 1:
            raise mismatch(self.comm, facts | {"model": self._model, "weights": self._assigned})

    # Arrays

    def box(self, name: str, shape: Shape) -> tuple[slice, ...]:
        grid = self.layout.grids[name]
        if self.layout.micro_batches == 1:
            return grid.activation(shape).region(self.rank)[:-1]
        # Each micro-batch is split by sample, so this rank's samples are spread over the batch.
        samples, *rest = grid.activation((max(shape[0], self.size), *shape[1:])).region(self.rank)[:-1]
        return (slice(0, shape[0] if samples.stop else 0), *rest)

    def select(self, tensor: Tensor, whole: Any, first: int = 0) -> Any:
        return whole[region(shift(tensor.partition.box(self.rank), 0, first))]

    def gather(self, tensor: Tensor, part: Array) -> Array:
        return self._assemble(tensor.partition, part)

    def weight_shape(self, key: str, whole: Shape) -> Shape:
        return self.layout.homes[key].local_shape(self.rank)

    def stored(self, key: str, part: Spec) -> Spec:
        if key in self.layout.shardings:
            part = self._shards[key] = self.layout.shardings[key].stored(self.rank, part)
        return part

    def holds_whole(self, key: str) -> bool:
        return self.layout.homes[key].everywhere and (key not in self._shards or bool(self._shards[key].kept))

    def copies(self, key: str) -> int:
        if key in self._shards:
            return int(self._shards[key].size > 0)
        home = self.layout.homes[key]
        return 0 if home.boxes[self.rank] is None else len(home.holders[home.boxes[self.rank]])

    def select_weight(self, key: str, whole: Array, sharded: bool = True) -> Array:
        part = whole[self.layout.homes[key].region(self.rank)]
        if sharded and (shard := self._shards.get(key)):
            return shard.whole.stored(part).reshape(-1)[shard.start : shard.start + shard.size]
        return part

    def gather_weight(self, key: str, part: Array) -> Array:
        home = self.layout.homes[key]
        if key not in self._shards:
            return self._assemble(home, part)
        shards, whole = self.comm.allgather(part), np.empty(home.shape, part.dtype)
        for ranks in (ranks for box, ranks in home.holders.items() if box is not None):
            box = self._shards[key].whole.stored(whole[home.region(ranks[0])])
            box[...] = np.concatenate([shards[rank] for rank in ranks]).reshape(box.shape)
        return whole

    def _assemble(self, partition: Partition, part: Array) -> Array:
        if partition.everywhere:
            return part
        parts = self.comm.allgather(part if partition.counts(self.rank) else part.reshape(-1)[:0])
        whole = np.empty(partition.shape, part.dtype)
        for rank in filter(partition.counts, range(self.size)):
            whole[partition.region(rank)] = parts[rank]
        return whole
