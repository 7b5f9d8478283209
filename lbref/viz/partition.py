"""Which rank holds which box of a tensor, and what it needs of the others' boxes."""

import itertools
from collections.abc import Sequence
from typing import Any

from .style import PALETTE, figure, literal

Box = Sequence[tuple[int, int]]  # a (start, stop) along each axis

MOST_PANELS = 8


def plot_partition(
    shape: Sequence[int],
    boxes: Sequence[Box | None],
    halos: Sequence[Sequence[Box | None]] = (),
    title: str = "",
    names: Sequence[str] | None = None,
) -> Any:
    """``boxes[rank]`` is filled in the rank's colour, and what ``halos[rank]`` adds to it is hatched.

    Two axes are drawn, those that are cut if possible. A cut along the others gives a panel for each piece.
    ``names`` are the axes'; by default those of an activation.
    """
    from matplotlib.patches import Rectangle

    if len(shape) < 2:  # a vector is drawn as a matrix of one row
        rows_of = [[box and ((0, 1), *box) for box in own] for own in (boxes, *halos)]
        return plot_partition((1, *shape), rows_of[0], rows_of[1:], title, ["", *(names or ["entry"])])
    ndim = len(shape)
    held: dict[int, Box] = {rank: tuple(box) for rank, box in enumerate(boxes) if box}
    wanted: list[tuple[int, Box]] = [
        (rank, tuple(box)) for rank, own in enumerate(halos) for box in own if box
    ]
    names = names or [
        "sample",
        "channel",
        *["axis"] * (ndim - 5),
        *["depth", "height", "width"][max(5 - ndim, 0) :],
    ]
    every = [*held.values(), *[box for _, box in wanted]]
    cut = [any(box[axis] != (0, shape[axis]) for box in every) for axis in range(ndim)]
    # Positions come first if any is cut, since that is where halos are.
    spatial = any(cut[2:])
    down, across = sorted(sorted(range(ndim), key=lambda a: (spatial and a > 1, cut[a], a))[-2:])
    others = [axis for axis in range(ndim) if axis not in (down, across)]
    # A shuffle fetches other samples and channels, so its boxes cut the panels too. A halo does not.
    edges = [sorted({edge for box in (every if a < 2 else held.values()) for edge in box[a]}) for a in others]
    pieces = list(itertools.product(*map(itertools.pairwise, edges)))
    shown = pieces[:MOST_PANELS]

    columns = min(len(shown), 4)
    rows, side = -(-len(shown) // columns), 3.8 if columns == 1 else 2.9 if columns == 2 else 2.4
    drawing, axes = figure(rows, columns, (side * columns + 0.4, side * rows + 0.4), squeeze=False)

    def draw(panel: Any, box: Box, **style: Any) -> None:
        (top, bottom), (left, right) = box[down], box[across]
        panel.add_patch(Rectangle((left, top), right - left, bottom - top, **style))

    for panel, piece in zip(axes.flat, shown):

        def meets(box: Box) -> bool:
            return all(box[a][0] < stop and start < box[a][1] for a, (start, stop) in zip(others, piece))  # noqa: B023

        holders: dict[Box, list[int]] = {}
        for rank, box in held.items():
            if meets(box):
                holders.setdefault(box, []).append(rank)
        for box, ranks in holders.items():
            draw(panel, box, facecolor=_colour(ranks[0]), alpha=0.4, edgecolor="black", linewidth=0.8)
            if len(holders) <= 64:
                text = ", ".join(map(str, ranks[:4])) + ", ..." * (len(ranks) > 4)
                paper = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
                panel.text(
                    sum(box[across]) / 2, sum(box[down]) / 2, text, ha="center", va="center", bbox=paper
                )
        for rank, box in wanted:
            for theirs, ranks in holders.items() if meets(box) else ():
                common = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, theirs)]
                if rank not in ranks and all(start < stop for start, stop in common):
                    hatch = ("////", "\\\\\\\\", "||||", "----")[rank % 4]
                    draw(panel, common, fill=False, edgecolor=_colour(rank), hatch=hatch, linewidth=1.2)
        panel.set(xlim=(0, shape[across]), ylim=(shape[down], 0), xlabel=names[across], ylabel=names[down])
        panel.locator_params(integer=True, nbins=5, min_n_ticks=1)
        where = [f"{names[a]} {start}:{stop}" for a, (start, stop) in zip(others, piece) if cut[a]]
        panel.set_title(", ".join(where), fontsize="small")
    for panel in axes.flat[len(shown) :]:
        panel.set_axis_off()
    more = f" ({len(shown)} of {len(pieces)} pieces)" * (len(shown) < len(pieces))
    drawing.suptitle(
        f"{literal(title)}{', ' * bool(title)}{' x '.join(map(str, shape))}{more}", fontsize="medium"
    )
    return drawing


def _colour(rank: int) -> str:
    return PALETTE[rank % 7]  # an odd number of them, so that neighbours differ on grids that are 2^k wide
