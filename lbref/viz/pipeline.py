"""A pipeline's timetable: a row for each stage, with the bubble showing between its pieces of work."""

from collections.abc import Sequence
from typing import Any

from .style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, YELLOW, figure, literal

Bar = tuple[str, int, int, float, float]  # phase, micro-batch, chunk, start, stop

#: By chunk: the colours of forward and of backward.
COLOURS = ((SKY, BLUE), (ORANGE, RED), (YELLOW, GREEN), (GREY, PURPLE))


def plot_timetable(rows: Sequence[Sequence[Bar]], title: str = "", unit: str = "time") -> Any:
    drawing, panel = figure(size=(9.5, min(0.42 * len(rows), 6) + 1.4))
    end, chunks = max(bar[4] for row in rows for bar in row), {bar[2] for row in rows for bar in row}
    named = {}
    for stage, row in enumerate(rows):
        panel.barh(stage, end, 0.8, color="0.93")
        for phase, number, chunk, start, stop in row:
            backward = phase == "backward"
            style = {"color": COLOURS[chunk % len(COLOURS)][backward], "edgecolor": "white", "linewidth": 0.6}
            bar = panel.barh(stage, stop - start, 0.8, start, **style)
            named[chunk, backward, phase + f", chunk {chunk}" * (len(chunks) > 1)] = bar
            if stop - start > 0.011 * end * len(str(number)):
                ink = "white" if backward else "black"
                panel.text((start + stop) / 2, stage, number, ha="center", va="center", size=8, color=ink)
    panel.set_yticks(range(len(rows)), [f"stage {stage}" for stage in range(len(rows))])
    panel.set(xlabel=unit, xlim=(0, end), ylim=(len(rows) - 0.5, -0.5))
    panel.set_title(literal(title), fontsize="medium")
    keys = sorted(named)
    handles, labels = [*map(named.get, keys), panel.containers[0]], [*[key[2] for key in keys], "idle"]
    drawing.legend(handles, labels, loc="outside lower center", ncols=min(len(labels), 5), frameon=False)
    return drawing
