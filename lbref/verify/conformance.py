"""Kernels against the reference: one op on given inputs, or a backend on every case."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..backend import Backend, Reference, ReferenceKernel, get_backend
from ..ops import Op
from ..ops.base import prepare
from .cases import Only, label, select
from .expected import Expected
from .report import UNSUPPORTED, Check, Report, Table
from .tolerance import ErrorModel
from .trials import Trial, crashed, exercise


def judge(
    title: str, expected: Expected, backend: Backend, kernel: Any = None, thorough: bool = False
) -> Report:
    report = Report(title)
    plan = backend.plan if kernel is None else lambda problem: kernel(problem, backend)
    problem = expected.problem()
    try:
        planned = plan(problem)
        report.kernel, report.method = planned.label, str(ErrorModel.of(expected.dtype, expected.op, planned))
        report.checks = exercise(planned, expected, plan) if thorough else Trial(planned, expected).checks()
    except Exception as error:
        report.checks = [crashed("kernel", error)]
        return report
    if type(planned) is ReferenceKernel and not isinstance(backend, Reference):
        note = f"{backend.name} handed this to the reference, so none of its own code ran"
        report.checks.append(Check("kernel", UNSUPPORTED, note=note))
    return report


def compare(
    op: Op, *inputs: Any, backend: Any = None, kernel: Any = None, training: bool = True, seed: int = 0
) -> Report:
    expected = Expected(op, prepare(op, inputs), training, seed)
    return judge(label(op), expected, get_backend(backend or ("reference" if kernel else "auto")), kernel)


def conformance(backend: Any, only: Only, dtypes: Sequence[str], options: dict[str, Any]) -> Iterator[Report]:
    plain = get_backend(backend, **options)
    for case in select(only):
        try:
            chosen = get_backend(backend, **options | case.options) if case.options else plain
        except TypeError:
            continue  # the case is about an option that this backend does not have
        for dtype in dtypes:
            inputs = prepare(case.op, case.draw(dtype))
            for mode in ["training", "inference"][not case.training :]:
                expected = Expected(case.op, inputs, mode == "training")
                if expected.training or mode == "inference":
                    yield judge(f"{case.id} {dtype} {mode}", expected, chosen, thorough=True)


def verify(
    backend: Any = "auto", only: Only = None, dtypes: Sequence[str] = ("float32", "float64"), **options: Any
) -> Table:
    return Table(str(backend), list(conformance(backend, only, dtypes, options)))
