"""The library's own code, shown in a notebook, so that no copy can go stale."""

import inspect
import textwrap
from typing import Any


class Listing(str):
    """Python code, which Jupyter highlights."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        """JupyterLab would wrap a long line in the middle of a word, so this scrolls instead."""
        from pygments import formatters, highlight, lexers

        code = highlight(self, lexers.PythonLexer(), formatters.HtmlFormatter(nowrap=True))
        style = "white-space:pre;overflow:auto;margin:0;padding:0.5em;font-size:13px"
        block = f'<pre style="{style}">{code}</pre>'
        return f'<div class="highlight tex2jax_ignore mathjax_ignore">{block}</div>'


def source(*objects: Any) -> Listing:
    """The source of functions, methods or classes, under the names of their modules."""
    parts, previous = [], None
    for thing in objects:
        heading = "" if thing.__module__ == previous else f"# {thing.__module__.replace('.', '/')}.py\n"
        parts.append(heading + textwrap.dedent(inspect.getsource(thing)))
        previous = thing.__module__
    return Listing("\n".join(parts).rstrip())
