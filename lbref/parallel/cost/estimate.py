"""Predicting a step: put a price on each rank's schedule, then let the ranks wait for each other."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...ops.base import require, require_count
from ...ranks.comm import Communicator
from ...schedule import Engine, Schedule, Step
from ...schedule.compile.steps import FORWARD, SCRATCH, UPDATE
from ..collectives import Gathering
from ..gradients import Reducing
from ..kernels import Borders, Messages, Starting, Waiting
from ..layout import Layout
from ..machine import CostModel
from ..sharding import START, WAIT
from .rehearse import Silence, rehearse
from .trace import COMMUNICATE, COMPUTE, Event, InputBoxes, Memory, Trace
from .workload import (
    Workload,
    arena_by_role,
    copies,
    event_of,
    flops,
    is_backward,
    live_bytes,
    memory,
    messages,
    splits,
    stored,
)

#: Up to this many ranks are all followed, and of more a typical few. More than MOST_RANKS are refused.
FOLLOWED, MOST_RANKS = 16, 1 << 16


class Item(NamedTuple):
    """An event that has a length but no place yet. It cannot begin before its ``peers`` reach ``meeting``."""

    event: Event
    seconds: float
    meeting: Any = None
    peers: Any = ()


@dataclass
class Bill:
    """One rank's step. ``seconds`` and ``nbytes`` are by layer, and leave out all waiting for peers."""

    memory: Memory
    arena: dict[str, int]
    splits: dict[str, InputBoxes]
    timed: bool
    items: list[Item] = field(default_factory=list)
    seconds: Counter[str] = field(default_factory=Counter)
    nbytes: Counter[str] = field(default_factory=Counter)


def rank_count(ranks: int | None, costs: CostModel, comm: Communicator | None) -> int:
    """``ranks``, or else as many as the cost model has live, or else as many as the model has."""
    if not isinstance(costs, CostModel):
        raise TypeError(
            f"costs must be a CostModel, as from lb.parallel.calibrate, got {type(costs).__name__}"
        )
    if ranks is None:
        require(costs.live or comm, "say for how many ranks, with ranks=")
        return (costs.live or comm).size  # type: ignore[union-attr]
    require(require_count("ranks", ranks) <= MOST_RANKS, f"ranks must be at most {MOST_RANKS:,}, got {ranks}")
    return int(ranks)


def estimate(live: Communicator | None, costs: CostModel, work: Workload, layout: Layout) -> Trace:
    return predicted(layout.size, bills(live, costs, work, layout, followed_ranks(layout)))


def predicted(size: int, found: Mapping[int, Bill]) -> Trace:
    how = "timed kernels" if all(bill.timed for bill in found.values()) else "a flop rate"
    held = {rank: bill.memory for rank, bill in found.items()}
    arenas = {rank: bill.arena for rank, bill in found.items()}
    return Trace(size, timeline(found), held, found[0].splits, f"predicted from {how}", arenas)


def followed_ranks(layout: Layout) -> list[int]:
    return list(range(layout.size)) if layout.size <= FOLLOWED else typical_ranks(layout)


def typical_ranks(layout: Layout) -> list[int]:
    """A grid's first rank has the largest pieces. Its diagonal neighbour has a halo on every side."""
    ranks = {0}
    for grid in set(layout.grids.values()):
        inner = 0
        for axis, groups in grid.groups.items():
            inner = inner * groups + (axis in ("depth", "height", "width") and groups > 2)
        ranks |= {grid.ranks[0], grid.ranks[inner]}
    return sorted(ranks)


def affordable(seconds: float, nbytes: int) -> bool:
    """Whether a step that the formula gives this length and size is worth timing."""
    return seconds < 2 and nbytes < 2 << 30


def bills(
    live: Communicator | None, costs: CostModel, work: Workload, layout: Layout, ranks: Sequence[int]
) -> dict[int, Bill]:
    """The ``live`` ranks take one of ``ranks`` each, in turns. Spare ones repeat some, as a load."""
    me, size = (live.rank, live.size) if live else (0, 1)
    found: dict[int, Bill] = {}
    for turn in range(0, len(ranks), size):
        rank = ranks[(turn + me) % len(ranks)]
        engine, schedule = work.compile(layout, rank, Silence())
        seconds, held = _formula(costs, work, engine, schedule), memory(engine, schedule, work.optimizer)
        timed = False
        if live and all(live.share(affordable(sum(seconds), held.total))):
            seconds, timed = rehearse(work, engine, schedule, live), True
        bill = Bill(held, arena_by_role(schedule), {} if rank else dict(splits(schedule)), timed)
        _itemize(bill, costs, work, engine, schedule, seconds)
        found |= live.share((rank, bill)) if live else [(rank, bill)]
    return dict(sorted(found.items()))


def _formula(costs: CostModel, work: Workload, engine: Engine, schedule: Schedule) -> list[float]:
    """The seconds that loading, each step and the update take, but for their messages."""

    def touched(step: Step) -> int:
        if step.task and isinstance(step.task.kernel, Reducing):
            return 0
        if step.task and isinstance(step.task.kernel, Gathering):  # one half copies this rank's shards
            copying = step.task.kernel.op.half != (START if is_backward(step) else WAIT)
            return (
                2
                * sum(slot.spec.nbytes for slot in step.task.inputs)
                * (copying and bool(step.task.node.layer))
            )
        # Halos and borders leave the rest of the block alone.
        if step.task and isinstance(kernel := step.task.kernel, Starting | Waiting):
            return kernel.exchange.mail_size * kernel.outputs[0].dtype.itemsize
        if step.task and isinstance(step.task.kernel, Borders):
            return 3 * sum(slot.spec.nbytes for slot in step.task.inputs[1:])
        return sum(slot.spec.nbytes for slot in (*step.reads, *step.writes) if slot.role != SCRATCH)

    inputs = sum(schedule.slots[x].spec.nbytes for x in schedule.graph.inputs.values())
    trained = sum(engine.state.store.specs[key].nbytes for key in schedule.trainable)
    _, moments = copies(work.request, work.optimizer)
    # A step that touches nothing, as another stage's does, makes no call.
    steps = [
        costs.kernel(flops(schedule, x), nbytes) if (nbytes := touched(x)) else 0 for x in schedule.steps
    ]
    return [costs.kernel(0, 2 * inputs), *steps, costs.kernel(0, (3 + 2 * moments) * trained)]


def _itemize(
    bill: Bill, costs: CostModel, work: Workload, engine: Engine, schedule: Schedule, seconds: list[float]
) -> None:
    network, specs, size, live = (
        work.network,
        engine.state.store.specs,
        engine.placement.size,
        live_bytes(schedule),
    )
    owners = {key: network.name(layer) for key, (layer, _) in network.owners.items()}

    def nbytes(keys: Sequence[str]) -> int:
        return sum(specs[key].nbytes for key in keys)

    def add(item: Item, keys: Sequence[str] = ()) -> None:
        """What is done for several weights at once is charged to their layers by size."""
        bill.items.append(item)
        total = nbytes(keys)
        shares = [(owners[key], specs[key].nbytes / total) for key in keys if total]
        for layer, share in shares or [(item.event.layer, 1)]:
            bill.seconds[layer] += share * item.seconds  # type: ignore[assignment]

    def poll(phase: str, name: str) -> Item:
        event = Event(COMMUNICATE, phase, "", name)
        return Item(event, costs.allgather(size, 0), name, range(size))

    def communicate(step: Step, event: Event) -> None:
        for moved in messages(step, engine.placement.rank):
            if moved.sent or moved.received:
                add(_item(costs, event, moved), moved.keys)
            for key in moved.keys if not is_backward(step) else ():  # the room for what arrives
                bill.nbytes[owners[key]] += moved.reduced * specs[key].nbytes // (nbytes(moved.keys) or 1)

    add(poll(FORWARD, "agree"))
    add(Item(Event(COMPUTE, FORWARD, "", "load", live=live[0]), seconds[0]))
    for step, own, alive in zip(schedule.steps, seconds[1:], live):
        event = event_of(step, alive)
        if own:
            add(Item(event, own))
        communicate(step, event)
    if work.request.seeds:
        add(poll(UPDATE, "loss"))
        add(Item(Event(COMPUTE, UPDATE, "", "optimizer", live=live[-1]), seconds[-1]), schedule.trainable)
        for step in engine.sharing(schedule.trainable).steps:
            communicate(step, event_of(step, live[-1]))

    for key, spec in specs.items():
        bill.nbytes[owners[key]] += sum(stored(spec, work.request, work.optimizer))
    peak = live.index(max(live))
    for buffer in schedule.memory.buffers:
        if buffer.first <= peak <= buffer.last:
            bill.nbytes[schedule.steps[buffer.first].layer] += buffer.nbytes


def _item(costs: CostModel, event: Event, moved: Messages) -> Item:
    """Data moves only while ranks wait for it, so none of this hides behind arithmetic."""
    peers, nbytes = (
        {*moved.sent, *moved.received},
        max(sum(moved.sent.values()), sum(moved.received.values())),
    )
    # Of a collective's whole array, a rank sends (P - 1) / P, or in an allreduce twice that.
    size, whole = len(peers) + 1, nbytes * (len(peers) + 1) / (len(peers) or 1)
    if moved.pattern in ("halo", "exchange"):
        seconds = costs.transfer(len(peers), nbytes, moved.pattern == "exchange")
    else:
        seconds = (
            costs.allreduce(size, whole / 2) if moved.pattern == "allreduce" else costs.allgather(size, whole)
        )
    seconds += 3 * moved.reduced / costs.memory_bandwidth
    event = event._replace(kind=COMMUNICATE, bytes_to=moved.sent, messages=moved.count)
    return Item(event, seconds, moved.name, peers)


def timeline(found: Mapping[int, Bill]) -> dict[int, list[Event]]:
    """Run the ranks in turn, each until it has to wait. Peers that are not followed count as punctual."""
    arrivals: dict[tuple[int, Any], float] = {}
    events: dict[int, list[Event]] = {rank: [] for rank in found}

    def run(rank: int) -> Iterator[int]:
        now = 0.0
        for item in found[rank].items:
            arrivals[rank, item.meeting] = now
            awaited = [(peer, item.meeting) for peer in found if peer in item.peers]
            while not all(each in arrivals for each in awaited):
                yield rank
            stop = max([now, *map(arrivals.__getitem__, awaited)]) + item.seconds
            events[rank].append(item.event._replace(start=now, stop=stop))
            now = stop

    running = deque(map(run, found))
    while running:
        if next(each := running.popleft(), None) is not None:
            running.append(each)
    return events
