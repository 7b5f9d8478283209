"""What ranks do in a step: a timeline, the same for Chrome's viewer, and who sends how much to whom.

An event has a kind, phase, layer and label, a start and stop in seconds, live bytes, bytes_to, messages
and a micro_batch.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SEQUENTIAL, SKY, YELLOW, figure, literal

Events = Mapping[int, Sequence[Any]]  # by rank

COLOURS = {
    "forward": SKY,
    "recompute": PURPLE,
    "backward": BLUE,
    "update": GREEN,
    "pack": ORANGE,
    "communicate": RED,
}
DASHES = "-", "--", "-.", ":"
#: Among so many events, the lines between them would hide their colours.
CROWDED = 300
#: The colour and hatching of each kind of memory. Hatched kinds are passing forms of the plain ones.
HELD = {
    "weights": (BLUE, ""),
    "gathered weight": (BLUE, "//"),
    "gradients": (RED, ""),
    "allreduce": (RED, "//"),
    "optimizer": (GREEN, ""),
    "input": (YELLOW, ""),
    "activation": (SKY, ""),
    "recomputed": (SKY, "//"),
    "saved": (PURPLE, ""),
    "error signal": (ORANGE, ""),
    "scratch": (GREY, ""),
    "gaps": ("0.85", ""),
}


def plot_timeline(events: Events, title: str = "") -> Any:
    """A row for each rank, and below them the memory that each has in use."""
    rows = min(0.4 * len(events) + 0.2, 6)
    drawing, (top, bottom) = figure(2, 1, (9.5, rows + 2.1), sharex=True, height_ratios=(rows, 1))
    end = 1e3 * max(own[-1].stop for own in events.values())
    scale, unit = _unit(max(event.live for own in events.values() for event in own))
    recomputes = any(event.phase == "recompute" for own in events.values() for event in own)
    colours = {name: colour for name, colour in COLOURS.items() if recomputes or name != "recompute"}
    for row, own in enumerate(events.values()):
        for name, colour in colours.items():
            chosen = [e for e in own if name == (e.phase if e.kind == "compute" else e.kind)]
            spans = [(1e3 * e.start, 1e3 * (e.stop - e.start)) for e in chosen]
            style = {"facecolor": colour, "edgecolor": "white", "linewidth": 0.25 * (len(own) < CROWDED)}
            top.broken_barh(spans, (row - 0.4, 0.8), label=None if row else name, **style)
        for name, phase, middle, length in _captions(own):
            if 1e3 * length > end * 0.008 * (len(name) + 1):
                ink = "black" if phase == "forward" else "white"
                top.text(1e3 * middle, row, literal(name), ha="center", va="center", size=7, color=ink)
        held = [e for e in own if e.live]
        shade = {"color": str(0.65 * row / len(events)), "linestyle": DASHES[row % len(DASHES)]}
        bottom.step([1e3 * e.stop for e in held], [e.live / scale for e in held], linewidth=1, **shade)
    top.set_yticks(range(len(events)), [f"rank {rank}" for rank in events])
    top.set(xlim=(0, end), ylim=(len(events) - 0.5, -0.5))
    top.set_title(literal(title), fontsize="medium")
    bottom.set(xlabel="ms", ylabel=f"{unit} in use", ylim=(0, None))
    names = [f"rank {rank}" for rank in events]
    keyed = slice(None, None, 1 if len(names) <= 4 else len(names) - 1)  # or just the first and the last
    key = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False, "fontsize": "small"}
    bottom.legend(bottom.lines[keyed], names[keyed], **key)
    drawing.legend(loc="outside lower center", ncols=len(colours), frameon=False)
    return drawing


def _captions(events: Sequence[Any]) -> Iterator[tuple[str, str, float, float]]:
    """A name, a phase, a middle and a length: of each layer, or of a micro-batch's pass, as "F0"."""
    work = [event for event in events if event.kind == "compute"]
    for (number, forward), own in itertools.groupby(work, lambda e: (e.micro_batch, e.phase == "forward")):
        spans = [(e.layer or e.label, e.phase, (e.start + e.stop) / 2, e.stop - e.start) for e in own]
        _, phases, middles, lengths = zip(*spans)
        if number is None:
            yield from spans
        elif length := sum(lengths):
            yield f"{'F' if forward else 'B'}{number}", phases[0], np.dot(middles, lengths) / length, length


def chrome_trace(events: Events, source: str) -> dict[str, Any]:
    """In the Trace Event Format, with a process for each rank. Its times are microseconds."""
    records: list[dict[str, Any]] = []
    for rank, own in events.items():
        place = {"pid": rank, "tid": 0}
        records.append(
            {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}, {source}"}} | place
        )
        for e in own:
            when = place | {"ts": 1e6 * e.start}
            details = {"phase": e.phase, "bytes sent": sum(e.bytes_to.values()), "messages": e.messages}
            details |= {} if e.micro_batch is None else {"micro-batch": e.micro_batch}
            name, length = f"{e.layer} {e.label}".strip(), 1e6 * (e.stop - e.start)
            records.append({"ph": "X", "name": name, "cat": e.kind, "dur": length, "args": details} | when)
            records.append({"ph": "C", "name": "memory", "args": {"live bytes": e.live}} | when)
    return {"traceEvents": records, "displayTimeUnit": "ms"}


def plot_traffic(nbytes: Any, senders: Sequence[int] | None = None, title: str = "") -> Any:
    """``nbytes[i, j]`` went from rank ``senders[i]`` to rank j. Pairs that exchanged nothing stay white."""
    nbytes = np.asarray(nbytes)
    rows, columns = nbytes.shape
    scale, unit = _unit(nbytes.max())
    drawing, panel = figure(size=(4.8, 3.9) if rows == columns else (7.2, 1.6 + 0.3 * rows))
    values, top = np.ma.masked_equal(nbytes, 0) / scale, nbytes.max() / scale or 1
    image = panel.imshow(values, SEQUENTIAL, vmin=0, vmax=top, aspect="auto", interpolation="nearest")
    drawing.colorbar(image, ax=panel, label=unit)
    if columns <= 8:
        for row, column in zip(*nbytes.nonzero()):
            ink = "black" if values[row, column] > top / 2 else "white"
            panel.text(column, row, f"{values[row, column]:.3g}", ha="center", va="center", color=ink, size=8)
    panel.locator_params(integer=True, min_n_ticks=1)
    if senders is not None and rows < columns:
        panel.set_yticks(range(rows), senders)
    panel.set(xlabel="to rank", ylabel="from rank")
    panel.set_title(literal(title), fontsize="medium")
    return drawing


def plot_held(kinds: Mapping[str, Sequence[int]], ranks: Sequence[int], title: str = "") -> Any:
    """A bar for each rank, stacked from its bytes of each kind. A kind has one colour in every figure."""
    drawing, panel = figure(size=(8, max(min(0.35 * len(ranks), 6) + 1, 0.22 * len(kinds) + 0.3)))
    scale, unit = _unit(np.sum(list(kinds.values()), axis=0).max())
    left = np.zeros(len(ranks))
    for kind, nbytes in kinds.items():
        colour, hatch = HELD.get(kind, (GREY, ""))
        sizes = np.array(nbytes) / scale
        panel.barh(
            range(len(ranks)), sizes, 0.7, left, label=kind, color=colour, hatch=hatch, edgecolor="white"
        )
        left = left + sizes
    panel.set_yticks(range(len(ranks)), [f"rank {rank}" for rank in ranks])
    panel.set(xlabel=unit, ylim=(len(ranks) - 0.5, -0.5))
    panel.set_title(literal(title), fontsize="medium")
    drawing.legend(loc="outside right upper", frameon=False)
    return drawing


def _unit(largest: float) -> tuple[float, str]:
    return next(
        (s, name) for s, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "bytes")) if s <= max(largest, 1)
    )
