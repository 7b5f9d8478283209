"""Kernels against the reference: one op on given inputs, or a backend on every case."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...backend import Backend, Reference, get_backend
from ...ops import Op
from ...ops.base import as_tuple, require
from ...ops.calls import prepare
from ...viz.progress import progress_bar
from ..cases import Case, Only, label, select
from ..functions import library_of, to_numpy
from ..report import explain, hints, reproducer
from ..report.checks import UNSUPPORTED, Report, Table
from .expected import Expected, is_real, widen
from .tolerance import ErrorModel
from .trials import Trial, crashed, exercise, fallback
from .twins import WatchedKernel, planner

DTYPES = ("float32", "float64")


def about(backend: Backend) -> dict[str, str]:
    return {"backend": backend.name, "device": backend.device} | backend.about()


def is_reference(backend: Any) -> bool:
    """Asked for by name, the reference is a contender like any other: float32 against float64."""
    return backend == "reference" or isinstance(backend, Reference)


class Contender:
    """What is on trial: the kernels of a backend, or one of the user's that works in its memory."""

    def __init__(self, backend: Any, kernel: Any = None, asarray: Any = None, **options: Any) -> None:
        self.backend = get_backend(backend or ("auto" if kernel is None else "reference"), **options)
        self.kernel, self.asarray, self.options = kernel, kernel and asarray, options
        self.named = None if backend is None and kernel is not None else self.backend.name
        self.plan = self.backend.plan
        if kernel is not None:
            make = planner(kernel, WatchedKernel, asarray)
            self.plan = lambda problem: make(problem, self.backend)
        self.is_reference = is_reference(backend)

    def judge(self, title: str, expected: Expected) -> Report:
        report, problem = Report(title), expected.problem()
        try:
            kernel = self.plan(problem)
            report.kernel, report.method = (
                kernel.label,
                str(ErrorModel.of(expected.dtype, expected.op, kernel)),
            )
            report.checks = exercise(kernel, expected, self.plan)
        except Exception as error:
            report.checks = [crashed("kernel", error)]
        else:
            report.checks += [] if self.is_reference else fallback(kernel)
        return report

    def explain(self, report: Report, expected: Expected, seed: int) -> None:
        """Experiment with a kernel that failed: hints, the smallest failing shapes and a reproducer."""
        op, training = expected.op, expected.training

        def results(inputs: list[Any]) -> dict[str, Any]:
            own = Expected(op, inputs, training, seed)
            return Trial(self.plan(own.problem()), own).run()

        def truth(inputs: list[Any]) -> Any:
            return as_tuple(op.compute(*map(widen, inputs))[0])[0]

        def run(inputs: list[Any]) -> Report:
            return self.judge("", Expected(op, prepare(op, inputs), training, seed))

        with np.errstate(all="ignore"):
            explain.add_hints(report, expected.input_names, expected.inputs, expected.dys[0], truth, results)
            smallest = explain.shrink(expected.inputs, report.failures[0], run)
        keywords = {"kernel": self.kernel, "backend": self.named, "training": training, "seed": seed}
        keywords = {key: value for key, value in keywords.items() if value is not None} | self.options
        reproducer.attach(report, expected.input_names, smallest, self.asarray, "compare", op, **keywords)


def in_dtype(op: Op, inputs: Sequence[Any], dtype: Any) -> list[Any]:
    return prepare(op, [x.astype(dtype) if is_real(x) else x for x in inputs])


def compare_op(
    op: Op,
    inputs: Sequence[Any],
    backend: Any,
    kernel: Any,
    dtype: Any,
    training: bool,
    seed: int,
    explained: bool,
    **options: Any,
) -> Report:
    contender = Contender(backend, kernel, library_of(inputs), **options)
    inputs = prepare(op, [to_numpy(x) for x in inputs])
    expected = Expected(op, in_dtype(op, inputs, dtype) if dtype else inputs, training, seed)
    require(expected.dtype.name in DTYPES, f"dtype must be one of {DTYPES}, got {expected.dtype}")
    report = contender.judge(f"compare {label(op)}", expected)
    if report.verdict == UNSUPPORTED and not dtype and expected.dtype == "float64":
        narrow = Expected(op, in_dtype(op, inputs, "float32"), training, seed)
        if (again := contender.judge(report.title, narrow)).verdict != UNSUPPORTED:
            report, expected = again, narrow
            report.method += "; there is no float64 kernel, so the inputs were rounded"
    if report.failures and explained:
        contender.explain(report, expected, seed)
    report.about = about(contender.backend)
    return report


def verify(
    backend: str | Backend | None = None,
    only: Only = None,
    dtypes: Sequence[str] = DTYPES,
    *,
    kernel: Any = None,
    progress: bool = False,
    **options: Any,
) -> Table:
    """Hold a backend, or one ``kernel`` of your own, to the float64 reference on the cases ``only`` selects.

    There is one row for each case, dtype and mode. ``options`` are the backend's.
    """
    dtypes = as_tuple(dtypes)
    require(set(dtypes) <= set(DTYPES), f"dtypes must be among {DTYPES}, got {dtypes}")
    require(kernel is None or only is not None, "only= must say which op the kernel is a twin of")
    plain = Contender(backend, kernel, **options)
    table = Table(f"verify {plain.backend.name if kernel is None else reproducer.spelled(kernel)}", [])
    smallest: dict[str, tuple[int, Contender, Report, Expected]] = {}
    for case in progress_bar(select(only), desc="cases", leave=False, disable=not progress):
        try:
            contender = Contender(backend, kernel, **options | case.options) if case.options else plain
        except TypeError:
            continue  # the case is about an option that this backend does not have
        for title, expected in _problems(case, dtypes):
            table.rows.append(row := contender.judge(title, expected))
            for check in row.checks:
                if check.passed:
                    check.forget_arrays()
                else:
                    check.hint = check.hint or hints.pattern(check)
            if not row.failures:
                continue
            if kernel is None:
                row.reproducer = f"lb.verify.verify({plain.backend.name!r}, {case.id!r})"
            # A case that is tiny hides patterns, so prefer one with some entries to spare.
            size = abs(sum(x.size for x in expected.inputs if x is not None) - 300)
            if kernel is not None and size < smallest.get(label(case.op), (size + 1,))[0]:
                smallest[label(case.op)] = size, contender, row, expected
    for _, contender, row, expected in smallest.values():
        contender.explain(row, expected, 0)
    table.about = about(plain.backend)
    return table


def _problems(case: Case, dtypes: Sequence[str]) -> Iterator[tuple[str, Expected]]:
    for dtype in dtypes:
        inputs = prepare(case.op, case.draw(dtype))
        if case.training and (expected := Expected(case.op, inputs)).training:
            yield f"{case.id} {dtype} training", expected
        yield f"{case.id} {dtype} inference", Expected(case.op, inputs, training=False)
