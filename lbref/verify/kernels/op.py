"""One kernel against one reference, on the user's own inputs. Either may be a PyTorch or JAX callable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...ops import Op
from ...ops.base import require
from ...ops.calls import Adopted, prepare
from ..cases import label
from ..foreign import callables
from ..foreign.arguments import Arguments
from ..foreign.forms import LAYOUTS
from ..foreign.kernel import Call
from ..foreign.library import library_name
from ..foreign.op import REFERENCE, Foreign
from ..functions import Functions, library_of, to_numpy
from ..report import float32
from ..report.checks import INCONCLUSIVE, UNSUPPORTED, Check, Report
from .awkward import Varying
from .conformance import DTYPES, Contender, about
from .expected import LOOSE, Expected, generator, is_real
from .tolerance import HALVES


@dataclass
class Comparison:
    """The arguments of ``compare``. ``options`` are the backend's, or keywords for two callables."""

    reference: Any
    inputs: Sequence[Any]
    backend: Any
    kernel: Any
    dtype: str | None
    training: bool
    seed: int
    wrt: Sequence[str] | None
    options: dict[str, Any]
    #: The parameters that only one of two callables has.
    _unshared: Sequence[str] = ()

    def run(
        self, explained: bool, vary: str | Mapping[str, str] | None = None, strides: bool | None = None
    ) -> Report:
        contender, expected = self._pose()
        named = dict(zip(expected.input_names, expected.inputs))
        weights = contender.call.arguments.weights if contender.call else []
        varying = None if vary is None else Varying(vary, named, weights)
        require(
            contender.call or not strides, "strides=True goes with kernel= a function, and not with a backend"
        )
        title = f"compare {expected.op.name if isinstance(expected.op, Foreign) else label(expected.op)}"
        report = contender.judge(title, expected)
        may_narrow = not self.dtype and expected.dtype == "float64"
        forward = []
        if report.checks[0].verdict == UNSUPPORTED and expected.training and contender.call:
            inference = expected.on(expected.inputs, training=False)
            forward = [check for check in contender.judge("", inference) if check.verdict != UNSUPPORTED]
            report.checks, expected = forward + report.checks, inference if forward else expected
        if report.verdict == UNSUPPORTED and may_narrow and not forward:
            again = replace(self, dtype="float32").run(explained, vary, strides)
            if again.verdict != UNSUPPORTED:
                again.method += "; there is no float64 kernel, so the inputs were rounded"
                return again
        if report.failures and explained:
            contender.explain(report, expected)
            if may_narrow and contender.call:
                self._try_float32(report, contender, expected)
        if report.passed and varying:
            _other_sizes(report, contender, expected, varying, explained)
        if report.passed and contender.call and (varying if strides is None else strides):
            _other_layouts(report, contender, expected)
        if isinstance(expected.op, Foreign) or expected.storage:
            self._disclose(report, expected)
        report.about = about(contender.backend)
        return report

    def _pose(self) -> tuple[Contender, Expected]:
        require(
            self.dtype in (None, *DTYPES, *HALVES),
            f"dtype must be one of {DTYPES + HALVES}, got {self.dtype}",
        )
        code = self.reference
        if callables.is_lone_callable(code) or isinstance(code, tuple | list | Functions):
            return self._pose_callables()
        op = code if isinstance(code, Op) else Adopted(code)
        inputs = prepare(op, [to_numpy(x) for x in self.inputs])
        names = op.input_names(len(inputs))
        given = dict(enumerate(self.inputs))
        # An input keeps its library, strides and half precision, unless the op made floats of integers.
        arguments = Arguments.of_op(
            names,
            [
                given[i] if library_name(given.get(i)) and is_real(x) == is_real(to_numpy(given[i])) else x
                for i, x in enumerate(inputs)
            ],
        )
        halved = any(arguments.forms[name].dtype in HALVES for name in arguments.reals)
        if self.dtype or not halved:
            arguments.cast(self.dtype or next((x.dtype.name for x in inputs if is_real(x)), "float64"))
        arguments.variables = arguments.reals
        arguments.choose(self.wrt)
        expected = self._expected(op, inputs, arguments)
        is_function = callables.is_lone_callable(self.kernel) or not isinstance(self.kernel, type | None)
        in_cupy = any(hasattr(x, "__cuda_array_interface__") and not library_name(x) for x in self.inputs)
        call = Call(arguments, {}, self.seed) if is_function and not in_cupy and not self.backend else None
        require(
            call or not expected.storage, f"a backend's kernels take one of {DTYPES}, got {expected.storage}"
        )
        return Contender(self.backend, self.kernel, library_of(self.inputs), call, **self.options), expected

    def _pose_callables(self) -> tuple[Contender, Expected]:
        if self.kernel is None or self.backend is not None:
            raise TypeError(
                f"{callables.title(self.reference)} is compared with a kernel=, and not with a backend"
            )
        names = callables.parameter_names(self.reference, len(self.inputs))
        arguments = Arguments.of(dict(zip(names, self.inputs)), self.options)
        given = [arguments.positional, arguments.keywords]
        # The kernel's come first, since it is their dtypes that count.
        theirs, ours = (
            arguments.adopt(callables.captured([f, *given])) for f in (self.kernel, self.reference)
        )
        require(arguments.arrays, "compare needs at least one tensor or array")
        arguments.choose(self.wrt)
        lone = {*theirs.values()} ^ {*ours.values()}
        self._unshared = [k for k in arguments.weights if k in lone and k in arguments.variables]
        arguments.variables = [name for name in arguments.variables if name not in self._unshared]
        if self.dtype:
            arguments.cast(self.dtype)
        op = Foreign(self.reference, arguments, ours, REFERENCE, self.seed)
        op.wanted = arguments.variables if self.training else ()
        contender = Contender(None, self.kernel, None, Call(arguments, theirs, self.seed))
        return contender, self._expected(op, list(arguments.arrays.values()), arguments)

    def _expected(self, op: Op, inputs: Sequence[Any], arguments: Arguments) -> Expected:
        formats = {name: arguments.forms[name].dtype for name in arguments.reals}
        constants = [name for name in formats if name not in arguments.variables]
        return Expected(op, inputs, self.training, self.seed, formats, constants)

    def _try_float32(self, report: Report, contender: Contender, expected: Expected) -> None:
        def passes(kernel: Any) -> bool:
            return replace(self, kernel=kernel, dtype="float32").run(False).passed

        def outputs(inputs: list[Any]) -> Any:
            kernel: Any = contender.plan(expected.problem())
            return kernel.subject.forward(inputs)[0]

        float32.add_hint(report, self.kernel, expected.inputs, outputs, passes)

    def _disclose(self, report: Report, expected: Expected) -> None:
        """Say what was not checked, or not as it was written."""
        for check in report:
            check.verdict = INCONCLUSIVE if check.note == LOOSE and not check.way else check.verdict
        if not isinstance(op := expected.op, Foreign):
            return
        if self.training and expected.training:
            note = "only one side has this parameter: pass it as an argument, or name the others in wrt="
            report.checks += [Check(f"d{name}", UNSUPPORTED, note=note) for name in self._unshared]
        if self.training and op.wanted and len(op.detached) == len(op.output_names):
            report.notes += [
                f"Only the forward pass was checked: the reference, {op.name}, has no backward pass."
            ]
        report.notes += op.remarks()
        if op.library and op.library.random and report.failures:
            report.notes += ["If the two use their random numbers in different ways, make the mask an input."]


def _other_sizes(
    report: Report, contender: Contender, base: Expected, varying: Varying, explained: bool
) -> None:
    """Each axis in turn, up to the first size that does not pass."""
    rng = generator(base.seed + 1)
    untried: dict[str, list[str]] = {}
    for letter, sizes in varying:
        judged = 0
        for size in sizes:
            way = f"{letter}={size}"
            try:
                expected = base.on(varying.resized(letter, size, base.variables, rng))
                if any(
                    np.isnan(y).any() and not np.isnan(z).any()
                    for y, z in zip(expected.outputs, base.outputs)
                ):
                    raise ValueError("NaN")
            except Exception as error:
                reason = str(error).partition("\n")[0][:80]
                untried.setdefault("the reference refuses them", [reason]).append(way)
                continue
            own = contender.judge("", expected, thorough=False)
            if own.passed and all(check.note == LOOSE for check in own):
                untried.setdefault("zeros would pass", [""]).append(way)
                continue
            if own.failures and explained and not report.reproducer:
                contender.explain(own, expected)
                report.inputs, report.reproducer = own.inputs, own.reproducer
            report.checks += _labelled(own, way)
            judged += 1
            if not own.passed:
                break
        if not judged:
            report.checks += [Check(f"[{letter}]", UNSUPPORTED, note="no other size could be tried")]
    for why, (example, *ways) in untried.items():
        report.notes += [f"Not judged, since {why}: {', '.join(ways)}" + f" ({example})" * bool(example)]


def _other_layouts(report: Report, contender: Contender, expected: Expected) -> None:
    """All tensors in each layout, and the upstream gradients too."""
    assert contender.call
    arguments = contender.call.arguments
    if arguments.library == "jax":
        report.notes += ["Strides were not varied: JAX's arrays have none."]
        return
    ranks = {k: x.ndim for k, x in arguments.arrays.items() if k not in arguments.weights}
    seen = [{name: replace(arguments.forms[name], layout=()).arranged("", n) for name, n in ranks.items()}]
    for how in LAYOUTS:
        forms = {name: arguments.forms[name].arranged(how, n) for name, n in ranks.items()}
        if forms not in seen:
            seen.append(forms)
            call = replace(
                contender.call, arguments=replace(arguments, forms=arguments.forms | forms), layout=how
            )
            own = Contender(None, contender.kernel, None, call).judge("", expected, thorough=False)
            for check in own.failures:
                check.hint = "it passes on the tensors as given, so it assumes their strides, or dy's"
            report.checks += _labelled(own, how)
            if not own.passed:
                break


def _labelled(report: Report, way: str) -> list[Check]:
    for check in report:
        check.name, check.way = f"{check.name} [{way}]", way
        if check.passed:
            check.forget_arrays()
    return report.checks
