"""The price of messages and of arithmetic, and how to measure it."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from ..ops.base import require
from ..ranks.cluster import Cluster
from ..ranks.comm import Communicator
from ..ranks.comm.algorithms import ALGORITHMS

T = TypeVar("T")

#: Bytes in the message that measures bandwidth: more than a core's own caches hold.
LARGE = 1 << 22
DURATION = 1.0  # seconds


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """A rank's time for m messages of n bytes in all, and for a kernel of f flops that touches b bytes:

        m * latency + n / bandwidth            overhead + f / flop_rate + b / memory_bandwidth

    Units are seconds and bytes. The defaults stand for one core of a desktop; ``calibrate`` measures yours.

    trees: m messages of an all-to-all exchange cost log2(m + 1) latencies. lbref's cost m.
    algorithm: of the reductions and gathers, as for ``Communicator.using``.
    live: a cluster or communicator on which to time kernels, in place of the second formula. A communicator
        stays behind when the cost model leaves its rank.
    """

    latency: float = 2e-5
    bandwidth: float = 5e9
    overhead: float = 1e-5
    flop_rate: float = 5e10
    memory_bandwidth: float = 2e10
    trees: bool = False
    algorithm: str = "auto"
    live: Any = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, value in ((f.name, getattr(self, f.name)) for f in fields(self) if f.type is float):
            delay = name in ("latency", "overhead")
            valid = isinstance(value, Real) and (0 <= float(value) < math.inf if delay else float(value) > 0)
            require(valid, f"{name} must be {'finite and at least' if delay else 'above'} 0, got {value!r}")
        require(
            self.algorithm in ALGORITHMS, f"algorithm must be one of {ALGORITHMS}, got {self.algorithm!r}"
        )
        if not isinstance(self.live, Cluster | Communicator | None):
            raise TypeError(f"expected a cluster or a communicator, got {type(self.live).__name__}")

    def transfer(self, messages: int, nbytes: float, collective: bool = False) -> float:
        rounds = math.ceil(math.log2(messages + 1)) if collective and self.trees else messages
        return rounds * self.latency + nbytes / self.bandwidth

    def allgather(self, ranks: int, nbytes: float) -> float:
        """Of ``nbytes`` from all ranks together. A reduce-scatter's messages cost the same."""
        rounds = ranks - 1 if self.algorithm == "direct" else math.ceil(math.log2(ranks))
        return self.transfer(rounds, nbytes * (ranks - 1) / ranks)

    def allreduce(self, ranks: int, nbytes: float) -> float:
        """Its messages. MPI's own is priced as Rabenseifner's: recursive halving, then recursive doubling."""
        if self.algorithm == "ring":
            return 2 * (ranks - 1) * self.transfer(1, nbytes / ranks)
        if self.algorithm == "tree":
            return 2 * math.ceil(math.log2(ranks)) * self.transfer(1, nbytes)
        if self.algorithm == "doubling":
            return (ranks.bit_length() - 1 + 2 * (ranks.bit_count() > 1)) * self.transfer(1, nbytes)
        return 2 * self.allgather(ranks, nbytes)

    def kernel(self, flops: float, nbytes: float) -> float:
        return self.overhead + flops / self.flop_rate + nbytes / self.memory_bandwidth

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """``function(comm, *arguments)`` on the live ranks, or else here with None for ``comm``."""
        if isinstance(self.live, Cluster):
            return self.live.run(function, *arguments)[0]
        return function(None if self.live is None or self.live.endpoint.ended else self.live, *arguments)

    def offline(self) -> "CostModel":
        """The same figures without the live ranks."""
        return replace(self, live=None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.offline())


def calibrate(live: Cluster | Communicator) -> CostModel:
    """Measure a cluster, or the ranks of a communicator, who must then all call this. It takes about 1 s."""
    require(
        getattr(live, "size", 0) > 1, f"expected a cluster or communicator of 2 or more ranks, got {live!r}"
    )
    return replace(CostModel(live=live).run(_measure), live=live)


def _measure(comm: Communicator) -> CostModel:
    """All ranks work at once, as in a step, so they share the node's memory and links."""

    def seconds(call: Callable[[], object]) -> float:
        comm.barrier()
        return max(comm.share(statistics.median(_timed(call) for _ in range(3))))

    outbox, inbox = np.ones((2, LARGE), np.uint8)

    def ring(nbytes: int) -> float:
        """As in a step, the data is newly written, and the caches have lost the code that sends it."""
        sends, receives = (
            [((comm.rank + way) % comm.size, box[:nbytes])] for way, box in ((1, outbox), (-1, inbox))
        )
        plan, times = comm.plan_exchange(sends, receives, "calibration", counted=False), []
        for _ in range(7):
            outbox[...] += 1
            times.append(_timed(lambda: plan.start().wait()))
        return float(np.median(np.min(comm.share(times), axis=0)))  # the last to arrive waits for no one

    a, b, c = np.ones((3, 512, 512), np.float32)
    x, y = np.ones((2, 2 * LARGE), np.float32)
    kernels = partial(np.matmul, a, b, out=c), partial(np.add, x, y, out=x)
    # Ranks that have just woken may share a core for a while, so the best of many rounds is taken.
    rounds: list[list[float]] = []
    deadline = time.monotonic() + DURATION
    while len(rounds) < 2 or all(comm.share(time.monotonic() < deadline)):
        rounds.append([ring(8), ring(LARGE), *map(seconds, kernels)])
    latency, large, product, sweep = map(min, zip(*rounds))
    return CostModel(
        algorithm=comm.algorithm,
        latency=latency,
        bandwidth=LARGE / max(large - latency, latency),
        flop_rate=2 * 512**3 / product,
        memory_bandwidth=3 * x.nbytes / sweep,
    )


def _timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
