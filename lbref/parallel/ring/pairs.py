"""A piece of the queries against a piece of the keys is a plain ``Attention``, on the backend's own kernel.

Forward merges such results as they come, as an online softmax does. Backward gives the kernel the merged
output and statistics, with which its gradients are exactly this pair's terms of the whole.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ... import ops
from ...backend import Backend, Buffers, Call, HostCall, Kernel, Problem, ReferenceKernel, Spec
from ...backend.spec import aligned
from ...ops import Array

#: What an attention kernel saves, if it can serve in a ring. ``Attention.Saved`` says what they are.
STATISTICS = "largest", "total"


class Pair:
    """This rank's piece number ``query``, and piece number ``key`` of those that it holds in one turn."""

    def __init__(self, query: int, key: int, kernel: Kernel, home: Backend) -> None:
        kernel = kernel if set(kernel.saved) == set(STATISTICS) else Textbook(kernel.problem, home)
        self.query, self.key, self.kernel = query, key, kernel
        #: What each pass carves out of its ``memory``, for its results and for the kernel's scratch.
        self.forward_needs = {"y": kernel.outputs[0], **kernel.saved}, kernel.forward_scratch
        self.backward_needs = dict(zip("qkv", kernel.inputs)), kernel.backward_scratch

    def forward(
        self, inputs: Sequence[Any], y: Array, statistics: Sequence[Array], memory: Array
    ) -> list[Call]:
        """The calls that merge its result into ``y`` and ``statistics``."""
        own, scratch = carve(self.forward_needs, memory)
        more = own.pop("y")
        calls = self.kernel.forward(Buffers(self.kernel.backend, inputs, [more], own, scratch, {}))
        arrays = y, *statistics, more, *[own[name] for name in STATISTICS]
        return [*calls, partial(merge, *arrays)]

    def backward(
        self, inputs: Sequence[Any], y: Array, statistics: Sequence[Array], dy: Array, memory: Array
    ) -> tuple[list[Call], list[Array]]:
        """The calls, and the terms of dq, dk and dv that they leave."""
        terms, scratch = carve(self.backward_needs, memory)
        saved, dinputs = dict(zip(STATISTICS, statistics)), [*terms.values(), None, None, None]
        buffers = Buffers(self.kernel.backend, inputs, [y], saved, scratch, {}, [dy], dinputs)
        return self.kernel.backward(buffers), list(terms.values())


def merge(y: Array, largest: Array, total: Array, more: Array, its_largest: Array, its_total: Array) -> None:
    """Bring the result for more keys into ``y``. Each counts by its share of the sum of exponentials."""
    top = np.maximum(np.maximum(largest, its_largest), np.finfo(y.dtype).min)
    old, new = total * np.exp(largest - top), its_total * np.exp(its_largest - top)
    largest[...], total[...] = top, old + new
    y, more = (x.reshape(*y.shape[:2], total.shape[1], -1) for x in (y, more))
    for x, share in (y, old), (more, new):
        x *= (share / np.maximum(total, 1)).swapaxes(1, 2)[..., None]
    y += more


class Textbook(ReferenceKernel):
    """The op's own NumPy code, with its statistics in buffers."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        super().__init__(problem, backend)
        q = self.inputs[0]
        self.saved = dict.fromkeys(STATISTICS, Spec((q.shape[0], self.op.num_heads, q.shape[1]), q.dtype))

    def operands(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(x if x is None else self.operand(x) for x in arrays)

    def forward(self, buffers: Buffers) -> list[Call]:
        def run() -> None:
            _, saved = self.op.compute(*self.operands(buffers.inputs))
            for name, buffer in {**buffers.saved, "y": buffers.outputs[0]}.items():
                self.backend.upload(buffer, getattr(saved, name))

        return [HostCall(run)]

    def backward(self, buffers: Buffers) -> list[Call]:
        def restore() -> None:
            merged = self.operands([*buffers.outputs, *[buffers.saved[name] for name in STATISTICS]])
            buffers.notes["saved"] = ops.Attention.Saved(self.operands(buffers.inputs), *merged)

        return [HostCall(restore), *super().backward(buffers)]


def nbytes(needs: Sequence[Mapping[str, Spec]]) -> int:
    return sum(aligned(spec.nbytes) for specs in needs for spec in specs.values())


def carve(needs: Sequence[Mapping[str, Spec]], memory: Array) -> list[dict[str, Array]]:
    found: list[dict[str, Array]] = [{} for _ in needs]
    for arrays, specs in zip(found, needs):
        for name, spec in specs.items():
            arrays[name], memory = spec.view(memory), memory[aligned(spec.nbytes) :]
    return found
