"""A callable as a kernel."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...backend import Backend, Buffers, Problem, Unsupported
from ..kernels.twins import UserKernel
from .arguments import Arguments
from .callables import innermost
from .op import KERNEL, Foreign


@dataclass(frozen=True)
class Call:
    """What a kernel is called on, which of its modules' weights are replaced, and the layout of dy."""

    arguments: Arguments
    weights: dict[int, str] = field(default_factory=dict)
    seed: int = 0
    layout: str = ""


class ForeignKernel(UserKernel):
    """Half precision waits in float32 buffers, which is exact. The code gets the user's kind of tensor."""

    def __init__(self, problem: Problem, backend: Backend, code: Any, call: Call | None) -> None:
        op, names = problem.definition, list(problem.definition.input_names(len(problem.inputs)))
        call = call or Call(
            Arguments.of_op(names, [spec and np.empty(spec.shape, spec.dtype) for spec in problem.inputs])
        )
        twin_of = None if isinstance(op, Foreign) else op
        self.foreign = foreign = Foreign(code, call.arguments, call.weights, KERNEL, call.seed, twin_of)
        if twin_of:
            foreign.subject.require_takes(problem.inputs)
        else:
            foreign.state = list(problem.op.state)
        foreign.names, foreign.layout = names, call.layout
        foreign.wanted = [name for name, flag in zip(names, problem.wanted) if flag]
        if problem.training and foreign.by_hand and not foreign.subject.has_backward:
            raise Unsupported(foreign.no_backward())
        super().__init__(problem, backend, foreign)
        self.name = self.subject.name = foreign.name
        self.subject.overwritten = foreign.overwritten
        for source in innermost(code), code:
            self.error_bound = getattr(source, "error_bound", self.error_bound)
            self.precision = getattr(source, "precision", self.precision)

    @property
    def label(self) -> str:
        return self.foreign.label

    def backward(self, buffers: Buffers) -> list[Any]:
        foreign = self.foreign
        seeded = {i for i, flag in enumerate(self.problem.seeded) if flag}
        if len(foreign.wanted) == 1 < len(foreign.arguments.variables):
            return super().backward(buffers)  # an output need not depend on that one input
        if seeded <= foreign.detached:
            raise Unsupported(foreign.no_backward())
        if lost := ", ".join(foreign.output_names[i] for i in sorted(seeded & foreign.detached)):
            raise Unsupported(
                f"{lost} has a gradient in the reference and none in the kernel: "
                "if that is meant, detach it in both"
            )
        return super().backward(buffers)
