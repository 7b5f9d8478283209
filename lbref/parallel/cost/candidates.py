"""The strategies for a whole model that the search starts from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import isqrt, prod

from ...layers import Input, Network, ParallelStrategy
from ...layers.strategy import AXES
from ...schedule import MemoryOptions
from ..grid import FEATURES, GRID_AXES
from ..layout import layer_axes

#: At most this many divisors of the number of ranks are tried.
DIVISORS = 5
#: The most stages that are tried, and the most micro-batches.
STAGES, MICRO_BATCHES = 8, 32


def candidates(network: Network, size: int, samples: int) -> Iterator[ParallelStrategy]:
    """For each divisor, that many ranks along one axis, or spread over all spatial or both feature axes."""
    usable = set().union(*[layer_axes(x) for x in network.names if not isinstance(x, Input)])
    spatial = [axis for axis in AXES[1:] if axis in usable and axis not in FEATURES]
    products = [
        layer_axes(x) for x in network.names if any(n.axes and n.axes.products for n in x.sketch.nodes)
    ]
    megatron = [[axis] for axis in ("tensor", "sequence") if sum(axis in own for own in products) > 1]
    # With many ranks, thin slices along a single spatial axis lose to boxes.
    always, thin = [spatial, FEATURES, *zip(FEATURES), *megatron], [spatial[:1], spatial[:2], *zip(spatial)]
    counts = [count for count in range(2, size + 1) if size % count == 0]
    if len(counts) > DIVISORS:  # some of those that leave no rank without a sample
        counts = [count for count in counts if size // count <= samples]
        counts = [counts[(len(counts) - 1) * i // (DIVISORS - 1)] for i in range(DIVISORS)]
    for count in counts:
        for axes in filter(None, [*thin, *always] if count <= 4 else always):
            groups = dict.fromkeys(axes, 1)
            for prime in reversed(list(_primes(count))):
                groups[min(axes, key=groups.__getitem__)] *= prime
            yield ParallelStrategy(**{f"{axis}_groups": n for axis, n in groups.items() if n > 1})  # type: ignore[arg-type]


def _primes(number: int) -> Iterator[int]:
    while number > 1:
        yield (prime := next((p for p in range(2, isqrt(number) + 1) if number % p == 0), number))
        number //= prime


def pipelines(size: int, most: int, within: Sequence[ParallelStrategy]) -> Iterator[ParallelStrategy]:
    """Of up to ``most`` stages. A stage is split by sample, or as the first of ``within`` that it can be."""
    for stages in (n for n in range(2, min(most, STAGES) + 1) if size % n == 0):
        possible = [own for own in within if size // stages % ranks_of_a_sample(own) == 0]
        for own in dict.fromkeys([ParallelStrategy(), *possible[:1]]):
            yield replace(own, pipeline_groups=stages)


def ranks_of_a_sample(strategy: ParallelStrategy) -> int:
    return prod(map(strategy.groups, (*GRID_AXES, "pipeline")))


def with_zero(strategy: ParallelStrategy) -> list[ParallelStrategy]:
    return [replace(strategy, zero_stage=stage) for stage in (1, 2, 3)]


def micro_batch_counts(
    strategy: ParallelStrategy, size: int, samples: int, given: MemoryOptions
) -> list[int]:
    """The model's own, or else ever more while each rank has a sample. A pipeline starts at 4 a stage."""
    if given.micro_batches > 1:
        return [given.micro_batches]
    replicas = size // ranks_of_a_sample(strategy)
    most = min(max(samples // replicas, 1), MICRO_BATCHES)
    first = 4 * strategy.pipeline_groups or 1
    return sorted({min(first << i, most) for i in range(most.bit_length() + 1)})
