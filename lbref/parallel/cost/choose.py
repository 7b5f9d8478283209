"""Picking how to split a step.

Every candidate is first priced for the whole network by formula. That gives the price of each layer under
it, from which ``search`` mixes them. Under a memory limit, each is also tried with ZeRO, micro-batches and
recomputation. Only the most promising are then predicted in full.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any

from ...layers import ParallelStrategy
from ...layers.strategy import Strategies
from ...ops.base import require
from ...ranks.comm import Communicator
from ...schedule.compile.steps import RECOMPUTE
from ...viz.style import Table
from ..grid import GRID_AXES, Grid
from ..layout import Layout
from ..machine import CostModel
from .candidates import candidates, micro_batch_counts, pipelines, ranks_of_a_sample, with_zero
from .estimate import affordable, bills, estimate, followed_ranks, typical_ranks
from .search import Option, Search
from .trace import Trace
from .workload import Workload

#: This many strategies, the best by the formula alone, are looked at more closely.
SHORTLIST = 6
#: A mix must be predicted to take less than this share of the best plain strategy's time.
MARGIN = 0.97


@dataclass(frozen=True, repr=False)
class Choice:
    """``strategies`` is for ``Model(parallel_strategy=...)``, and ``prediction`` is its trace.

    ``alternatives`` has the prediction for each of the shortlisted strategies, as the whole model's default.
    """

    strategies: Strategies
    prediction: Trace
    alternatives: dict[ParallelStrategy, Trace]
    samples: int

    @property
    def summary(self) -> str:
        """The runs of layers that are split alike, or the one strategy, and how the batch is taken."""
        chosen, parts = self.strategies, []
        if chosen.default:
            parts.append(_words(chosen.default, self.prediction.size, self.samples))
        else:
            for split, layers in itertools.groupby(chosen, lambda name: replace(chosen[name], zero_stage=0)):
                first, *others = names = list(layers)
                split = replace(split, zero_stage=max(chosen[name].zero_stage for name in names))
                words = _words(split, prod(map(split.groups, GRID_AXES)), self.samples)
                parts.append(f"{' to '.join([first, *others[-1:]])} by {words}")
        return "; ".join(parts + _turns(self.prediction))

    def table(self) -> Table:
        size, source = self.prediction.size, self.prediction.source
        traces = {"chosen": self.prediction}
        traces |= {
            ", ".join([_words(s, size, self.samples), *_turns(t)]): t for s, t in self.alternatives.items()
        }
        rows = [(name, 1e3 * trace.seconds, trace.peak_memory) for name, trace in traces.items()]
        caption = f"Chosen for {size:,} rank{'s' * (size > 1)}: {self.summary}. All figures are {source}."
        return Table(("strategy", "ms a step", "bytes held by a rank"), rows, caption)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def _words(strategy: ParallelStrategy, size: int, samples: int) -> str:
    stages = strategy.groups("pipeline")
    mesh = Grid.of(strategy, size // stages)
    idle = mesh.groups["sample"] - samples
    grid = str(mesh) + f" ({idle} sample group{'s' * (idle > 1)} idle)" * (idle > 0)
    grid = grid if stages == 1 else f"pipeline {stages}" + f" x {grid}" * (size > stages)
    return grid + f", ZeRO-{strategy.zero_stage}" * bool(strategy.zero_stage)


def _turns(trace: Trace) -> list[str]:
    """How the batch is taken."""
    events = [event for own in trace.events.values() for event in own]
    count = 1 + max(event.micro_batch or 0 for event in events)
    recomputes = any(event.phase == RECOMPUTE for event in events)
    return [f"{count} micro-batches"] * (count > 1) + ["recomputation"] * recomputes


def choose(live: Communicator | None, costs: CostModel, work: Workload, size: int, limit: float) -> Choice:
    search = Search(costs, work)
    sketcher = Sketcher(costs, work, size, search.samples, limit)
    # ZeRO-1 shares out the update, which can save time. The later stages save only memory.
    sharded = with_zero(ParallelStrategy())[: 3 if limit < inf else 1]
    splits = [*dict.fromkeys(candidates(work.network, size, search.samples)), *sharded]
    plain = [sketcher.sketch(ParallelStrategy()), *sketcher.each(splits if size > 1 else ())]
    plain.sort(key=lambda option: option.seconds)
    smallest = min(plain, key=lambda option: option.trace.peak_memory)
    for start in (*plain[:2], smallest) if limit < inf else ():
        sketcher.shrink(start)
    within = [option.layout.default for option in plain if not option.layout.default.zero_stage]
    hopeful = filter(sketcher.could_win, pipelines(size, len(search.blocks), within))
    staged = []
    for start in sketcher.each(hopeful if work.request.seeds else ()):
        sketcher.shrink(start)
        staged.append(start)
    for start in () if sketcher.fitting else (smallest, *staged[-1:]):
        sketcher.leanest(start)

    # The shortlist has the quickest, and all that the formula's own mixes use.
    mixed = dict.fromkeys(itertools.chain(_quickest(plain), *search.paths(plain, limit)))
    shortlist = [*mixed, *[option for option in _quickest(sketcher.fitting) if option not in mixed]]
    if not all(affordable(option.seconds, option.bills[0].memory.total) for option in shortlist):
        live = None  # so that timed kernels do not compete with the formula's
    options = [_refined(live, costs, option) for option in shortlist]

    tried = [(search.strategies([option] * len(search.blocks)), option.trace, 1.0) for option in options]
    for path in search.paths(options[: len(mixed)], limit):
        strategies = search.strategies(path)
        if all(strategies != known for known, *_ in tried[: len(mixed)] + tried[len(options) :]):
            layout = Layout.of(work.network, size, strategies, work.options.micro_batches)
            tried.append((strategies, estimate(live, costs, work, layout), 1 / MARGIN))
            if tried[-1][1].peak_memory <= limit:
                break
    traces = [*[option.trace for option in sketcher.known.values()], *[trace for _, trace, _ in tried]]
    least = min(trace.peak_memory for trace in traces)
    tried = [each for each in tried if each[1].peak_memory <= limit]
    require(tried, f"no strategy fits in {limit:,.0f} bytes on {size} ranks; the least is {least:,}")
    strategies, prediction, _ = min(tried, key=lambda each: each[1].seconds * each[2])
    alternatives: dict[ParallelStrategy, Trace] = {}
    for option in sorted(options, key=lambda option: option.seconds):
        alternatives.setdefault(option.layout.default, option.trace)
    return Choice(strategies, prediction, alternatives, search.samples)


def _quickest(options: Iterable[Option]) -> list[Option]:
    ranked = sorted(options, key=lambda option: option.seconds)
    return [option for option in ranked[:SHORTLIST] if option.seconds <= 3 * ranked[0].seconds]


def _refined(live: Communicator | None, costs: CostModel, option: Option) -> Option:
    layout, ranks = option.layout, followed_ranks(option.layout)
    known = not live and ranks == list(option.bills)
    return option if known else replace(option, bills=bills(live, costs, option.work, layout, ranks))


class Sketcher:
    """Prices strategies by formula, on a few typical ranks."""

    def __init__(self, costs: CostModel, work: Workload, size: int, samples: int, limit: float) -> None:
        self.costs, self.work, self.size, self.samples, self.limit = costs, work, size, samples, limit
        #: All that have been priced, by strategy and ``MemoryOptions``.
        self.known: dict[Any, Option] = {}

    def sketch(self, strategy: ParallelStrategy, **options: Any) -> Option:
        work = replace(self.work, options=self.work.options._replace(**options))
        if (key := (strategy, work.options)) not in self.known:
            layout = Layout(work.network, self.size, strategy, micro_batches=work.options.micro_batches)
            found = bills(None, self.costs, work, layout, typical_ranks(layout))
            self.known[key] = Option(layout, work, found)
        return self.known[key]

    def each(self, strategies: Iterable[ParallelStrategy]) -> Iterator[Option]:
        """A pipeline gets its first count of micro-batches."""
        for strategy in strategies:
            with suppress(ValueError):  # some layer cannot be split in this way
                yield self.sketch(strategy, micro_batches=self._counts(strategy)[0])

    @property
    def fitting(self) -> list[Option]:
        return [option for option in self.known.values() if option.trace.peak_memory <= self.limit]

    def could_win(self, pipeline: ParallelStrategy) -> bool:
        """Whether its layers and its bubble alone are quicker than all that fits. Compiling it is slow."""
        flat = replace(pipeline, pipeline_groups=0)
        layers = sum(e.stop - e.start for e in self.sketch(flat).trace.events[0] if e.layer)
        working = min(self.samples * ranks_of_a_sample(flat) / self.size, 1)
        bubble = (pipeline.pipeline_groups - 1) / self._counts(pipeline)[0]
        return all(layers * working * (1 + bubble) < other.seconds for other in self.fitting)

    def shrink(self, start: Option) -> None:
        """Add ZeRO, micro-batches and recomputation until it fits, or something quicker is known to."""
        strategy = replace(start.layout.default, zero_stage=0)
        for option in self.each([strategy, *with_zero(strategy)]):
            if option in self.fitting:
                return
            for recompute in (self.work.options.recompute, True) if self.work.request.seeds else ():
                if self._is_hopeful(option):
                    options = {"micro_batches": option.layout.micro_batches, "recompute": recompute}
                    self._more_micro_batches(self.sketch(option.layout.default, **options))

    def leanest(self, start: Option) -> None:
        """With all of those at their utmost."""
        strategy = replace(start.layout.default, zero_stage=3)
        for count in start.layout.micro_batches, self._counts(strategy)[-1]:
            with suppress(ValueError):
                self.sketch(strategy, micro_batches=count, recompute=True)

    def _more_micro_batches(self, option: Option) -> None:
        strategy, recompute = option.layout.default, option.work.options.recompute
        counts = self._counts(strategy)
        with suppress(ValueError):  # the samples interact, as in a batch norm
            while self._is_hopeful(option) and option.layout.micro_batches < counts[-1]:
                # At best, the arena shrinks in proportion.
                shares = [
                    own.arena / (self.limit - own.total + own.arena) for own in option.trace.memory.values()
                ]
                count = next(
                    (n for n in counts if n >= max(shares) * option.layout.micro_batches), counts[-1]
                )
                option = self.sketch(strategy, micro_batches=count, recompute=recompute)

    def _is_hopeful(self, option: Option) -> bool:
        """Whether it is too large only by its arena, and quicker than all that fit."""
        rest = max(own.total - own.arena for own in option.trace.memory.values())
        quicker = all(option.seconds < other.seconds for other in self.fitting)
        return quicker and rest < self.limit < option.trace.peak_memory

    def _counts(self, strategy: ParallelStrategy) -> list[int]:
        return micro_batch_counts(strategy, self.size, self.samples, self.work.options)
