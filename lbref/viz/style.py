"""One look for every figure and table."""

import html
import io
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = BLUE, ORANGE, GREEN, RED, PURPLE, SKY, YELLOW, GREY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#F0E442",
    "#999999",
)
SEQUENTIAL, DIVERGING = "cividis", "PuOr"


def figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.4, 3.2), **grid: Any
) -> tuple[Any, Any]:
    """A figure and its axes. It shows itself as a cell's result, and leaves pyplot's state alone."""
    from matplotlib.figure import Figure

    result = Figure(figsize=size, dpi=90, layout="constrained")
    axes = result.subplots(rows, columns, **grid)
    for panel in result.axes:
        panel.set_prop_cycle(color=PALETTE)
        panel.spines[["top", "right"]].set_visible(False)
    result._repr_png_ = lambda: png(result)  # type: ignore[attr-defined]
    return result, axes


def png(drawing: "Figure") -> bytes:
    file = io.BytesIO()
    drawing.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()


def literal(text: str) -> str:
    """A user's text for matplotlib, which would otherwise read dollar signs as maths."""
    return text.replace("$", r"\$")


class Table(str):
    """Text in aligned columns, which Jupyter shows as HTML. ``rows`` holds the cells as they were given."""

    header: list[str]
    rows: list[Sequence[Any]]
    caption: str

    def __new__(cls, header: Sequence[str], rows: Iterable[Sequence[Any]], caption: str = "") -> "Table":
        rows = list(rows)
        cells = [list(header), *[[_cell(value) for value in row] for row in rows]]
        widths = [max(map(len, column)) for column in zip(*cells)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        table = super().__new__(cls, "\n".join([*lines, caption]).rstrip())
        table.header, table.rows, table.caption = list(header), rows, caption
        return table

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.header, self.rows, self.caption

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[Any]) -> str:
            return f"<tr>{''.join(html_element(tag, _cell(value)) for value in row)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        table = f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"
        # These classes keep MathJax, in the book and in JupyterLab, away from the cells.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{html_element("p", self.caption)}</div>'


def html_element(tag: str, text: str, style: str = "") -> str:
    wrap = "normal" if len(text) > 24 else "nowrap"  # a browser would break 1e-07 at its hyphen
    style = f"text-align:left;padding:2px 0.6em;white-space:{wrap};{style}"
    return f'<{tag} style="{style}">{html.escape(text)}</{tag}>'


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 999 < abs(value) < 1e9 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else "" if value is None else str(value)
