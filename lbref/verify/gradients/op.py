"""The gradient check of one op, or of a user's two functions."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import ops
from ...backend import Backend, Twin
from ...ops import Array, Op
from ...ops.base import require
from ...ops.calls import is_ours, prepare
from ...schedule.compile.trial import contradictions
from ..foreign import callables
from ..foreign.arguments import Arguments
from ..foreign.op import GRADCHECK, Foreign
from ..functions import Subject, library_of, to_numpy
from ..kernels.expected import generator, is_real, upstream, variables
from ..kernels.tolerance import HALVES
from ..kernels.trials import crashed, fallback, overwritten
from ..report import explain, float32, reproducer
from ..report.checks import FAIL, INCONCLUSIVE, PASS, UNSUPPORTED, Check, Report
from .differences import RTOL, Point
from .verdict import Checker, chosen


def held_entries(op: Any, inputs: Sequence[Any]) -> dict[int, Array]:
    """The entries that an op treats as constants on purpose, by the position of their input."""
    if not isinstance(op, ops.Embedding) or op.padding_idx is None:
        return {}
    held = np.zeros(inputs[1].shape, bool)
    held[op.padding_idx] = True
    return {1: held}


def flat(arrays: Sequence[Any]) -> Array:
    return np.concatenate(arrays, axis=None, dtype=np.float64)


class OpFunction:
    """A subject as a function of its floating-point inputs, with one fixed upstream gradient."""

    def __init__(self, subject: Subject, op: Any, inputs: Sequence[Any], dtype: str, seed: int) -> None:
        self.subject, self.op, self.inputs, self.dtype = subject, op, list(inputs), dtype
        self.names = subject.input_names(len(inputs))
        self.rng = generator(seed)
        self.dys: list[Any] = []

    def cast(self, inputs: Sequence[Any]) -> list[Any]:
        return [x.astype(self.dtype, copy=False) if is_real(x) else x for x in inputs]

    def outputs(self, inputs: Sequence[Any]) -> list[Any]:
        subject = self.subject
        if isinstance(self.op, Foreign):
            inputs = self.cast(inputs)  # it makes its own copies
        elif subject.overwritten or subject.asarray or self.dtype != "float64":
            inputs = subject.lend(self.cast(inputs))  # otherwise it has been seen to need no copies
        return [to_numpy(y) for y in subject.forward(inputs)[0]]

    def both_ways(self, inputs: Sequence[Any], dy: Array | None = None) -> tuple[list[Array], dict[str, Any]]:
        """The outputs, and each real input's gradient or None. A ``dy`` is for the first output alone."""
        subject, inputs = self.subject, self.cast(inputs)
        lent = subject.lend(inputs)
        outputs, self.saved = subject.forward(lent)
        ys = [np.array(to_numpy(y)) for y in outputs]  # copied, as native code may reuse its buffers
        subject.watch("forward", self.names, lent, inputs)
        self.dys = self.dys or upstream(self.op, ys, self.rng)
        seeds = self.dys if dy is None else [dy, *[None] * len(ys)]
        dys = self.cast([np.zeros(y.shape) if seed is None else seed for y, seed in zip(ys, seeds)])
        dlent = subject.lend(dys)
        dxs = subject.backward(self.saved, dlent, len(inputs))
        subject.watch("backward", [*self.names, *["dy"] * len(dys)], lent + dlent, inputs + dys)
        return ys, {name: to_numpy(dx) for name, x, dx in zip(self.names, inputs, dxs) if is_real(x)}

    def __call__(self, values: dict[str, Array]) -> Point:
        inputs = [values.get(name, x) for name, x in zip(self.names, self.inputs)]
        ys, self.given = self.both_ways(inputs)
        seeded = [i for i, dy in enumerate(self.dys) if dy is not None]
        if not seeded:
            raise NotImplementedError("no output holds floating-point numbers")

        def evaluate(name: str, x: Array) -> Array:
            outputs = self.outputs([x if own == name else y for own, y in zip(self.names, inputs)])
            return flat([outputs[i] for i in seeded])

        gradients = {
            name: np.array(dx, np.float64) if _fits(dx := self.given[name], x) else np.zeros(x.shape)
            for name, x in values.items()
        }
        dtype = self.dtype if all(ys[i].dtype == np.float64 for i in seeded) else "float32"
        outputs, dy = flat([ys[i] for i in seeded]), flat([self.dys[i] for i in seeded])
        return Point(values, gradients, outputs, dy, evaluate, dtype)


def _fits(gradient: Any, x: Array) -> bool:
    return gradient is not None and gradient.shape == x.shape


def unfit(point: Point, name: str) -> Check | None:
    """Why differences can say nothing about this function, if they cannot."""
    if np.isnan(point.outputs).any():
        return Check("y", FAIL, note="forward gives NaN")
    if not np.allclose(
        point.evaluate(name, point.values[name]), point.outputs, 1e3 * point.eps, 1e3 * point.eps
    ):
        return Check("y", INCONCLUSIVE, note="forward gives another result each time: fix its random numbers")
    return None


def check_op(
    code: Any,
    inputs: Sequence[Any],
    backend: Backend | None,
    wrt: Sequence[str] | None,
    dtype: str,
    explained: bool,
    keywords: dict[str, Any] | None = None,
    **settings: Any,
) -> Report:
    """``keywords`` are for a callable that brings its own autograd, and ``settings`` for the ``Checker``."""
    advice = ": differences drown in half precision, so use compare" if dtype in HALVES else ""
    require(dtype in RTOL, f"dtype must be one of {tuple(RTOL)}, got {dtype!r}{advice}")
    if backend and not isinstance(code, Op):
        raise TypeError("backend= goes with an op or a model, not with plain functions")
    op, chosen_names, kind = code, wrt, None if isinstance(code, ops.CheckedOp) else library_of(inputs)
    if callables.is_lone_callable(code):
        op = _as_op(code, inputs, keywords or {}, wrt, dtype, settings["seed"])
        arrays, chosen_names, kind = list(op.arguments.arrays.values()), list(op.wanted), None
    elif keywords:
        raise TypeError(f"gradcheck got an unexpected keyword argument {next(iter(keywords))!r}")
    else:
        arrays = [to_numpy(x) for x in inputs]

    def posed(own: Sequence[Any]) -> OpFunction:
        subject = Subject(Twin(op, backend), op) if backend else Subject(op, None, kind)
        if isinstance(op, Foreign):
            subject.name, subject.overwritten = op.name, op.overwritten
        return OpFunction(subject, op, _prepared(op, own), dtype, settings["seed"])

    def run(function: OpFunction, located: bool = False) -> Report:
        with np.errstate(all="ignore"):  # a step may leave the domain; the ladder then takes a smaller one
            return _check(function, chosen_names, located, settings["method"], settings["directions"])

    def in_float32(own: Any) -> Report:
        quick = settings | {"method": "directions"}
        return check_op(own, inputs, None, wrt, "float32", False, keywords, **quick)

    may_narrow = dtype == "float64" and explained and not backend and not is_ours(op)
    function = posed(arrays)
    try:
        report = run(function, explained)
    except Exception as error:
        if may_narrow and not function.dys and _works(lambda: in_float32(code)):
            raise TypeError(f"{function.subject.name} raised {error!r}, but {float32.HINT}") from error
        raise
    if isinstance(op, Foreign) and report.verdict != UNSUPPORTED and op.library:
        report.notes = op.remarks()
    if explained and report.failures:
        suspect = explain.Suspect(
            function.names,
            function.inputs,
            function.dys[0] if function.dys else None,
            lambda own: function.outputs(own)[0],
            lambda *own: {f"d{name}": dx for name, dx in function.both_ways(*own)[1].items()},
            lambda own: run(posed(own)),
        )
        with np.errstate(all="ignore"):
            suspect.add_hints(report)
        smallest = suspect.shrink(report.failures[0], op.arguments.weights if isinstance(op, Foreign) else ())
        named = settings | {"wrt": wrt, "dtype": dtype, "backend": backend and backend.name}
        named = {key: value for key, value in named.items() if value is not None}
        reproducer.attach(
            report,
            function.names,
            smallest,
            op.arguments if isinstance(op, Foreign) else kind,
            "gradcheck",
            op,
            **named,
        )
    if may_narrow and report.verdict in (FAIL, INCONCLUSIVE):
        gross = not (report.failures and report.margin > 1e-4)  # an error of 1% or more
        safe = any(str(getattr(x, "dtype", "")) == "torch.float32" for x in inputs)
        float32.add_hint(
            report, code, arrays, function.outputs, lambda own: in_float32(own).passed, gross, safe
        )
    if isinstance(code, Op) and report.passed:
        report.checks += declared_axes(code, function.inputs)
    return report


def _as_op(
    code: Any,
    inputs: Sequence[Any],
    keywords: dict[str, Any],
    wrt: Sequence[str] | None,
    dtype: str,
    seed: int,
) -> Foreign:
    arguments = Arguments.of(dict(zip(callables.parameter_names(code, len(inputs)), inputs)), keywords)
    weights = arguments.adopt(callables.captured([code, arguments.positional, arguments.keywords]))
    arguments.choose(wrt)
    arguments.cast(dtype)
    return Foreign(code, arguments, weights, GRADCHECK, seed)


def _works(attempt: Callable[[], object]) -> bool:
    with contextlib.suppress(Exception):
        attempt()
        return True
    return False


def declared_axes(op: Op, inputs: Sequence[Any], layer: str = "") -> list[Check]:
    """A failure for each split that a user's op allows, and that changes its results."""
    if is_ours(op) or type(op).declare_axes is Op.declare_axes:
        return []
    name = f"{layer}: declared axes" if layer else "declared axes"
    with np.errstate(all="ignore"):
        return [Check(name, FAIL, note=note) for note in contradictions(op, inputs)]


def _prepared(code: Any, inputs: Sequence[Any]) -> list[Any]:
    inputs = prepare(code, inputs) if isinstance(code, Op) and not isinstance(code, Foreign) else inputs
    for x in inputs:
        if x is not None and x.dtype.kind not in "fiub":
            raise TypeError(f"every input must hold real numbers, got {x.dtype}")
    return [x.astype(np.float64, order="C") if is_real(x) else x for x in inputs]


def _check(
    function: OpFunction, wrt: Sequence[str] | None, located: bool, method: str, directions: int
) -> Report:
    op, subject = function.op, function.subject
    name = type(op).__name__ if isinstance(op, Op) and not isinstance(op, Foreign) else subject.name
    report = Report(f"gradcheck {name}", kernel=f"{'reference' if is_ours(op) else 'user'}:{name}")
    values = variables(op, function.names, function.inputs)
    names = chosen(values, wrt)
    if not values or not getattr(op, "differentiable", True) or getattr(op, "precision", None):
        why = "this op has no exact gradient" if values else "no input holds floating-point numbers"
        report.checks = [Check("gradients", UNSUPPORTED, note=why)]
        return report
    try:
        point = function(values)
    except Exception as error:
        if not function.dys and not isinstance(error, NotImplementedError):
            raise  # forward refused the inputs, which says nothing about gradients
        report.checks = [crashed("backward", error)]
        return report
    if isinstance(subject.code, Twin):
        report.kernel, report.checks = function.saved.kernel.label, fallback(function.saved.kernel)
    report.kernel = op.label if isinstance(op, Foreign) else report.kernel
    held = {function.names[i]: mask for i, mask in held_entries(op, function.inputs).items()}
    given = function.given
    checker = Checker(function, point, names, method, directions, function.rng, held)
    report.method = str(checker)
    report.checks += overwritten(subject.overwritten)
    for name in names:
        if given[name] is not None and not _fits(given[name], values[name]):
            note = f"has shape {given[name].shape}, not {values[name].shape}"
            report.checks.append(Check(f"d{name}", FAIL, note=note))
            continue
        check = checker.check(name)
        if not check.passed and (reason := unfit(point, name)):
            report.checks.append(reason)
            break
        if given[name] is None:
            if check.verdict == PASS:
                continue  # the outputs do not depend on it
            check.hint = "backward gives no gradient for it; if none is wanted, name the others in wrt="
        report.checks.append(checker.locate(check, name) if located and not check.passed else check)
    return report
