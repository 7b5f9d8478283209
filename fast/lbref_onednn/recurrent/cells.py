"""The cells of ``lbref.ops.recurrent`` as loops over all of time, forward and back.

``gates`` has a row for each step of each sample. It arrives holding the input's share, forward leaves the
gates there, and backward their gradients. ``before`` is the hidden state that each row started from. States,
their gradients and the scratch ``z`` have a row for each rank.
"""

from typing import Any

import numpy as np

from lbref.ops import Array

from ..jit import helper, loop
from ..simd import LANES, load, maximum, minimum, reinterpret, sigmoid, store, tanh, vector, where
from .panels import multiply
from .team import Member, join, ranks_of, units_of, wait


@helper
def slot(me: Member, step: int, before: Array) -> int:
    """The first row of a step in what forward keeps. With no backward to come, two steps take turns."""
    return me.starts[step] if len(before) == me.capacity else step % 2 * (len(before) // 2)


@helper
def hand_on(me: Member, step: int, rank: int, u: int, value: Any, left: int, before: Array) -> None:
    """Give a new state to the sample's next step, if it has one."""
    if step + 2 < len(me.starts) and rank < me.starts[step + 2] - me.starts[step + 1]:
        store(before, (slot(me, step + 1, before) + rank, u), value, left)


@helper
def _emit(me: Member, step: int, rank: int, u: int, h: Any, before: Array, outputs: Any) -> None:
    hidden, y, places, bfloat16 = outputs
    left = y.shape[1] - u
    if bfloat16:  # drop the low 16 bits, rounding to nearest and ties to even
        bits = reinterpret(h, np.int32)
        h = where(h == h, reinterpret((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16, np.float32), h)
    store(hidden, (rank, u), h, left)
    store(y, (places[me.starts[step] + rank], u), h, left)
    hand_on(me, step, rank, u, h, left, before)


@helper
def _flushed(gradient: Any) -> Any:
    """A vanishing gradient would pass through the subnormal numbers, which a CPU multiplies very slowly."""
    return where(abs(gradient) < 1e-34, 0.0, gradient)


@helper
def _arriving(row: int, rank: int, u: int, gradients: Any) -> Any:
    """The gradient of a step's new hidden state: from the next step, and from the output."""
    dhidden, dy, places = gradients
    left = dy.shape[1] - u
    return _flushed(load(dhidden, (rank, u), left) + load(dy, (places[row], u), left))


@helper
def _total(gates: Array, row: int, z: Array, rank: int, column: int, left: int) -> Any:
    return load(gates, (row, column), left) + load(z, (rank, column), left)


@loop
def rnn_forward(start: int, stop: int, plan: Any, tape: Any, weights: Any, outputs: Any, relu: bool) -> None:
    me, (gates, before, z), (matrix,) = join(start, stop, plan), tape, weights
    size = gates.shape[1]
    mine = units_of(me, size)
    for step in range(len(me.starts) - 1):
        (first, last), top, kept = ranks_of(me, step), me.starts[step], slot(me, step, before)
        multiply(z[first:last], before[kept + first :], matrix, 1, mine, False, step)
        for rank in range(first, last):
            for u in range(mine[0], mine[1], LANES):
                total = _total(gates, top + rank, z, rank, u, size - u)
                h = maximum(total, 0.0) if relu else tanh(total)
                store(gates, (top + rank, u), h, size - u)
                _emit(me, step, rank, u, h, before, outputs)
        wait(me)


@loop
def rnn_backward(
    start: int, stop: int, plan: Any, tape: Any, weights: Any, gradients: Any, relu: bool
) -> None:
    me, gates, (matrix,), dhidden = join(start, stop, plan), tape[0], weights, gradients[0]
    size = gates.shape[1]
    mine = units_of(me, size)
    for step in range(len(me.starts) - 2, -1, -1):
        (first, last), top = ranks_of(me, step), me.starts[step]
        for rank in range(first, last):
            for u in range(mine[0], mine[1], LANES):
                h, dh = load(gates, (top + rank, u), size - u), _arriving(top + rank, rank, u, gradients)
                store(gates, (top + rank, u), where(h > 0, dh, 0.0) if relu else dh * (1 - h * h), size - u)
        wait(me)
        multiply(dhidden[first:last], gates[top + first :], matrix, 1, mine, False, step)


@loop
def gru_forward(
    start: int, stop: int, plan: Any, tape: Any, weights: Any, outputs: Any, linear: bool
) -> None:
    """``extra`` keeps W_c h + b_c if ``linear`` (before reset), and otherwise reset * h."""
    me, (gates, before, z, extra, recalled, _), (gating, recalling) = join(start, stop, plan), tape, weights
    size = before.shape[1]
    mine = units_of(me, size)
    for step in range(len(me.starts) - 1):
        (first, last), top, kept = ranks_of(me, step), me.starts[step], slot(me, step, before)
        multiply(z[first:last], before[kept + first :], gating, 2, mine, False, step)
        if not linear:
            for rank in range(first, last):
                for u in range(mine[0], mine[1], LANES):
                    reset = sigmoid(_total(gates, top + rank, z, rank, u, size - u))
                    store(extra, (kept + rank, u), reset * load(before, (kept + rank, u), size - u), size - u)
            wait(me)
        seen, share = (before, extra[kept:]) if linear else (extra, recalled[0:])
        multiply(share[first:last], seen[kept + first :], recalling, 1, mine, False, step)
        for rank in range(first, last):
            for u in range(mine[0], mine[1], LANES):
                row, left = top + rank, size - u
                reset = sigmoid(_total(gates, row, z, rank, u, left))
                update = sigmoid(_total(gates, row, z, rank, size + u, left))
                own = load(share, (rank, u), left)
                candidate = tanh(load(gates, (row, 2 * size + u), left) + (reset * own if linear else own))
                for gate, value in enumerate((reset, update, candidate)):
                    store(gates, (row, gate * size + u), value, left)
                h = (1 - update) * candidate + update * load(before, (kept + rank, u), left)
                _emit(me, step, rank, u, h, before, outputs)
        wait(me)


@loop
def gru_backward(
    start: int, stop: int, plan: Any, tape: Any, weights: Any, gradients: Any, linear: bool
) -> None:
    """If ``linear``, it leaves in ``extra`` the gradient of what was there."""
    me, (gates, before, _, extra, drecalled, dseen), (gating, recalling) = (
        join(start, stop, plan),
        tape,
        weights,
    )
    dhidden, size = gradients[0], before.shape[1]
    mine = units_of(me, size)
    for step in range(len(me.starts) - 2, -1, -1):
        (first, last), top = ranks_of(me, step), me.starts[step]
        for rank in range(first, last):
            for u in range(mine[0], mine[1], LANES):
                row, left = top + rank, size - u
                dnew, h = _arriving(row, rank, u, gradients), load(before, (row, u), left)
                update, candidate = load(gates, (row, size + u), left), load(gates, (row, 2 * size + u), left)
                dcandidate = dnew * (1 - update) * (1 - candidate * candidate)
                store(gates, (row, size + u), dnew * (h - candidate) * update * (1 - update), left)
                store(gates, (row, 2 * size + u), dcandidate, left)
                store(dhidden, (rank, u), dnew * update, left)
                if linear:
                    reset, recalled = load((gates, extra), (row, u), left)
                    store(gates, (row, u), dcandidate * recalled * reset * (1 - reset), left)
                    store(extra, (row, u), dcandidate * reset, left)
                else:
                    store(drecalled, (rank, u), dcandidate, left)
        wait(me)
        if linear:
            multiply(dhidden[first:last], extra[top + first :], recalling, 1, mine, True, step)
        else:
            multiply(dseen[first:last], drecalled[first:], recalling, 1, mine, False, step)
            for rank in range(first, last):
                for u in range(mine[0], mine[1], LANES):
                    reset, h = load((gates, before), (top + rank, u), size - u)
                    dh, through = load((dhidden, dseen), (rank, u), size - u)
                    store(gates, (top + rank, u), through * h * reset * (1 - reset), size - u)
                    store(dhidden, (rank, u), dh + through * reset, size - u)
            wait(me)
        multiply(dhidden[first:last], gates[top + first :], gating, 1, mine, True, step)


@helper
def lstm_step(i: Any, f: Any, g: Any, o: Any, cell: Any, bounds: Any) -> Any:
    """From the four sums and the cell state: the gates, the next cell state and the next hidden state."""
    input, forget, candidate, output = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    cell = minimum(maximum(forget * cell + input * candidate, bounds[0]), bounds[1])
    return (input, forget, candidate, output), cell, output * tanh(cell)


@loop
def lstm_forward(
    start: int, stop: int, plan: Any, tape: Any, weights: Any, outputs: Any, bounds: Any
) -> None:
    """``cells`` keeps the cell state that each row started from, and ``inner`` what was projected."""
    me, (gates, before, z, cells, cell, inner, _) = join(start, stop, plan), tape
    (matrix, projection), hidden, size = weights, outputs[0], cell.shape[1]
    mine, projected = units_of(me, size), units_of(me, hidden.shape[1])
    for step in range(len(me.starts) - 1):
        (first, last), top, kept = ranks_of(me, step), me.starts[step], slot(me, step, before)
        multiply(z[first:last], before[kept + first :], matrix, 4, mine, False, step)
        for rank in range(first, last):
            for u in range(mine[0], mine[1], LANES):
                row, left = top + rank, size - u
                i, f = _total(gates, row, z, rank, u, left), _total(gates, row, z, rank, size + u, left)
                g = _total(gates, row, z, rank, 2 * size + u, left)
                o = _total(gates, row, z, rank, 3 * size + u, left)
                old = load(cell, (rank, u), left)
                values, new, h = lstm_step(i, f, g, o, old, bounds)
                store(cell, (rank, u), new, left)
                if len(cells):
                    store(cells, (row, u), old, left)
                    for gate in range(4):
                        store(gates, (row, gate * size + u), values[gate], left)
                if len(projection):
                    store(inner, (kept + rank, u), h, left)
                else:
                    _emit(me, step, rank, u, h, before, outputs)
        wait(me)
        if len(projection):
            multiply(hidden[first:last], inner[kept + first :], projection, 1, projected, False, step)
            for rank in range(first, last):
                for u in range(projected[0], projected[1], LANES):
                    _emit(me, step, rank, u, load(hidden, (rank, u), hidden.shape[1] - u), before, outputs)
            wait(me)


@loop
def lstm_backward(
    start: int, stop: int, plan: Any, tape: Any, weights: Any, gradients: Any, bounds: Any
) -> None:
    """With a projection, it leaves the gradient of every row's projected state in ``dprojected``."""
    me, (gates, _, z, cells, dcell, _, dprojected) = join(start, stop, plan), tape
    (matrix, projection), dhidden, size, (low, high) = weights, gradients[0], dcell.shape[1], bounds
    mine, projected = units_of(me, size), units_of(me, dhidden.shape[1])
    for step in range(len(me.starts) - 2, -1, -1):
        (first, last), top = ranks_of(me, step), me.starts[step]
        if len(projection):
            for rank in range(first, last):
                for u in range(projected[0], projected[1], LANES):
                    dh = _arriving(top + rank, rank, u, gradients)
                    store(dprojected, (top + rank, u), dh, dhidden.shape[1] - u)
            wait(me)
            multiply(z[first:last], dprojected[top + first :], projection, 1, mine, False, step)
        for rank in range(first, last):
            for u in range(mine[0], mine[1], LANES):
                row, left = top + rank, size - u
                dh = load(z, (rank, u), left) if len(projection) else _arriving(row, rank, u, gradients)
                (input, cell), forget = (
                    load((gates, cells), (row, u), left),
                    load(gates, (row, size + u), left),
                )
                candidate = load(gates, (row, 2 * size + u), left)
                output = load(gates, (row, 3 * size + u), left)
                new = forget * cell + input * candidate
                squashed = tanh(minimum(maximum(new, low), high))
                dnew = _flushed(load(dcell, (rank, u), left) + dh * output * (1 - squashed * squashed))
                dnew = where((new <= low) | (new >= high), vector(0, np.float32), dnew)
                store(gates, (row, u), dnew * candidate * input * (1 - input), left)
                store(gates, (row, size + u), dnew * cell * forget * (1 - forget), left)
                store(gates, (row, 2 * size + u), dnew * input * (1 - candidate * candidate), left)
                store(gates, (row, 3 * size + u), dh * squashed * output * (1 - output), left)
                store(dcell, (rank, u), dnew * forget, left)
        wait(me)
        multiply(dhidden[first:last], gates[top + first :], matrix, 1, projected, False, step)
