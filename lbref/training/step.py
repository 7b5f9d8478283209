"""A step happens whole or not at all: all that can fail comes first, and then the model changes."""

from collections.abc import Mapping
from math import isfinite, sqrt
from typing import Any

import numpy as np

from ..backend import Call
from ..layers import Layer, ancestry
from ..ops.base import require
from ..schedule import Engine, Execution, Gradients, Request, Weights
from ..schedule.compile.request import sample_count
from ..schedule.runtime.signals import Uninterrupted
from .base import Optimizer
from .nonfinite import gradient_norm, require_finite, require_finite_step


def training_request(engine: Engine, results: tuple[Layer, ...], optimizer: Any = None) -> Request:
    request = Request(results, True, True, (None,), engine.state.frozen)
    request = optimizer.amend(engine, request) if optimizer else request
    require(request.loss(engine.network), "training needs a model that was given a loss=, or lb.Minimize")
    return request


def shown_request(engine: Engine, training: bool | None, optimizer: Any = None) -> Request:
    """What ``describe`` and its like show: by default a training step, if the model can take one."""
    network, step = engine.network, Request((), objective=True)
    step = optimizer.amend(engine, step) if optimizer else step
    if not ((step.loss(network) and not network.int8) if training is None else training):
        return Request(network.outputs)
    trained = set(ancestry(step.loss_layers(network)))
    others = () if step.terms else tuple(layer for layer in network.outputs if layer not in trained)
    return training_request(engine, others, optimizer)


def train_step(
    engine: Engine, request: Request, arrays: Mapping[str, Any], optimizer: Optimizer
) -> tuple[Execution, float]:
    """The execution, with its results still in the arena, and the loss. An empty batch changes nothing."""
    execution = engine.prepared(request, arrays, optimizer)
    uses, keys = engine.uses, execution.schedule.trainable
    execution.process(execution.batch(arrays))
    loss, gradients, statistics = execution.measure()
    if sample_count(arrays):
        if not isfinite(loss + gradients + statistics):  # perhaps only because a square overflowed
            require_finite_step(engine, execution, arrays, loss)
            gradients = gradient_norm(engine, keys) ** 2
        move = optimizer.prepare(engine, keys, sqrt(gradients), execution)
        _commit(engine, uses, *[execution.commit] * bool(execution.graph.updates), move, engine.share(keys))
    return execution, loss


def apply_gradients(engine: Engine, gradients: Gradients, optimizer: Optimizer) -> None:
    network, state, weights = engine.network, engine.state, Weights(engine)
    frozen = optimizer.amend(engine, Request((), frozen=state.frozen)).frozen
    held = network.held(state.frozen)
    arrays, running = weights.checked(gradients.weights), weights.checked(gradients.running or {})
    arrays = {key: arrays[key] for key in network.trainable(frozen) if key in arrays}
    running = {key: value for key, value in running.items() if key not in held}
    if gradients.running is None:
        behind = [name for name, x in network.layers.items() if x.sketch.updates and name not in state.frozen]
        require(
            not behind,
            f"{', '.join(behind[:1])}: gradients alone would leave its running statistics behind. Give "
            "dataclasses.replace(run.backward(), weights=yours), which carries them, or freeze the layer",
        )
    with state.lock:
        engine.placement.agree("apply_gradients", arrays | running, state, optimizer)
        engine.uses += 1
        uses = engine.uses
        weights.upload(state.store.gradients, arrays | running)
        require_finite(engine, [*arrays, *running])
        move = optimizer.prepare(engine, tuple(arrays), gradient_norm(engine, arrays), None)
        _commit(engine, uses, lambda: weights.update(running), move, engine.share(tuple(arrays)))


def _commit(engine: Engine, uses: int, *moves: Call) -> None:
    with Uninterrupted(), np.errstate(all="ignore"):
        if engine.uses != uses:
            raise RuntimeError(
                "the model was run in the middle of its own step, as by a signal handler, so that step was "
                "dropped. A handler may save the model; to evaluate it, set a flag for the loop to see"
            )
        for move in moves:
            move()
        engine.state.step_count += 1
