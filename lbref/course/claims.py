"""What a notebook's text says of a result, checked without ever stopping a student who changes a number."""

from html import escape
from typing import Any

PREFIX = "This differs from the text: "


def claim(holds: Any, otherwise: str) -> None:
    """Unless ``holds``, show the sentence ``otherwise``. The tests allow none in a notebook as written."""
    from IPython.display import display

    if not holds:
        text = PREFIX + otherwise
        page = f'<p style="padding:4px 8px;background:#fdf0c8;color:#713f12">{escape(text)}</p>'
        display({"text/html": page, "text/plain": text}, raw=True)
