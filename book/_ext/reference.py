"""Lays out the API reference: docstrings, and the ``layers`` directive, which lists a section of layers."""

import re
from typing import Any

from layer_examples import CALLS, calls, session
from sphinx.util.docutils import SphinxDirective

import lbref as lb


class Layers(SphinxDirective):
    required_arguments = 1

    def run(self) -> list[Any]:
        entries = "\n".join(f".. autoclass:: lbref.{name}" for name in calls(self.arguments[0]))
        return self.parse_text_to_nodes(f"```{{eval-rst}}\n{entries}\n```")


def block(language: str, lines: list[str]) -> list[str]:
    return [f".. code-block:: {language}", "", *["   " + line for line in lines], ""]


def escaped(text: str) -> str:
    return re.sub(r"``.*?``|([*|`\\_])", lambda m: "\\" + m[1] if m[1] else m[0], text, flags=re.S)


def paragraph(text: str) -> list[str]:
    """A list of arguments, or prose, unless it was laid out by hand, as equations and shapes are."""
    items = [re.fullmatch(r"([a-z0-9_, ]+)(?::|\n) +(.*)", item, re.S) for item in re.split(r"\n(?! )", text)]
    if len(items) > 2 and all(items):
        return [f"- **{item[1]}**: {escaped(' '.join(item[2].split()))}" for item in items] + [""]
    if "  " in text:
        return block("text", text.replace("``", "").splitlines())
    return [escaped(text), ""]


def lay_out(app: Any, what: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    texts = "\n".join(lines).strip("\n").split("\n\n")
    lines[:] = "\n".join(line for text in texts for line in paragraph(text)).split("\n")
    short = name.removeprefix("lbref.")
    if short in CALLS and value is getattr(lb, short):
        lines += block("pycon", session(short))


def skip_fields(app: Any, what: str, name: str, value: Any, skip: bool, options: Any) -> bool | None:
    """A named tuple's signature lists its fields already."""
    return str(getattr(value, "__doc__", "")).startswith("Alias for field") or None


def setup(app: Any) -> None:
    app.add_directive("layers", Layers)
    app.connect("autodoc-process-docstring", lay_out)
    app.connect("autodoc-skip-member", skip_fields)
