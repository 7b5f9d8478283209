"""The cells of ``lbref.ops.recurrent`` as loops over all of time, forward and back.

Every entry of a tape is a vector of units. ``gates`` has axes (row, gate, unit). It arrives holding the
input's share, forward leaves the gates there, and backward their gradients. ``before`` is the hidden state
that each row started from. States have a row for each rank, and in backward they hold their gradients.
Weights are strips, which backward is given transposed.
"""

from typing import Any, NamedTuple

from lbref.ops import Array

from ..bfloat16 import rounded
from ..jit import helper, loop
from ..simd import LANES, load, maximum, minimum, sigmoid, store, tanh, where
from .instructions import vectors
from .strips import multiply
from .team import Member, join, running, share, top_row, wait


class Sequence(NamedTuple):
    """y or dy, flattened to (N T, H), and where each row belongs in it."""

    values: Array
    places: Array
    bfloat16: bool


@helper
def _hand_on(me: Member, step: int, hidden: Array, before: Array, y: Sequence) -> None:
    """Give the new hidden states to the output, and to the next step of the samples that have one."""
    top, after, going_on = me.starts[step] + me.first, top_row(me, step + 1, before), running(me, step + 1)
    units = share(me, hidden)
    for i in range(running(me, step)):
        for u in units:
            h = hidden[me.first + i, u]
            if y.bfloat16:
                h = hidden[me.first + i, u] = rounded(h)
            store(y.values, (y.places[top + i], u * LANES), h, y.values.shape[1] - u * LANES)
            if i < going_on:
                before[after + i, u] = h
    wait(me)


@helper
def _flushed(gradient: Any) -> Any:
    """A vanishing gradient would pass through the subnormal numbers, which a CPU multiplies very slowly."""
    return where(abs(gradient) < 1e-34, 0.0, gradient)


@helper
def _arriving(dhidden: Any, dy: Sequence, row: int, u: int) -> Any:
    """The gradient of a step's new hidden state: from the next step, and from the output."""
    return _flushed(dhidden + load(dy.values, (dy.places[row], u * LANES), dy.values.shape[1] - u * LANES))


class RNNTape(NamedTuple):
    gates: Array
    before: Array
    hidden: Array
    recurrent: Array


@loop
def rnn_forward(start: int, stop: int, plan: Any, tape: RNNTape, y: Sequence, relu: bool) -> None:
    me, (gates, before, hidden, recurrent) = join(start, stop, plan), vectors(tape)
    units = share(me, gates)
    for step in range(len(me.starts) - 1):
        count, top, kept = running(me, step), top_row(me, step, gates), top_row(me, step, before)
        multiply(me.multiplier, gates[top:], before[kept:], count, recurrent, units, True, step)
        for i in range(count):
            a, h = gates[top + i, 0], hidden[me.first + i]
            for u in units:
                a[u] = h[u] = maximum(a[u], 0.0) if relu else tanh(a[u])
        _hand_on(me, step, hidden, before, y)


@loop
def rnn_backward(start: int, stop: int, plan: Any, tape: RNNTape, dy: Sequence, relu: bool) -> None:
    me, (gates, _, dhidden, recurrent) = join(start, stop, plan), vectors(tape)
    units = share(me, gates)
    for step in range(len(me.starts) - 2, -1, -1):
        count, top = running(me, step), top_row(me, step, gates)
        for i in range(count):
            for u in units:
                h, dh = gates[top + i, 0, u], _arriving(dhidden[me.first + i, u], dy, top + i, u)
                gates[top + i, 0, u] = where(h > 0, dh, 0.0) if relu else dh * (1 - h * h)
        wait(me)
        multiply(me.multiplier, dhidden[me.first :], gates[top:], count, recurrent, units, False, step)


class GRUTape(NamedTuple):
    gates: Array
    before: Array
    hidden: Array
    extra: Array  # W_c h + b_c if linear before reset, and later its gradient; otherwise reset * h
    dseen: Array  # the gradient of reset * h
    gating: Array  # the weights of the reset and update gates
    recalling: Array  # those of the candidate


RESET, UPDATE, CANDIDATE = range(3)


@loop
def gru_forward(start: int, stop: int, plan: Any, tape: GRUTape, y: Sequence, linear: bool) -> None:
    me, (gates, before, hidden, extra, _, gating, recalling) = join(start, stop, plan), vectors(tape)
    units = share(me, gates)
    for step in range(len(me.starts) - 1):
        count, top, kept = running(me, step), top_row(me, step, gates), top_row(me, step, before)
        multiply(me.multiplier, gates[top:], before[kept:], count, gating, units, True, step)
        for i in range(count):
            for u in units:
                gates[top + i, RESET, u] = sigmoid(gates[top + i, RESET, u])
                gates[top + i, UPDATE, u] = sigmoid(gates[top + i, UPDATE, u])
        if linear:
            multiply(me.multiplier, extra[kept:], before[kept:], count, recalling, units, False, step)
        else:
            for i in range(count):
                for u in units:
                    extra[kept + i, u] = gates[top + i, RESET, u] * before[kept + i, u]
            wait(me)
            multiply(me.multiplier, gates[top:, CANDIDATE], extra[kept:], count, recalling, units, True, step)
        for i in range(count):
            for u in units:
                a, update = gates[top + i, CANDIDATE, u], gates[top + i, UPDATE, u]
                candidate = tanh(a + gates[top + i, RESET, u] * extra[kept + i, u] if linear else a)
                gates[top + i, CANDIDATE, u] = candidate
                hidden[me.first + i, u] = (1 - update) * candidate + update * before[kept + i, u]
        _hand_on(me, step, hidden, before, y)


@loop
def gru_backward(start: int, stop: int, plan: Any, tape: GRUTape, dy: Sequence, linear: bool) -> None:
    me, (gates, before, dhidden, extra, dseen, gating, recalling) = join(start, stop, plan), vectors(tape)
    units = share(me, gates)
    for step in range(len(me.starts) - 2, -1, -1):
        count, top = running(me, step), top_row(me, step, gates)
        for row in range(top, top + count):
            rank = me.first + row - top
            for u in units:
                reset, update, candidate = (
                    gates[row, RESET, u],
                    gates[row, UPDATE, u],
                    gates[row, CANDIDATE, u],
                )
                dnew = _arriving(dhidden[rank, u], dy, row, u)
                gates[row, CANDIDATE, u] = dcandidate = dnew * (1 - update) * (1 - candidate * candidate)
                gates[row, UPDATE, u] = dnew * (before[row, u] - candidate) * update * (1 - update)
                dhidden[rank, u] = dnew * update
                if linear:
                    gates[row, RESET, u] = dcandidate * extra[row, u] * reset * (1 - reset)
                    extra[row, u] = dcandidate * reset
        wait(me)
        if linear:
            multiply(me.multiplier, dhidden[me.first :], extra[top:], count, recalling, units, True, step)
        else:
            multiply(
                me.multiplier, dseen[me.first :], gates[top:, CANDIDATE], count, recalling, units, False, step
            )
            for i in range(count):
                for u in units:
                    reset, through = gates[top + i, RESET, u], dseen[me.first + i, u]
                    gates[top + i, RESET, u] = through * before[top + i, u] * reset * (1 - reset)
                    dhidden[me.first + i, u] += through * reset
            wait(me)
        multiply(me.multiplier, dhidden[me.first :], gates[top:], count, gating, units, True, step)


class LSTMTape(NamedTuple):
    gates: Array
    before: Array
    hidden: Array
    cell: Array
    cells: Array  # the cell state that each row started from
    inner: Array  # with a projection: what each row projected
    dinner: Array  # its gradient, for one step
    dprojected: Array  # the gradient of what came of it, for each row
    recurrent: Array
    projection: Array


@helper
def lstm_step(gates: Array, cell: Array, hidden: Array, units: range, bounds: Any) -> None:
    """One sample's step: the four sums become gates, and the states move on.

    In two loops, since a CPU overlaps the turns of a loop only if each is a short chain.
    """
    for u in units:
        gates[0, u], gates[1, u] = sigmoid(gates[0, u]), sigmoid(gates[1, u])
        gates[2, u], gates[3, u] = tanh(gates[2, u]), sigmoid(gates[3, u])
    for u in units:
        cell[u] = minimum(maximum(gates[1, u] * cell[u] + gates[0, u] * gates[2, u], bounds[0]), bounds[1])
        hidden[u] = gates[3, u] * tanh(cell[u])


@loop
def lstm_forward(start: int, stop: int, plan: Any, tape: LSTMTape, y: Sequence, bounds: Any) -> None:
    gates, before, hidden, cell, cells, inner, _, _, recurrent, projection = vectors(tape)
    me = join(start, stop, plan)
    units = share(me, gates)
    for step in range(len(me.starts) - 1):
        count, top, kept = running(me, step), top_row(me, step, gates), top_row(me, step, before)
        multiply(me.multiplier, gates[top:], before[kept:], count, recurrent, units, True, step)
        for i in range(count):
            rank = me.first + i
            for u in units:
                cells[kept + i, u] = cell[rank, u]
            lstm_step(
                gates[top + i],
                cell[rank],
                inner[kept + i] if len(projection) else hidden[rank],
                units,
                bounds,
            )
        if len(projection):
            wait(me)
            multiply(
                me.multiplier,
                hidden[me.first :],
                inner[kept:],
                count,
                projection,
                share(me, hidden),
                False,
                step,
            )
        _hand_on(me, step, hidden, before, y)


@loop
def lstm_backward(start: int, stop: int, plan: Any, tape: LSTMTape, dy: Sequence, bounds: Any) -> None:
    gates, _, dhidden, dcell, cells, _, dinner, dprojected, recurrent, projection = vectors(tape)
    me, (low, high) = join(start, stop, plan), bounds
    units, outputs = share(me, gates), share(me, dhidden)
    for step in range(len(me.starts) - 2, -1, -1):
        count, top = running(me, step), top_row(me, step, gates)
        if len(projection):
            for i in range(count):
                for u in outputs:
                    dprojected[top + i, u] = _arriving(dhidden[me.first + i, u], dy, top + i, u)
            wait(me)
            multiply(
                me.multiplier, dinner[me.first :], dprojected[top:], count, projection, units, False, step
            )
        for row in range(top, top + count):
            rank, a = me.first + row - top, gates[row]
            for u in units:
                dh = dinner[rank, u] if len(projection) else _arriving(dhidden[rank, u], dy, row, u)
                input, forget, candidate, output, cell = a[0, u], a[1, u], a[2, u], a[3, u], cells[row, u]
                new = forget * cell + input * candidate
                squashed = tanh(minimum(maximum(new, low), high))
                dnew = _flushed(dcell[rank, u] + dh * output * (1 - squashed * squashed))
                dnew = where((new <= low) | (new >= high), 0.0, dnew)
                a[0, u] = dnew * candidate * input * (1 - input)
                a[1, u] = dnew * cell * forget * (1 - forget)
                a[2, u] = dnew * input * (1 - candidate * candidate)
                a[3, u] = dh * squashed * output * (1 - output)
                dcell[rank, u] = dnew * forget
        wait(me)
        multiply(me.multiplier, dhidden[me.first :], gates[top:], count, recurrent, outputs, False, step)
