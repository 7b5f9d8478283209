"""The int8 LSTM: the scan of ``scan.py`` with products of bytes.

With AVX-512 VNNI one instruction makes 64 products and adds them exactly. Older instructions for bytes add in
16 bits, where 255 * 127 + 255 * 127 saturates. So without VNNI the same integers are multiplied as float32,
which is exact for sums up to 2^24 and rounds once per term beyond: as right, but no faster than float32.
"""

from typing import Any

import numpy as np

from lbref.backend import Buffers, Call, Kernel, Problem, Spec
from lbref.ops import Array
from lbref.ops.int8 import Coding, Int8LSTM, Quantize, quantize_rows

from .. import native
from ..jit import helper, loop
from ..machine_code import cpu_features
from ..simd import LANES, load, minimum, store, vector, where
from ..twins import require_float32, twins
from .cells import hand_on, lstm_step, slot
from .panels import multiply, pack, panels_for
from .rows import Rows
from .scan import HH_BIAS, HH_MATRIX, IH_BIAS, IH_MATRIX, LENGTHS, STATES, RowKernel, X, at, matrix
from .team import join, launch, ranks_of, units_of, wait

#: No longer a sum of products of (code - shift) and a weight is sure to fit in 32 bits.
LONGEST_SUM = 2**31 // (255 * 127)


@helper
def _encode(x: Any, coding: Any) -> Any:
    code = np.rint(x * coding[0]) + coding[1]
    return minimum(where(code > 0, code, 0.0), 255.0)


@loop
def _quantize(start: int, stop: int, codes: Array, x: Array, coding: Any, offset: float) -> None:
    for row in range(start, stop):
        for c in range(0, x.shape[1], LANES):
            left = x.shape[1] - c
            store(codes, (row, c), _encode(load(x, (row, c), left), coding) - offset, left)


@loop
def _gather(start: int, stop: int, rows: Array, x: Array, places: Array, count: Array, offset: float) -> None:
    for row in range(start, min(stop, count[0])):
        for c in range(0, x.shape[1], LANES):
            left = x.shape[1] - c
            store(rows, (row, c), vector(load(x, (places[row], c), left), np.float32) - offset, left)


@helper
def _real(sums: Array, row: int, z: Array, rank: int, affine: Array, column: int, left: int) -> Any:
    """A gate's input, from its two integer sums."""
    from_x = load(sums, (row, column), left) * load(affine, (0, column), left)
    from_h = load(z, (rank, column), left) * load(affine, (1, column), left)
    return from_x + from_h + load(affine, (2, column), left)


@loop
def _scan(start: int, stop: int, plan: Any, tape: Any, weights: Any, outputs: Any, settings: Any) -> None:
    """``words`` is the memory of ``before``, as ``multiply`` reads it."""
    me, (sums, before, words, z, cell), (panels, affine) = join(start, stop, plan), tape, weights
    (hidden, y, places), (coding, offset, bounds), size = outputs, settings, cell.shape[1]
    mine = units_of(me, size)
    for step in range(len(me.starts) - 1):
        (first, last), top = ranks_of(me, step), me.starts[step]
        multiply(z[first:last], words[slot(me, step, before) + first :], panels, 4, mine, False, step)
        for rank in range(first, last):
            for u in range(mine[0], mine[1], LANES):
                row, left = top + rank, size - u
                i = _real(sums, row, z, rank, affine, u, left)
                f = _real(sums, row, z, rank, affine, size + u, left)
                g = _real(sums, row, z, rank, affine, 2 * size + u, left)
                o = _real(sums, row, z, rank, affine, 3 * size + u, left)
                _, new, h = lstm_step(i, f, g, o, load(cell, (rank, u), left), bounds)
                code = _encode(h, coding)
                store((cell, hidden), (rank, u), (new, h), left)
                store(y, (places[row], u), code if y.itemsize == 1 else h, left)
                hand_on(me, step, rank, u, code - offset, left, before)
        wait(me)


@twins.of(Quantize)
class QuantizeLoop(Kernel):
    name = "quantize"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        require_float32(problem)
        self.inputs[0] = self.inputs[0].ordered()

    def forward(self, buffers: Buffers) -> list[Call]:
        x, codes = (a.reshape(-1, *a.shape[-1:] or [1]) for a in (buffers.inputs[0], buffers.outputs[0]))
        return [_quantize.bind(len(x), codes, x, _floats(self.op.coding), 0.0, work=x.size)]


@twins.of(Int8LSTM)
class Int8Scan(RowKernel):
    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        has_vnni = native.has_isa("avx512_vnni") and "+avx512vnni" in cpu_features()
        self.vnni = has_vnni and max(self.features, self.size) <= LONGEST_SUM
        self.name = "int8 scan, VNNI" if self.vnni else "int8 scan, summed in float32"
        self.forward_scratch = (
            self.states
            | Rows.specs(self.batch, self.steps)
            | {
                "x": self.codes(self.capacity, self.features),
                "before": self.codes(min(2 * self.batch, self.capacity), self.size),
                "sums": matrix(self.capacity, 4 * self.size),
                "z": matrix(self.batch, 4 * self.size),
            }
        )

    def codes(self, rows: int, columns: int) -> Spec:
        """Bytes fill whole words. The spare ones may hold anything, since their weights are 0."""
        return Spec((rows, -(-columns // 4) * 4), np.uint8) if self.vnni else matrix(rows, columns)

    def words(self, codes: Array) -> Array:
        return codes.view(np.int32) if self.vnni else codes

    def offset(self, coding: Coding) -> float:
        """Floats hold code - shift. Bytes hold the code, and their sums start from -shift * sum(weights)."""
        return 0.0 if self.vnni else float(coding.shift)

    def panels(self, buffers: Buffers, position: int, coding: Coding, gates: int) -> tuple[Array, list[Call]]:
        weights = buffers.inputs[position]
        spec = self.codes(*weights.shape)
        words = Spec((len(weights), spec.shape[1] // 4), np.int32) if self.vnni else spec

        def fill(panels: Array) -> list[Call]:
            def run() -> None:
                codes = np.zeros(spec.shape, np.int8 if self.vnni else np.float32)
                codes[:, : weights.shape[1]] = quantize_rows(weights)[0]
                start = (self.offset(coding) - coding.shift) * codes.sum(axis=1, dtype=np.float64)
                pack(panels, self.words(codes), start.astype(words.dtype), gates)()

            return [run]

        return buffers.pack(("int8", coding, gates), panels_for(words, gates), fill, [position])

    def affine(self, buffers: Buffers) -> tuple[Array, list[Call]]:
        """For each gate and unit: what 1 stands for in each of its two sums, and the bias."""
        sources, op = [IH_MATRIX, HH_MATRIX, IH_BIAS, HH_BIAS], self.op
        ih_matrix, hh_matrix, ih_bias, hh_bias = (buffers.inputs[i] for i in sources)

        def fill(affine: Array) -> list[Call]:
            def run() -> None:
                affine[0] = quantize_rows(ih_matrix)[1] / op.data.scale
                affine[1] = quantize_rows(hh_matrix)[1] / op.state.scale
                affine[2] = ih_bias + hh_bias

            return [run]

        return buffers.pack(("int8 units", op.data, op.state), matrix(3, 4 * self.size), fill, sources)

    def forward(self, buffers: Buffers) -> list[Call]:
        op, arrays, y = self.op, buffers.scratch, buffers.outputs[0]
        rows, x = Rows(arrays), buffers.inputs[X].reshape(-1, self.features)
        inward, packing_inward = self.panels(buffers, IH_MATRIX, op.data, 1)
        recurrent, packing_recurrent = self.panels(buffers, HH_MATRIX, op.state, 4)
        affine, packing_affine = self.affine(buffers)
        calls = [*packing_inward, *packing_recurrent, *packing_affine]
        calls += [
            rows.arrange(at(buffers.inputs, LENGTHS), op.reverse),
            *self.pad(y, op.state.shift if op.u8_output else 0),
            _gather.bind(len(x), arrays["x"], x, rows.places, rows.count, self.offset(op.data), work=x.size),
            rows.product(arrays["sums"], self.words(arrays["x"]), inward),
        ]
        for name, position in STATES.items():
            calls += self.enter(rows, arrays[name], at(buffers.inputs, position))
        before, hidden, coding = (
            arrays["before"],
            arrays["hidden"],
            (_floats(op.state), self.offset(op.state)),
        )
        calls.append(_quantize.bind(self.batch, before, hidden, *coding, work=hidden.size))
        tape = arrays["sums"], before, self.words(before), arrays["z"], arrays["cell"]
        outputs, settings = (hidden, y.reshape(-1, self.size), rows.places), (*coding, op.exact.bounds)
        calls.append(
            launch(_scan, rows, self.size, recurrent.size, tape, (recurrent, affine), outputs, settings)
        )
        return calls + self.leave(rows, arrays, buffers)


def _floats(coding: Coding) -> tuple[float, float]:
    return float(coding.scale), float(coding.shift)
