"""A user's code as a kernel, so that it can be compared like one, and run inside a model."""

from functools import partial
from typing import Any

import numpy as np

from ...backend import Backend, Buffers, Call, Kernel, Problem, Unsupported, get_backend
from ...backend.base import Planner
from ...ops import Op
from ..functions import Subject, library_of, to_numpy

FORWARD_ONLY = "to check only the forward pass, give compare training=False"


class UserKernel(Kernel):
    """Calls the code on row-major buffers, and copies what it returns."""

    def __init__(self, problem: Problem, backend: Backend, code: Any, asarray: Any = None) -> None:
        super().__init__(problem, backend)
        self.subject = Subject(code, problem.definition, asarray)
        self.subject.require_takes(problem.inputs)
        if problem.training and not self.subject.has_backward:
            raise Unsupported(f"{self.subject.name} has no backward pass: {FORWARD_ONLY}")
        self.name = self.subject.name
        self.inputs = [spec and spec.ordered() for spec in self.inputs]
        self.outputs = [spec.ordered() for spec in self.outputs]
        self.error_bound = getattr(
            self.subject.code.forward, "error_bound", getattr(code, "error_bound", 0.0)
        )
        self.precision = getattr(self.subject.code.forward, "precision", getattr(code, "precision", None))

    @property
    def label(self) -> str:
        return f"user:{self.name}"

    def forward(self, buffers: Buffers) -> list[Call]:
        def run() -> None:
            buffers.notes["lent"] = lent = self._lend(buffers.inputs)
            outputs, buffers.notes["saved"] = self.subject.forward(lent)
            if len(outputs) != len(self.outputs):
                raise ValueError(f"{self.name} must return {len(self.outputs)} outputs, got {len(outputs)}")
            for i, (buffer, y) in enumerate(zip(buffers.outputs, outputs)):
                self._store(buffer, y, f"output {i}")
            self._watch("forward", self.op.input_names(len(lent)), lent, buffers.inputs)

        return [run]

    def backward(self, buffers: Buffers) -> list[Call]:
        names = self.op.input_names(len(self.inputs))
        dys = [
            self.backend.empty(spec) if dy is None else dy for spec, dy in zip(self.outputs, buffers.doutputs)
        ]
        unseeded = [dy for dy, given in zip(dys, buffers.doutputs) if given is None]

        def run() -> None:
            lent = self._lend(dys)
            gradients = self.subject.backward(buffers.notes.pop("saved"), lent, len(names))
            for name, buffer, dx in zip(names, buffers.dinputs, gradients):
                if buffer is not None:
                    self._store(buffer, dx, f"the gradient of {name}")
            self._watch("backward", names, buffers.notes.pop("lent"), buffers.inputs)
            self._watch("backward", ["dy"] * len(dys), lent, dys)

        return [*[call for dy in unseeded for call in self.backend.fill(dy, 0)], run]

    def _lend(self, buffers: Any) -> list[Any]:
        """The buffers themselves, read-only where the array library has such a thing."""
        lent = [x if x is None else x.view() for x in buffers]
        convert = self.subject.asarray
        for x in lent:
            if isinstance(x, np.ndarray) and not convert:
                x.flags.writeable = False
        return [x if x is None else convert(x) for x in lent] if convert else lent

    def _watch(self, phase: str, names: Any, lent: Any, buffers: Any) -> None:
        """Only a check can afford to look for writes."""

    def _store(self, buffer: Any, value: Any, what: str) -> None:
        if value is None or tuple(np.shape(value)) != buffer.shape:
            got = None if value is None else tuple(np.shape(value))
            raise ValueError(f"{self.name}: {what} must have shape {buffer.shape}, got {got}")
        if type(value) is type(buffer):
            buffer[...] = value
        else:
            self.backend.upload(buffer, to_numpy(value))


class WatchedKernel(UserKernel):
    """The same for a check: the code gets copies, and a write to one is a finding rather than a crash."""

    def _lend(self, buffers: Any) -> list[Any]:
        self.subject.asarray = self.subject.asarray or library_of(buffers)
        return self.subject.lend([to_numpy(x) for x in buffers])

    def _watch(self, phase: str, names: Any, lent: Any, buffers: Any) -> None:
        self.subject.watch(phase, names, lent, buffers)


def planner(code: Any, kind: type[UserKernel], asarray: Any = None) -> Planner:
    if isinstance(code, type) and issubclass(code, Kernel):
        return code
    Subject(code)  # refuses what is neither an op nor functions, now rather than at the first use
    return partial(kind, code=code, asarray=asarray)


def register_twin(op: type[Op], twin: Any, backend: str | Backend = "auto") -> None:
    """Have ``backend`` run ``twin`` in place of every op of the class ``op``, in models compiled from now on.

    ``twin`` is a pair ``(forward, backward)`` of plain functions (see ``Functions``), an object with an op's
    two methods, or a ``Kernel`` class. It is given the backend's own arrays, so CuPy's on "cudnn".
    """
    if not (isinstance(op, type) and issubclass(op, Op)):
        raise TypeError(f"register_twin takes the class of an op, got {op!r}")
    get_backend(backend).twins.of(op, priority=1000)(planner(twin, UserKernel))
