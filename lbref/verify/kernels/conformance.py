"""Kernels against the reference: one problem, or a backend on every case."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...backend import Backend, Reference, get_backend
from ...ops.base import as_tuple, require
from ...ops.calls import prepare
from ...viz.progress import progress_bar
from ..cases import Case, Only, label, select
from ..foreign.callables import is_lone_callable
from ..foreign.kernel import Call, ForeignKernel
from ..report import explain, hints, reproducer
from ..report.checks import Report, Table
from .expected import Expected, widen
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

    def __init__(
        self, backend: Any, kernel: Any = None, asarray: Any = None, call: Call | None = None, **options: Any
    ) -> None:
        """``call`` gives a kernel tensors like the user's. Without it, it gets row-major arrays."""
        self.backend = get_backend(backend or ("auto" if kernel is None else "reference"), **options)
        self.kernel, self.asarray, self.call, self.options = kernel, kernel and asarray, call, options
        self.named = None if backend is None and kernel is not None else self.backend.name
        self.is_reference = is_reference(backend)
        self.plan = self.backend.plan
        if call or (is_lone_callable(kernel) and not asarray and self.backend.device == "cpu"):
            self.plan = lambda problem: ForeignKernel(problem, self.backend, kernel, self.call)
        elif kernel is not None:
            make = planner(kernel, WatchedKernel, asarray)
            self.plan = lambda problem: make(problem, self.backend)

    def judge(self, title: str, expected: Expected, thorough: bool = True) -> Report:
        """Unless ``thorough``, the kernel runs only once."""
        report, problem, kernel = Report(title), expected.problem(), None
        try:
            kernel = self.plan(problem)
            report.method = str(expected.model(kernel))
            report.checks = (
                exercise(kernel, expected, self.plan) if thorough else Trial(kernel, expected).checks()
            )
        except Exception as error:
            report.checks = [crashed("kernel", error)]
        else:
            report.checks += [] if self.is_reference else fallback(kernel)
        report.kernel = kernel.label if kernel else ""
        return report

    def explain(self, report: Report, expected: Expected) -> None:
        """Experiment with a kernel that failed: hints, the smallest failing shapes and a reproducer."""
        op, names, arguments = expected.op, expected.input_names, self.call and self.call.arguments

        def results(inputs: list[Any], dy: Any = None) -> dict[str, Any]:
            own = expected if inputs is expected.inputs else expected.on(inputs)
            trial = Trial(self.plan(own.problem()), own)
            if dy is not None:
                trial.dys = [dy, *[other if other is None else 0 * other for other in trial.dys[1:]]]
            return trial.run()

        def truth(inputs: list[Any]) -> Any:
            return as_tuple(op.compute(*map(widen, inputs))[0])[0]

        def run(inputs: list[Any]) -> Report:
            return self.judge("", expected.on(inputs), thorough="[" in report.failures[0].name)

        with np.errstate(all="ignore"):
            suspect = explain.Suspect(names, expected.inputs, expected.dys[0], truth, results, run)
            suspect.add_hints(report, expected.model().eps)
            smallest = suspect.shrink(report.failures[0], arguments.weights if arguments else ())
        keywords = {
            "kernel": self.kernel,
            "backend": self.named,
            "training": expected.training,
            "seed": expected.seed,
        }
        keywords |= {"wrt": expected.variables if expected.constants and expected.training else None}
        keywords = {key: value for key, value in keywords.items() if value is not None} | self.options
        reproducer.attach(report, names, smallest, arguments or self.asarray, "compare", op, **keywords)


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
        contender.explain(row, expected)
    table.about = about(plain.backend)
    return table


def _problems(case: Case, dtypes: Sequence[str]) -> Iterator[tuple[str, Expected]]:
    for dtype in dtypes:
        inputs = prepare(case.op, case.draw(dtype))
        if case.training and (expected := Expected(case.op, inputs)).training:
            yield f"{case.id} {dtype} training", expected
        yield f"{case.id} {dtype} inference", Expected(case.op, inputs, training=False)
