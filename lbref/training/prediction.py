"""Inference: a batch at a time, and by a shortcut when one call is like the last."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..layers import Layer
from ..ops import Array
from ..schedule import Engine, Execution, Request
from ..schedule.compile.request import sample_count
from .batches import Batches, require_samples
from .forms import is_plain


class Shortcut(NamedTuple):
    """Reading a batch and finding its schedule can take as long as a small network does.

    Both depend only on the batch's ``outline``, so a call with the same one can go straight to the execution.
    """

    outline: Hashable
    execution: Execution
    inputs: list[str]
    outputs: list[str]


def outline(data: Any) -> Hashable:
    """The keys, shapes and dtypes of plain arrays. Anything else gives something that equals nothing."""
    pairs = data.items() if type(data) is dict else [(None, data)]
    return tuple([(name, x.shape, x.dtype) if type(x) is np.ndarray else object() for name, x in pairs])


def predict(engine: Engine, layers: tuple[Layer, ...], data: Any, batch_size: int) -> dict[str, Array]:
    call = layers, batch_size, outline(data)
    with engine.state.lock:
        if engine.shortcut and engine.shortcut.outline == call:
            _, execution, inputs, outputs = engine.shortcut
            arrays = data if type(data) is dict else dict.fromkeys(inputs, data)
            execution.schedule.check(arrays, engine.backend)
            engine.prepare(execution, arrays)
            return dict(zip(outputs, execution.infer([arrays[name] for name in inputs])))
    request = Request(layers)
    if is_plain(data) and sample_count(arrays := engine.read(request, data)) <= batch_size:
        return _one_batch(engine, request, arrays, call)
    pieces = []
    Batches(engine, [request], data, batch_size).each(lambda x: pieces.append(_one_batch(engine, request, x)))
    require_samples(pieces)
    axes = {engine.network.names[layer]: layer.batch_axis for layer in layers}
    return {name: np.concatenate([piece[name] for piece in pieces], axis) for name, axis in axes.items()}


def _one_batch(
    engine: Engine, request: Request, arrays: Mapping[str, Any], call: Hashable = None
) -> dict[str, Array]:
    network, layers = engine.network, request.results
    names = [network.names[layer] for layer in layers]
    with engine.state.lock:
        execution = engine.prepared(request, arrays)
        results = map(execution.whole, layers, execution.infer(execution.batch(arrays)))
        batch_first = not any(layer.batch_axis for layer in (*layers, *network.inputs.values()))
        if call and batch_first and engine.placement.size == 1 and len(execution.inputs) == len(arrays):
            engine.shortcut = Shortcut(call, execution, [feed.name for feed in execution.inputs], names)
        return dict(zip(names, results))
