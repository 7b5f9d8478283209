"""Finding the layer that a NaN or an infinity comes from. A step looks only once it has seen one."""

from collections.abc import Collection, Mapping
from math import isfinite, sqrt
from typing import Any

import numpy as np

from ..layers import Input, Layer
from ..schedule import Engine, Execution, Run
from ..schedule.compile.steps import BACKWARD
from .batches import reader


def squares(engine: Engine, keys: Collection[str]) -> dict[str, float]:
    """For each weight, the sum of squares of its gradient or its next running statistic, in float64."""
    backend, placement, block, terms = engine.backend, engine.placement, engine.state.store.gradients, []
    for key in keys:
        x = backend.download(block[key]).reshape(-1)
        terms.append(float(np.einsum("i,i", x, x, dtype=np.float64)) / max(placement.copies(key), 1))
    return dict(zip(keys, placement.totals(terms)))


def gradient_norm(engine: Engine, keys: Collection[str]) -> float:
    return sqrt(sum(squares(engine, keys).values()))


def require_finite(engine: Engine, keys: Collection[str]) -> None:
    if faulty := [key for key, square in squares(engine, keys).items() if not isfinite(square)]:
        network, key = engine.network, faulty[-1]
        what = f"the gradient of {key}" if network.weights[key].trainable else f"the next value of {key}"
        raise _error(network.name(network.owners[key][0]), f"{what} is not finite")


def require_finite_step(engine: Engine, execution: Execution, arrays: Mapping[str, Any], loss: float) -> None:
    """Fused kernels keep little, so the batch is run again with every layer's output kept."""
    network, graph = engine.network, execution.graph
    keys = [*graph.gradients, *graph.updates]
    if isfinite(loss) and all(map(isfinite, squares(engine, keys).values())):
        return
    with np.errstate(all="ignore"):
        request = execution.schedule.request
        run = Run(
            engine, arrays, request, lambda _, study, batch: reader(engine, [study]).moved(batch)
        ).forward()
        if origin := _origin(run, request.loss_layers(network)):
            raise origin
        for frame in run.steps() if isfinite(loss) else ():
            gradients = frame.weight_gradients | {
                name: x for name, x in frame.input_gradients.items() if name not in network.inputs
            }
            faulty = [name for name, x in gradients.items() if not np.isfinite(x).all()]
            if frame.phase == BACKWARD and faulty:
                raise _error(
                    frame.layer, f"its backward pass gives {faulty[0]} a gradient that is not finite"
                )
    require_finite(engine, keys)
    raise _error("objective", f"the loss is {loss}, though every term of it is finite")


def _origin(run: Run, layers: Collection[Layer]) -> FloatingPointError | None:
    """Follow outputs that are not finite back from the loss. A NaN that is never read is no fault."""
    path: list[str] = []
    while layer := next((x for x in layers if not np.isfinite(run.activation(x)).all()), None):
        path.append(run.network.name(layer))
        layers = layer.parents
    if not path:
        return None
    if isinstance(run.network.layers[path[-1]], Input):
        reader = f", which reaches {path[-2]} first" if path[1:] else ""
        return _error(path[-1], f"this input holds a NaN or an infinity in {run.network.dtype}{reader}")
    return _error(path[-1], "its output is not finite, though its parents' outputs are")


def _error(layer: str, problem: str) -> FloatingPointError:
    return FloatingPointError(f"{layer}: {problem}. The step was not taken, so the model is as it was")
