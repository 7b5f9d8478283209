"""Any kernel, in the form of an op: the way to call a twin on plain arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ops import Array, Op, Shape
from ..ops.calls import prepare
from .base import Backend
from .kernel import Buffers, Kernel, Problem
from .spec import Spec
from .view import View


def partial_views(kernel: Kernel) -> tuple[dict[int, View], dict[int, View]]:
    """By position, the inputs and outputs that a kernel takes as a slice of a longer innermost axis."""

    def taken(specs: Sequence[Any], takes: Callable[[int, View], bool]) -> dict[int, View]:
        found = {}
        for i, spec in enumerate(specs):
            if spec and spec.ndim > 1:
                axis = spec.order[-1]
                wider = Spec(
                    (*spec.shape[:axis], spec.shape[axis] + 3, *spec.shape[axis + 1 :]),
                    spec.dtype,
                    spec.order,
                )
                found[i] = View.of(wider).sliced((*[slice(None)] * axis, slice(1, -2)))
        return {i: view for i, view in found.items() if takes(i, view)}

    return taken(kernel.inputs, kernel.reads_view), taken(kernel.outputs, kernel.writes_view)


class Binding:
    """A kernel with buffers of its own. They start as NaN, so what it fails to write shows."""

    def __init__(
        self, kernel: Kernel, inputs: Sequence[Any], in_place: bool = False, as_views: bool = False
    ) -> None:
        """``in_place`` makes the first output and the first gradient overwrite their sources, if allowed.

        ``as_views`` makes each tensor a part of a larger one, if allowed.
        """
        self.views = partial_views(kernel) if as_views else ({}, {})
        self.kernel, self.backend, self.values = kernel, kernel.backend, inputs
        same_size = bool(kernel.inputs) and kernel.inputs[0].nbytes == kernel.outputs[0].nbytes
        self.in_place = in_place and kernel.in_place and same_size
        overwrite = self.in_place and not (kernel.problem.training and 0 in kernel.needs_inputs)
        self.inputs, self.outputs = self._pair(kernel.inputs, kernel.outputs, overwrite)
        self.saved = self._named(kernel.saved)
        self.notes: dict[str, Any] = {}
        scratch = self._named(kernel.forward_scratch)
        self._forward = kernel.forward(
            Buffers(self.backend, self.inputs, self.outputs, self.saved, scratch, self.notes)
        )
        self._fresh = False

    def forward(self) -> tuple[Array, ...]:
        self._upload(self.inputs, self.values)
        self.backend.replay(self._forward)()
        self._fresh = True
        return tuple(map(self.backend.download, self.outputs))

    def backward(self, *doutputs: Any, onto: Mapping[int, Array] | None = None) -> tuple[Array | None, ...]:
        """The gradients. Those at the positions in ``onto`` are added to the arrays given there."""
        kernel, problem, onto = self.kernel, self.kernel.problem, onto or {}
        if not self._fresh:
            self.forward()  # the last backward may have ruined what was saved
        self._fresh = False
        wanted = [spec if flag else None for spec, flag in zip(kernel.inputs, problem.wanted)]
        seeded = [spec if flag else None for spec, flag in zip(kernel.outputs, problem.seeded)]
        self.dinputs, self.doutputs = self._pair(wanted, seeded, self.in_place and 0 not in onto)
        given = dict(enumerate(doutputs))
        self._upload(
            self.doutputs,
            [np.zeros(s.shape) if given.get(i) is None else given[i] for i, s in enumerate(kernel.outputs)],
        )
        self._upload([self.dinputs[i] for i in onto], list(onto.values()))
        inputs = [x if i in kernel.needs_inputs else None for i, x in enumerate(self.inputs)]
        outputs = [y if i in kernel.needs_outputs else None for i, y in enumerate(self.outputs)]
        scratch = self._named(kernel.backward_scratch)
        buffers = Buffers(
            self.backend,
            inputs,
            outputs,
            self.saved,
            scratch,
            self.notes,
            self.doutputs,
            self.dinputs,
            set(onto),
        )
        self.backend.replay(kernel.backward(buffers))()
        return tuple(dx if dx is None else self.backend.download(dx) for dx in self.dinputs)

    def _pair(
        self, inputs: Sequence[Any], outputs: Sequence[Any], share: bool
    ) -> tuple[list[Any], list[Any]]:
        left, right = (
            [spec and self._memory(views[i].base if i in views else spec) for i, spec in enumerate(specs)]
            for specs, views in zip((inputs, outputs), self.views)
        )
        if share and inputs[0] and outputs[0]:
            right[0] = left[0]
        left, right = (
            [
                spec and (views.get(i) or View.of(spec)).on(memories[i], 0, spec)
                for i, spec in enumerate(specs)
            ]
            for specs, views, memories in zip((inputs, outputs), self.views, (left, right))
        )
        return left, right

    def _named(self, specs: Mapping[str, Spec]) -> dict[str, Array]:
        return {name: spec.view(self._memory(spec)) for name, spec in specs.items()}

    def _memory(self, spec: Spec) -> Array:
        memory = self.backend.allocate(spec.nbytes)
        self.backend.replay(self.backend.fill(memory, 0xFF))()
        return memory

    def _upload(self, buffers: Sequence[Any], values: Sequence[Any]) -> None:
        for buffer, value in zip(buffers, values):
            if buffer is not None:
                if np.shape(value) != buffer.shape:
                    raise ValueError(
                        f"{self.kernel.label}: expected shape {buffer.shape}, got {np.shape(value)}"
                    )
                self.backend.upload(buffer, value)


@dataclass(frozen=True)
class Twin(Op):
    """``op`` as ``backend`` computes it: ``y, saved = Twin(op, backend).forward(x, ...)``."""

    op: Op
    backend: Backend
    training: bool = True

    def plan(self, *inputs: Any) -> Kernel:
        specs = [x if x is None else Spec(x.shape, x.dtype) for x in prepare(self.op, inputs)]
        return self.backend.plan(Problem.of(self.op, specs, self.training))

    def forward(self, *inputs: Any) -> tuple[Any, Binding]:
        inputs = tuple(x if x is None else x.copy() for x in prepare(self.op, inputs))
        binding = Binding(self.plan(*inputs), inputs)
        outputs = binding.forward()
        return outputs if len(outputs) > 1 else outputs[0], binding

    def backward(self, saved: Binding, *doutputs: Any) -> tuple[Array | None, ...]:
        if not saved.kernel.problem.training:
            raise RuntimeError("backward needs a forward pass that was run for training")
        return saved.backward(*doutputs)

    def output_shapes(self, *shapes: Any) -> tuple[Shape, ...]:
        return self.op.output_shapes(*shapes)
