"""Progress, as a line of text that reads the same in a terminal, a notebook and a saved notebook."""

import sys
from collections.abc import Collection
from typing import Any, TextIO


def progress_stream() -> TextIO:
    """Standard error, except in Jupyter, which shows that in a red band."""
    in_jupyter = type(sys.stdout).__module__.startswith("ipykernel")
    return sys.stdout if in_jupyter else sys.stderr


def progress_note(text: str) -> None:
    """A line of text, above any bar that is showing."""
    from tqdm import tqdm

    tqdm.write(text, file=progress_stream())


def progress_bar(items: Collection[Any] | None = None, total: int | None = None, **options: Any) -> Any:
    """A ``tqdm`` bar. Its width is fixed, so that metrics after it cannot squeeze it."""
    from tqdm import tqdm

    layout = "{l_bar}{bar:16}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
    total = len(items) if items is not None else total
    return tqdm(items, total=total, file=progress_stream(), bar_format=layout if total else None, **options)
