"""The cases, for tests that live elsewhere: as pytest parameters, and as files for C and CUDA authors."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..ops.calls import prepare
from .cases import Only, label, select
from .kernels.expected import Expected


def pytest_cases(only: Only = None) -> list[Any]:
    """For ``@pytest.mark.parametrize("case", pytest_cases(ops.Relu))``."""
    import pytest

    return [pytest.param(case, id=case.id) for case in select(only) if not case.options]


def export_vectors(folder: str | Path, only: Only = None, dtype: str = "float32") -> list[Path]:
    """Write each case to ``folder/<op>/<case>.npz``, with every array row-major.

    ``input.<name>`` and ``upstream.<output>`` are in ``dtype``. ``expected.<name>`` is the float64 result,
    and ``bound.<name>`` the largest error allowed in any of its entries. ``op`` is the settings, as JSON.
    """
    paths = []
    for case in select(only):
        if case.options:
            continue
        expected = Expected(case.op, prepare(case.op, case.draw(dtype)), case.training)
        model = expected.model()
        dys = expected.seeds(expected.problem(), model)
        arrays: dict[str, Any] = {"op": json.dumps(case.op, default=_settings)}
        arrays |= {f"input.{k}": x for k, x in zip(expected.input_names, expected.inputs) if x is not None}
        arrays |= {
            f"upstream.{k}": dy.astype(dtype) for k, dy in zip(expected.output_names, dys) if dy is not None
        }
        for name, value in expected.results(dys).items():
            arrays |= {f"expected.{name}": value, f"bound.{name}": expected.bound(name, dys, model)}
        path = Path(folder, label(case.op), re.sub(r"\W+", "_", case.name) + ".npz")
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, allow_pickle=False, **{k: np.array(x, order="C") for k, x in arrays.items()})
        paths.append(path)
    return paths


def _settings(op: Any) -> Any:
    if isinstance(op, np.ndarray):
        return op.tolist()
    return {"op": type(op).__name__} | {
        field.name: getattr(op, field.name) for field in dataclasses.fields(op)
    }
