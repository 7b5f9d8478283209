"""One record per op: sample settings, awkward shapes and bad inputs.

Every module here lists ``CASES``, and is found without being imported anywhere. The cases are grouped by
their op, so listing one is all it takes to have it gradient-checked and run on every backend.
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from .base import Bad, Case, label

__all__ = ["Bad", "Case", "Record", "label", "records", "select"]

Only = str | type | Case | Iterable[str | type | Case] | None


@dataclass
class Record:
    cases: list[Case] = field(default_factory=list)
    bad: list[Bad] = field(default_factory=list)


@functools.cache
def records() -> dict[str, Record]:
    """The records by name: "Convolution", or "Convolution+Relu" for a fusion."""
    found: dict[str, Record] = {}
    for module in pkgutil.iter_modules(__path__):
        for case in getattr(importlib.import_module(f"{__name__}.{module.name}"), "CASES", ()):
            record = found.setdefault(label(case.op), Record())
            if isinstance(case, Bad):
                record.bad.append(case)
            else:
                record.cases.append(case)
    return found


def select(only: Only = None) -> list[Case]:
    """Cases by op class, record, id or wildcard: ``ops.GRU``, "GRU", "GRU/lengths", "GRU*", or a list."""
    if isinstance(only, Case):
        return [only]
    if only is not None and not isinstance(only, str | type):
        return list(dict.fromkeys(case for part in only for case in select(part)))
    pattern = only.__name__ if isinstance(only, type) else only or "*"
    chosen = [
        case
        for name, record in records().items()
        for case in record.cases
        if fnmatchcase(name, pattern) or fnmatchcase(case.id, pattern)
    ]
    if not chosen:
        raise ValueError(f"no case matches {pattern!r}; the records are {', '.join(sorted(records()))}")
    return chosen
