"""The kernel for any recurrent layer: one product for the input, one loop over time, one product per gradient."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Kernel, Problem, Spec
from lbref.ops import Array

from ..jit import Loop
from ..twins import require_float32, twins
from . import cells
from .panels import WIDTH, pack, panels_for
from .rows import Rows
from .team import launch

X, IH_MATRIX, HH_MATRIX, IH_BIAS, HH_BIAS, HIDDEN, LENGTHS, CELL, PROJECTION = range(9)
#: The input that starts each state. Its final value is the next output after y.
STATES = {"hidden": HIDDEN, "cell": CELL}
WHOLE = slice(None)

#: Some rows of a weight, and how many gates they hold: (position, position of its bias, rows, gates).
Block = tuple[int, int | None, slice, int]


def matrix(rows: int, columns: int) -> Spec:
    return Spec((rows, columns), np.float32)


def at(tensors: Any, position: int | None) -> Any:
    """None for an optional input that was left off the end."""
    return tensors[position] if position is not None and position < len(tensors) else None


class RowKernel(Kernel):
    """Brings sequences and states into the order of ``Rows``, and back."""

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        require_float32(problem)
        self.inputs = [spec and spec.ordered() for spec in self.inputs]
        self.batch, self.steps, self.features = self.inputs[X].shape
        self.capacity = self.batch * self.steps
        self.size, self.width = self.outputs[-1].shape[1], self.outputs[1].shape[1]
        self.states = {name: spec.ordered() for name, spec in zip(STATES, self.outputs[1:])}

    def enter(self, rows: Rows, state: Array, given: Array | None) -> list[Call]:
        return self.backend.fill(state, 0) if given is None else [rows.gather(state, given)]

    def leave(self, rows: Rows, arrays: Mapping[str, Array], buffers: Buffers) -> list[Call]:
        return [rows.scatter(final, arrays[name]) for name, final in zip(self.states, buffers.outputs[1:])]

    def pad(self, sequence: Array, value: float = 0) -> list[Call]:
        return self.backend.fill(sequence, value) if at(self.inputs, LENGTHS) else []


class Scan(RowKernel):
    """A subclass names its cell's loops, and what they take."""

    name = "scan"
    loops: ClassVar[tuple[Loop, Loop]]
    #: Whether the hidden state is rounded to bfloat16 at every step.
    bfloat16 = False

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.needs_inputs = {IH_MATRIX, HH_MATRIX, PROJECTION} & set(range(len(self.inputs)))
        self.accumulates = range(len(self.inputs))
        self.blocks: dict[str, Block] = {"input": (IH_MATRIX, IH_BIAS, WHOLE, 1), **self.recurrent_blocks()}
        kept = self.capacity if problem.training else min(2 * self.batch, self.capacity)
        history = Rows.specs(self.batch, self.steps) | {
            "x": matrix(self.capacity, self.features),
            "gates": matrix(self.capacity, self.op.num_gates * self.size),
            "before": matrix(kept, self.width),
            **self.history(kept),
        }
        self.forward_scratch = self.states | self.scratch(backward=False)
        if not problem.training:
            self.forward_scratch |= history
            return
        self.saved = history
        self.backward_scratch = self.states | self.scratch(backward=True)
        self.backward_scratch["dbias"] = self.inputs[IH_BIAS]
        if not problem.seeded[0]:
            self.backward_scratch["dy"] = self.outputs[0]
        for name, (position, _, part, gates) in self.blocks.items():
            rows, columns = self.inputs[position].shape
            rows = len(range(rows)[part])
            self.forward_scratch[name] = panels_for(matrix(rows, columns), gates)
            self.backward_scratch[name] = panels_for(matrix(columns, rows))

    def recurrent_blocks(self) -> dict[str, Block]:
        return {"recurrent": (HH_MATRIX, HH_BIAS, WHOLE, self.op.num_gates)}

    def history(self, kept: int) -> dict[str, Spec]:
        """What the cell keeps for each row, besides its gates and hidden state."""
        return {}

    def scratch(self, backward: bool) -> dict[str, Spec]:
        return {"z": matrix(self.batch, self.size)}

    def arguments(self, arrays: Mapping[str, Array]) -> tuple[tuple[Array, ...], tuple[Array, ...], Any]:
        """For the loops: the rest of the tape, the panels, and the cell's setting."""
        raise NotImplementedError

    def recurrent_gradients(self, rows: Rows, arrays: Mapping[str, Array], buffers: Buffers) -> list[Call]:
        """Those of the weights that are used step by step. ``dbias`` arrives as that of ``ih_bias``."""
        return self.outer(rows, buffers, HH_MATRIX, WHOLE, arrays["gates"], arrays["before"])

    def forward(self, buffers: Buffers) -> list[Call]:
        arrays = {**buffers.saved, **buffers.scratch}
        rows, y = Rows(arrays), buffers.outputs[0]
        calls = [rows.arrange(at(buffers.inputs, LENGTHS), self.op.reverse), *self.pad(y)]
        for name in self.blocks:
            arrays[name], packing = self.panels(buffers, name)
            calls += packing
        calls += [
            rows.gather(arrays["x"], buffers.inputs[X]),
            rows.product(arrays["gates"], arrays["x"], arrays["input"]),
        ]
        for name in self.states:
            calls += self.enter(rows, arrays[name], at(buffers.inputs, STATES[name]))
        calls += self.backend.copy(arrays["before"][: self.batch], arrays["hidden"])
        outputs = arrays["hidden"], y.reshape(-1, self.width), rows.places, self.bfloat16
        calls.append(self.launch(self.loops[0], rows, arrays, outputs))
        return calls + self.leave(rows, arrays, buffers)

    def panels(self, buffers: Buffers, name: str) -> tuple[Array, list[Call]]:
        position, bias, part, gates = self.blocks[name]
        weights = buffers.inputs[position][part]

        def fill(panels: Array) -> list[Call]:
            return [pack(panels, weights, None if bias is None else buffers.inputs[bias][part], gates)]

        if self.problem.training:
            return buffers.scratch[name], fill(buffers.scratch[name])
        sources = [position] if bias is None else [position, bias]
        return buffers.pack(("panels", name, gates), panels_for(weights, gates), fill, sources)

    def launch(self, scan: Loop, rows: Rows, arrays: Mapping[str, Array], ends: tuple[Any, ...]) -> Call:
        more, weights, setting = self.arguments(arrays)
        tape = arrays["gates"], arrays["before"], arrays["z"], *more
        return launch(scan, rows, self.size, sum(w.size for w in weights), tape, weights, ends, setting)

    def backward(self, buffers: Buffers) -> list[Call]:
        arrays = {"dy": buffers.doutputs[0], **buffers.saved, **buffers.scratch}
        rows, gates, dbias, dx = Rows(arrays), arrays["gates"], arrays["dbias"], buffers.dinputs[X]
        calls = [] if self.problem.seeded[0] else self.backend.fill(arrays["dy"], 0)
        for name, (position, _, part, _) in self.blocks.items():
            if name != "input" or dx is not None:
                calls.append(pack(arrays[name], buffers.inputs[position][part].T))
        for name, given in zip(self.states, buffers.doutputs[1:]):
            calls += self.enter(rows, arrays[name], given)
        gradients = arrays["hidden"], arrays["dy"].reshape(-1, self.width), rows.places
        calls += [
            self.launch(self.loops[1], rows, arrays, gradients),
            *self.outer(rows, buffers, IH_MATRIX, WHOLE, gates, arrays["x"]),
            rows.total(dbias, gates),
            *self.deliver(buffers, IH_BIAS, dbias),
            *self.recurrent_gradients(rows, arrays, buffers),
            *self.deliver(buffers, HH_BIAS, dbias),
        ]
        if dx is not None:
            add = X in buffers.accumulate
            calls.append(rows.product(arrays["x"], gates, arrays["input"]))
            calls += [*([] if add else self.pad(dx)), rows.scatter(dx, arrays["x"], add)]
        for name in self.states:
            if (dstate := at(buffers.dinputs, STATES[name])) is not None:
                calls.append(rows.scatter(dstate, arrays[name], STATES[name] in buffers.accumulate))
        return calls

    def outer(
        self, rows: Rows, buffers: Buffers, position: int, part: slice, a: Array, b: Array
    ) -> list[Call]:
        out = at(buffers.dinputs, position)
        return [] if out is None else [rows.outer(out[part], a, b, position in buffers.accumulate)]

    def deliver(self, buffers: Buffers, position: int, gradient: Array) -> list[Call]:
        move = self.backend.add if position in buffers.accumulate else self.backend.copy
        return [] if buffers.dinputs[position] is None else move(buffers.dinputs[position], gradient)


@twins.of(ops.RNN)
class RNNScan(Scan):
    loops = cells.rnn_forward, cells.rnn_backward

    def arguments(self, arrays: Mapping[str, Array]) -> tuple[tuple[Array, ...], tuple[Array, ...], Any]:
        return (), (arrays["recurrent"],), self.op.nonlinearity == "relu"


@twins.of(ops.GRU)
class GRUScan(Scan):
    loops = cells.gru_forward, cells.gru_backward

    def recurrent_blocks(self) -> dict[str, Block]:
        self.gating, self.recalling = slice(2 * self.size), slice(2 * self.size, None)
        return {
            "gating": (HH_MATRIX, HH_BIAS, self.gating, 2),
            "recalling": (HH_MATRIX, HH_BIAS, self.recalling, 1),
        }

    def history(self, kept: int) -> dict[str, Spec]:
        return {"extra": matrix(kept, self.size)}

    def scratch(self, backward: bool) -> dict[str, Spec]:
        state = self.states["hidden"]
        return {"z": matrix(self.batch, 2 * self.size), "recalled": state, "seen": state}

    def arguments(self, arrays: Mapping[str, Array]) -> tuple[tuple[Array, ...], tuple[Array, ...], Any]:
        tape = arrays["extra"], arrays["recalled"], arrays["seen"]
        return tape, (arrays["gating"], arrays["recalling"]), bool(self.op.linear_before_reset)

    def recurrent_gradients(self, rows: Rows, arrays: Mapping[str, Array], buffers: Buffers) -> list[Call]:
        gates, before, extra = arrays["gates"], arrays["before"], arrays["extra"]
        calls = self.outer(rows, buffers, HH_MATRIX, self.gating, gates[:, self.gating], before)
        if not self.op.linear_before_reset:
            return calls + self.outer(
                rows, buffers, HH_MATRIX, self.recalling, gates[:, self.recalling], extra
            )
        calls.append(rows.total(arrays["dbias"][self.recalling], extra))
        return calls + self.outer(rows, buffers, HH_MATRIX, self.recalling, extra, before)


@twins.of(ops.LSTM)
class LSTMScan(Scan):
    loops = cells.lstm_forward, cells.lstm_backward

    def recurrent_blocks(self) -> dict[str, Block]:
        self.projects = at(self.inputs, PROJECTION) is not None
        blocks = super().recurrent_blocks()
        return blocks | {"projection": (PROJECTION, None, WHOLE, 1)} if self.projects else blocks

    def history(self, kept: int) -> dict[str, Spec]:
        cells = matrix(kept * self.problem.training, self.size)
        return {"cells": cells, "inner": matrix(kept * self.projects, self.size)}

    def scratch(self, backward: bool) -> dict[str, Spec]:
        dprojected = matrix(self.capacity if backward and self.projects else 0, self.width)
        return {"z": matrix(self.batch, self.size if backward else 4 * self.size), "dprojected": dprojected}

    def arguments(self, arrays: Mapping[str, Array]) -> tuple[tuple[Array, ...], tuple[Array, ...], Any]:
        tape = arrays["cells"], arrays["cell"], arrays["inner"], arrays["dprojected"]
        projection = arrays["projection"] if self.projects else np.empty((0, 1, WIDTH), np.float32)
        return tape, (arrays["recurrent"], projection), self.op.bounds

    def recurrent_gradients(self, rows: Rows, arrays: Mapping[str, Array], buffers: Buffers) -> list[Call]:
        calls = super().recurrent_gradients(rows, arrays, buffers)
        return calls + self.outer(rows, buffers, PROJECTION, WHOLE, arrays["dprojected"], arrays["inner"])
