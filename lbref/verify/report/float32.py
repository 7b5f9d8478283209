"""Recognising code that works only in float32, when it has been given float64.

Simply trying float32 is not safe: C that does expect float64 would write past the end of its arrays. So
unless the code refuses float64, or is known to take float32, it goes on getting arrays of the same size.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...ops.base import as_tuple
from ..foreign.library import library_name
from ..foreign.trees import mapped
from ..functions import Functions
from ..kernels.expected import is_real
from .checks import Report

HINT = 'it works in float32, and was given float64: if that is all it takes, pass dtype="float32"'


def add_hint(
    report: Report,
    code: Any,
    inputs: Sequence[Any],
    outputs: Callable[[list[Any]], Sequence[Any]],
    passes: Callable[[Any], bool],
    gross: bool = True,
    safe: bool = False,
) -> None:
    """``outputs`` runs forward in float64, and ``passes`` checks some code in float32.

    A failure that is not ``gross`` would pass at float32's tolerance in any case, and proves nothing by it.
    """
    with np.errstate(all="ignore"):
        try:
            ys = outputs([np.asarray(np.float64(1 + 1e-10) * x) if is_real(x) else x for x in inputs])
            rounds = all(np.all(y == y.astype("float32")) for y in ys if is_real(y))
        except Exception:
            rounds, safe = False, True
        with contextlib.suppress(Exception):
            if (gross or rounds) and passes(
                code if safe else _between(code, *(CONVERTED if rounds else REINTERPRETED))
            ):
                for check in report:
                    check.hint = check.hint if check.passed else HINT


def _start(x: Any) -> Any:
    """What C finds if it reads a float64 array through a pointer to float."""
    return x.reshape(-1).view("float32")[: x.size].reshape(x.shape)


def _at_start(x: Any) -> Any:
    _start(memory := np.zeros(x.shape))[...] = x
    return memory


#: Two ways to hand over float32 values in a float64 array, and to read the results.
CONVERTED = (lambda x: x.astype("float64"), lambda y: y)
REINTERPRETED = (_at_start, _start)


def _between(code: Any, hide: Callable[[Any], Any], reveal: Callable[[Any], Any]) -> Functions:
    def hidden(path: str, x: Any) -> Any:
        if library_name(x) not in (None, "numpy"):
            raise NotImplementedError("only NumPy's arrays can be disguised")
        return hide(x) if library_name(x) and x.dtype == "float32" else x

    def revealed(path: str, y: Any) -> Any:
        return reveal(y) if library_name(y) and y.dtype == "float64" else y

    def wrapped(function: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            return mapped(revealed, function(*mapped(hidden, arguments), **mapped(hidden, keywords)))

        return function and functools.wraps(function)(call)

    pair = code if isinstance(code, Functions) else Functions(*as_tuple(code))
    return replace(pair, forward=wrapped(pair.forward), backward=wrapped(pair.backward))
