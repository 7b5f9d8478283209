"""The recurrent cells. ``a`` is the input's share of the gates, W_ih x + b_ih."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .base import Array, Shape, require
from .calls import checked
from .scan import Parameters, Recurrent, State, Trace, initial, input_gradients
from .special import sigmoid


@dataclass(frozen=True)
class RNN(Recurrent):
    """h' = f(a + W_hh h + b_hh), where f is "tanh" or "relu"."""

    nonlinearity: str = "tanh"

    num_gates = 1
    declare_axes = Recurrent.declare_axes
    backward_needs = ("ih_matrix", "hh_matrix", "hh_bias")

    class Gates(NamedTuple):
        hidden: Array

    def __post_init__(self) -> None:
        known = self.nonlinearity in ("tanh", "relu")
        require(known, f'nonlinearity must be "tanh" or "relu", got {self.nonlinearity!r}')

    def step(self, a: Array, state: State, parameters: Parameters) -> tuple[State, Gates]:
        (hidden,), (matrix, bias) = state, parameters
        total = a + hidden @ matrix.T + bias
        hidden = np.tanh(total) if self.nonlinearity == "tanh" else np.maximum(total, 0)
        return (hidden,), self.Gates(hidden)

    def step_back(
        self, gates: Gates, state: State, parameters: Parameters, dnext: State
    ) -> tuple[Array, State, Parameters]:
        (hidden,), (matrix, _), (dhidden,) = state, parameters, dnext
        da = dhidden * (1 - gates.hidden**2 if self.nonlinearity == "tanh" else gates.hidden > 0)
        return da, (da @ matrix,), (da.T @ hidden, da.sum(axis=0))


@dataclass(frozen=True)
class GRU(Recurrent):
    """The gated recurrent unit. The rows of its weights are the reset, update and candidate blocks.

    reset = sigmoid(a_r + W_r h + b_r);  update = sigmoid(a_u + W_u h + b_u)
    candidate = tanh(a_c + reset * (W_c h + b_c))     if linear_before_reset, as in LBANN, cuDNN and PyTorch
    candidate = tanh(a_c + W_c (reset * h) + b_c)     otherwise, as in the textbook
    h' = (1 - update) * candidate + update * h
    """

    linear_before_reset: bool = True

    num_gates = 3
    declare_axes = Recurrent.declare_axes
    backward_needs = ("ih_matrix", "hh_matrix", "hh_bias")

    class Gates(NamedTuple):
        reset: Array
        update: Array
        candidate: Array
        recalled: Array  # the state's linear share of the candidate

    def step(self, a: Array, state: State, parameters: Parameters) -> tuple[State, Gates]:
        (hidden,), (matrix, bias) = state, parameters
        gated = 2 * hidden.shape[1]  # the rows of the reset and update gates
        both = sigmoid(a[:, :gated] + hidden @ matrix[:gated].T + bias[:gated])
        reset, update = both[:, : gated // 2], both[:, gated // 2 :]
        if self.linear_before_reset:
            recalled = hidden @ matrix[gated:].T + bias[gated:]
            candidate = np.tanh(a[:, gated:] + reset * recalled)
        else:
            recalled = (reset * hidden) @ matrix[gated:].T + bias[gated:]
            candidate = np.tanh(a[:, gated:] + recalled)
        return ((1 - update) * candidate + update * hidden,), self.Gates(reset, update, candidate, recalled)

    def step_back(
        self, gates: Gates, state: State, parameters: Parameters, dnext: State
    ) -> tuple[Array, State, Parameters]:
        (hidden,), (matrix, _), (dnew,) = state, parameters, dnext
        reset, update, candidate, recalled = gates
        gated = 2 * hidden.shape[1]
        # The gradients of the gates are taken before their nonlinearities.
        dcandidate = dnew * (1 - update) * (1 - candidate**2)
        dupdate = dnew * (hidden - candidate) * update * (1 - update)
        if self.linear_before_reset:
            seen, drecalled = hidden, dcandidate * reset
            dreset = dcandidate * recalled * reset * (1 - reset)
            through_candidate = drecalled @ matrix[gated:]
        else:
            seen, drecalled = reset * hidden, dcandidate
            dseen = drecalled @ matrix[gated:]
            dreset = dseen * hidden * reset * (1 - reset)
            through_candidate = dseen * reset
        dgates = np.hstack([dreset, dupdate])
        dhidden = dnew * update + dgates @ matrix[:gated] + through_candidate
        dmatrix = np.vstack([dgates.T @ hidden, drecalled.T @ seen])
        dbias = np.hstack([dgates, drecalled]).sum(axis=0)
        return np.hstack([dgates, dcandidate]), (dhidden,), (dmatrix, dbias)


@dataclass(frozen=True)
class LSTM(Recurrent):
    """Long short-term memory. The rows of its weights are the input, forget, candidate and output blocks.

    input, forget, output = sigmoid(a + W_hh h + b_hh);  candidate = tanh(the same, in its own rows)
    cell' = forget * cell + input * candidate, held within ``cell_clip``: a bound, or (low, high)
    h' = output * tanh(cell'), times ``projection`` (P, H) if given; hidden states and y then have size P.
    """

    cell_clip: float | tuple[float, float] | None = None

    num_gates = 4
    declare_axes = Recurrent.declare_axes
    backward_needs = ("ih_matrix", "hh_matrix", "hh_bias", "projection")

    class Gates(NamedTuple):
        input: Array
        forget: Array
        candidate: Array
        output: Array
        cell: Array

    def __post_init__(self) -> None:
        low, high = self.bounds
        require(low < high, f"cell_clip must be a positive bound or (low, high), got {self.cell_clip}")

    @property
    def bounds(self) -> tuple[float, float]:
        clip: Any = np.inf if self.cell_clip is None else self.cell_clip
        low, high = clip if np.iterable(clip) else (-clip, clip)
        return float(low), float(high)

    def step(self, a: Array, state: State, parameters: Parameters) -> tuple[State, Gates]:
        (hidden, cell), (matrix, bias, *projection) = state, parameters
        i, f, g, o = np.hsplit(a + hidden @ matrix.T + bias, 4)
        input, forget, candidate, output = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        cell = np.clip(forget * cell + input * candidate, *self.bounds)
        hidden = output * np.tanh(cell)
        if projection:
            hidden = hidden @ projection[0].T
        return (hidden, cell), self.Gates(input, forget, candidate, output, cell)

    def step_back(
        self, gates: Gates, state: State, parameters: Parameters, dnext: State
    ) -> tuple[Array, State, Parameters]:
        (hidden, cell), (matrix, _, *projection), (dhidden, dcell) = state, parameters, dnext
        input, forget, candidate, output, new_cell = gates
        squashed = np.tanh(new_cell)
        dprojection = [dhidden.T @ (output * squashed)] if projection else []
        if projection:
            dhidden = dhidden @ projection[0]
        low, high = self.bounds
        dcell = np.where(
            (new_cell <= low) | (new_cell >= high), 0, dcell + dhidden * output * (1 - squashed**2)
        )
        dinput = dcell * candidate * input * (1 - input)
        dforget = dcell * cell * forget * (1 - forget)
        dcandidate = dcell * input * (1 - candidate**2)
        doutput = dhidden * squashed * output * (1 - output)
        da = np.hstack([dinput, dforget, dcandidate, doutput])
        return da, (da @ matrix, dcell * forget), (da.T @ hidden, da.sum(axis=0), *dprojection)

    @checked
    def forward(
        self,
        x: Array,
        ih_matrix: Array,
        hh_matrix: Array,
        ih_bias: Array,
        hh_bias: Array,
        hidden: Array | None = None,
        lengths: Array | None = None,
        cell: Array | None = None,
        projection: Array | None = None,
    ) -> tuple[State, Trace]:
        state = initial(hidden, x, hh_matrix.shape[1]), initial(cell, x, len(hh_matrix) // 4)
        parameters = (hh_matrix, hh_bias) if projection is None else (hh_matrix, hh_bias, projection)
        return self.scan(x, ih_matrix, ih_bias, parameters, state, lengths)

    def backward(
        self, saved: Trace, dy: Array, dhidden: Array | None = None, dcell: Array | None = None
    ) -> tuple[Array | None, ...]:
        da, (dhidden, dcell), dparameters = self.scan_back(saved, dy, dhidden, dcell)
        dhh_matrix, dhh_bias, dprojection = (*dparameters, None)[:3]
        dx, dih_matrix, dih_bias = input_gradients(saved, da)
        return dx, dih_matrix, dhh_matrix, dih_bias, dhh_bias, dhidden, None, dcell, dprojection

    def output_shapes(self, x: Shape, ih_matrix: Shape, hh_matrix: Shape, *others: Any) -> tuple[Shape, ...]:
        return (*super().output_shapes(x, ih_matrix, hh_matrix, *others), (x[0], hh_matrix[0] // 4))
