"""Calibration: the ranges that an LSTM's 8-bit codes have to cover."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .layers import LSTM, Layer
from .model import Model
from .ops import Array
from .ops.base import require


def quantize(model: Model, data: Any, layers: Sequence[str | Layer] | None = None) -> Model:
    """A copy of ``model``, for inference, whose LSTMs (or just ``layers``) multiply in int8.

    ``data`` is a typical batch, or a list or an iterator of dicts. A later input that lies outside the range
    seen here is clipped to it.
    """
    network = model.network
    if layers is None:
        layers = [layer for layer in network.names if isinstance(layer, LSTM)]
    lstms = [network.layer(which) for which in ([layers] if isinstance(layers, str | Layer) else layers)]
    require(lstms, "there is no LSTM to quantize")
    others = [network.name(layer) for layer in lstms if not isinstance(layer, LSTM)]
    require(not others, f"only an LSTM has an int8 form, not {', '.join(others)}")
    # Every range holds 0. A hidden state is a sigmoid times a tanh, unless it is the initial one.
    ranges = {lstm: np.array([[0.0, 0.0], [-1.0, 1.0]]) for lstm in lstms}
    steps = dict.fromkeys(lstms, 0)
    several = isinstance(data, Iterator) or (
        isinstance(data, list | tuple) and data and isinstance(data[0], Mapping)
    )
    for batch in data if several else [data]:
        for lstm in lstms:
            x, hidden = _operands(model, lstm, batch)
            steps[lstm] += len(x)
            for bounds, values in zip(ranges[lstm], (x, hidden)):
                bounds[:] = values.min(initial=bounds[0]), values.max(initial=bounds[1])
    for lstm in lstms:
        require(steps[lstm], f"{network.name(lstm)}: the data has no step to calibrate on")
    return model.copy(int8=network.int8 | {network.name(lstm): ranges[lstm].tolist() for lstm in lstms})


def _operands(model: Model, lstm: Layer, batch: Any) -> tuple[Array, Array]:
    """An LSTM's input at the steps that are not padding, and its initial hidden state."""
    parents = lstm.operands[:3]
    names = {p: model.network.name(p) for p in parents if p is not None}
    arrays = model.predict(batch, outputs=list(names))
    found: Any = {p: np.moveaxis(arrays[name], p.batch_axis, 0) for p, name in names.items()}
    x, hidden, lengths = map(found.get, parents)
    valid = np.arange(x.shape[1]) < (np.full(len(x), x.shape[1]) if lengths is None else lengths)[:, None]
    return x[valid], np.zeros(0) if hidden is None else hidden
