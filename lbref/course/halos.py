"""The halo explorer. It works nothing out itself: it compiles a convolution for each rank, and looks."""

from typing import Any

import numpy as np

from ..layers import Convolution, Input, ParallelStrategy
from ..model import Model
from ..ops.boxes import intersect
from ..ops.window import slide
from ..parallel import Layout, Redistribute, distribute
from ..parallel.redistribute import Start
from ..viz.halos import Share, plot_halos
from ..viz.widgets import Explorer

CHOICES = {
    "kernel": range(1, 8),
    "stride": range(1, 5),
    "padding": range(5),
    "dilation": range(1, 4),
    "ranks": range(1, 7),
    "length": range(4, 25),
}


def shares(length: int, kernel: int, stride: int, padding: int, dilation: int, ranks: int) -> list[Share]:
    """What each rank owns and fetches in a 1-d convolution."""
    layer = Convolution(
        Input((1, length), name="x"), 1, kernel, stride, padding, dilation, name="convolution"
    )
    model = Model(layer, backend="reference")
    lowered = model.schedule(np.zeros((1, 1, length))).lowered
    layout, found = Layout(model.network, ranks, ParallelStrategy(width_groups=ranks)), []
    for rank in range(ranks):
        graph, halo = distribute(lowered, layout, rank), dict[int, list[int]]()
        x, y = graph.inputs["x"], graph.results[layer]
        for node in graph.nodes:
            op = node.op.exchange if isinstance(node.op, Start) else node.op
            for target in op.targets if isinstance(op, Redistribute) and node.inputs[0] is x else ():
                for peer, owned in enumerate(x.partition.boxes):
                    if peer != rank and (box := intersect(owned, target.boxes[rank])):
                        halo.setdefault(peer, []).extend(range(*box[-1]))
        found.append(Share(range(*x.partition.box(rank)[-1]), range(*y.partition.box(rank)[-1]), halo))
    return found


def draw(length: int, kernel: int, stride: int, padding: int, dilation: int, ranks: int) -> Any:
    (axis,) = slide((length,), kernel, stride, padding, dilation)
    parts = shares(length, kernel, stride, padding, dilation, ranks)
    messages = [len(cells) for part in parts for cells in part.halo.values()]
    settings = f"kernel {kernel}, stride {stride}, padding {padding}, dilation {dilation}"
    return plot_halos(
        parts,
        axis.positions(),
        f"{settings}.   Each way, halo cells: {sum(messages)}, messages: {len(messages)}",
    )


def halo_explorer(
    kernel: int = 3, stride: int = 1, padding: int = 1, dilation: int = 1, ranks: int = 3, length: int = 15
) -> Explorer:
    """Owned and halo cells, forward and backward, with sliders that begin at these settings."""
    start = dict(zip(CHOICES, (kernel, stride, padding, dilation, ranks, length)))
    for name, value in start.items():
        if value not in (choices := CHOICES[name]):
            raise ValueError(f"{name} must be from {choices[0]} to {choices[-1]}, got {value!r}")
    return Explorer(draw, CHOICES, **start)
