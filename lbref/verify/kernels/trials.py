"""Running one kernel in each of the ways that a schedule may run it."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...backend import Backend, Binding, Kernel, Problem, ReferenceKernel
from ...backend.direct import partial_views
from ...ops import Array
from ..foreign.kernel import ForeignKernel
from ..report import hints
from ..report.checks import FAIL, UNSUPPORTED, Check
from .expected import Expected, is_real
from .tolerance import largest
from .twins import UserKernel

Plan = Callable[[Problem], Kernel]


def crashed(name: str, error: Exception) -> Check:
    """An exception is one more finding, so that the cases after it still run."""
    if isinstance(error, NotImplementedError):
        return Check(name, UNSUPPORTED, note=str(error) or "not implemented")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(frame.filename).name}:{frame.lineno}"
    return Check(name, FAIL, note=f"raised {type(error).__name__} at {where}: {error}")


def fallback(kernel: Kernel) -> list[Check]:
    """The reference agrees with itself, which proves nothing about the backend that handed the work to it."""
    if type(kernel) is not ReferenceKernel:
        return []
    why = (
        "a tensor is empty, so the reference ran"
        if kernel.name == "empty"
        else "the reference ran in its place"
    )
    return [Check("kernel", UNSUPPORTED, note=f"{why}, which is no pass")]


def overwritten(writes: Iterable[tuple[str, str]]) -> list[Check]:
    hint = (
        "overwritten input: an in-place operator such as *=, or an out= argument? If it is meant, pass a copy"
    )
    return [Check(name, FAIL, note=f"{phase} wrote to it", hint=hint) for phase, name in sorted(writes)]


def identical(a: Any, b: Any) -> bool:
    return a is b or np.array_equal(a, b, equal_nan=True)


class Trial:
    """One kernel, bound to buffers, against what is expected of it."""

    def __init__(self, kernel: Kernel, expected: Expected, **how: bool) -> None:
        self.kernel, self.expected = kernel, expected
        self.model = expected.model(kernel)
        self.dys = expected.seeds(kernel.problem, self.model)
        self.binding = Binding(kernel, expected.inputs, **how)
        self.writes: set[tuple[str, str]] = set()
        if isinstance(kernel, UserKernel):
            self.writes = kernel.subject.overwritten

    def run(self, onto: dict[int, Array] | None = None) -> dict[str, Array]:
        """Forward and backward, watching the buffers that the kernel may only read."""
        binding, names = self.binding, self.expected.input_names
        outputs = binding.forward()
        results = dict(zip(self.expected.output_names, outputs))
        self._unchanged("forward", names, binding.inputs, binding.values, binding.in_place)
        if self.kernel.problem.training:
            dxs = binding.backward(*self.dys, onto=onto)
            results |= {f"d{name}": dx for name, dx in zip(names, dxs) if dx is not None}
            dnames = [f"d{name}" for name in self.expected.output_names]
            self._unchanged("backward", names, binding.inputs, binding.values, binding.in_place)
            self._unchanged("backward", dnames, binding.doutputs, self.dys, binding.in_place)
            self._unchanged("backward", self.expected.output_names, binding.outputs, outputs, False)
        return results

    def checks(self, accumulate: bool = False, repeat: bool = False) -> list[Check]:
        expected, onto = self.expected, {}
        if accumulate:
            for i in filter(self.kernel.problem.wanted.__getitem__, self.kernel.accumulates):
                exact = expected.results(self.dys)[f"d{expected.input_names[i]}"]
                noise = np.random.default_rng(i).uniform(-1, 1, exact.shape)
                onto[i] = np.asarray(noise * (largest(exact) or 1), expected.dtype)
        results = self.run(onto)
        before = {f"d{expected.input_names[i]}": value for i, value in onto.items()}
        checks = [expected.judge(k, got, self.dys, self.model, before.get(k)) for k, got in results.items()]
        for check in checks:
            if (
                check.name in before
                and not check.passed
                and hints.close(check.got, check.expected - before[check.name])
            ):
                check.hint = f"{hints.OVERWRITE}: it must add to what the buffer holds when asked to"
        if repeat and all(check.passed for check in checks):
            checks += self._repeat(results)
        return checks + overwritten(self.writes)

    def _repeat(self, first: dict[str, Array]) -> list[Check]:
        """Run on other values and then on the first again, which shows anything kept between runs."""
        expected = self.expected
        named = zip(expected.input_names, expected.inputs)
        halved = expected.on(
            [x / 2 if is_real(x) and k not in expected.constants else x for k, x in named], False
        )
        name = halved.output_names[0]
        self.binding.values = halved.inputs
        second = halved.judge(name, self.run()[name], halved.dys, self.model)
        second.name, second.note = f"{name} [second run]", "right the first time: is something cached?"
        self.binding.values = self.expected.inputs
        again = self.run()
        changed = [k for k in first if not identical(first[k], again[k])]
        if isinstance(self.kernel, ForeignKernel) and self.kernel.foreign.has_autograd:
            # On a GPU, a framework's kernels add with atomics, in whatever order.
            changed = [k for k in changed if not expected.judge(k, again[k], self.dys, self.model).passed]
        note = "does not repeat bit for bit: is something kept from the run before, or summed in a race?"
        faults = [Check(f"{k} [repeated]", FAIL, note=note) for k in changed]
        return faults if second.passed else [second, *faults]

    def _unchanged(
        self, phase: str, names: Sequence[str], buffers: Sequence[Any], values: Sequence[Any], but_first: bool
    ) -> None:
        for name, buffer, value in list(zip(names, buffers, values))[but_first:]:
            if buffer is not None and not identical(self.kernel.backend.download(buffer), value):
                self.writes.add(("forward" if ("forward", name) in self.writes else phase, name))


def channels_last(problem: Problem, backend: Backend) -> Problem:
    """The problem as it comes in the middle of a model, with weights in the backend's own order."""
    inputs = []
    for i, spec in enumerate(problem.inputs):
        order = spec and backend.weight_order(problem.op, i, spec.shape)
        inputs.append(spec and (spec.ordered(order) if order else spec.channels_last()))
    return replace(problem, inputs=tuple(inputs))


def variants(expected: Expected, whole: Problem, backend: Backend) -> Iterator[tuple[str, Problem]]:
    """The other problems that a schedule may pose for the same op and shapes."""
    inside = channels_last(whole, backend)
    if inside != whole:
        yield "channels last", inside
        mixed = replace(whole, inputs=inside.inputs[:1] + whole.inputs[1:])
        if mixed not in (whole, inside):
            yield "mixed layouts", mixed
    wanted = [i for i, flag in enumerate(whole.wanted) if flag]
    seeded = [i for i, flag in enumerate(whole.seeded) if flag]
    for i in wanted if len(wanted) > 1 else ():
        yield f"only d{expected.input_names[i]}", replace(inside, wanted=_only(i, whole.wanted))
    if len(wanted) > 2 and whole.wanted[0]:
        yield f"no d{expected.input_names[0]}", replace(inside, wanted=(False, *whole.wanted[1:]))
    for i in seeded if len(seeded) > 1 else ():
        yield f"from {expected.output_names[i]} alone", replace(inside, seeded=_only(i, whole.seeded))


def _only(position: int, flags: Sequence[bool]) -> tuple[bool, ...]:
    return tuple(i == position for i in range(len(flags)))


def exercise(kernel: Kernel, expected: Expected, plan: Plan) -> list[Check]:
    """The plain run's checks and, if those pass, the checks of every other way to run the kernel."""
    checks = Trial(kernel, expected).checks(repeat=True)
    if not all(check.passed for check in checks):
        return checks  # the variants would only say the same again

    def attempt(label: str, problem: Problem, accumulate: bool = False, **how: bool) -> None:
        try:
            own = kernel if problem is kernel.problem else plan(problem)
            if how.get("as_views") and not any(partial_views(own)):
                return
            found = Trial(own, expected, **how).checks(accumulate)
            found += fallback(own) if type(own) is not type(kernel) else []
            checks.extend(replace(c, name=f"{c.name} [{label}]", kernel=own.label, way=label) for c in found)
        except Exception as error:
            checks.append(crashed(f"[{label}]", error))

    ways = variants(expected, kernel.problem, kernel.backend)
    if isinstance(
        kernel, UserKernel
    ):  # it gets copies, and only autograd tells it which gradients are wanted
        asks = (
            isinstance(kernel, ForeignKernel) and kernel.foreign.has_autograd and not kernel.foreign.by_hand
        )
        ways = islice((way for way in ways if way[0].startswith("only ")), 6 * asks)
    for label, problem in ways:
        attempt(label, problem)
    if kernel.problem.training and kernel.accumulates:
        attempt("accumulating", kernel.problem, accumulate=True)
    if kernel.in_place:
        attempt("in place", kernel.problem, in_place=True)
    if type(kernel).reads_view is not Kernel.reads_view:
        attempt("on views", channels_last(kernel.problem, kernel.backend), accumulate=True, as_views=True)
    return checks
