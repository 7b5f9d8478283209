"""The zoo's VAE and GAN, which draw noise, against the same models written by hand in PyTorch."""

import importlib
from functools import partial
from typing import Any

from ..model import Model
from ..ops import Array
from ..training import Adam, Alternate, Minimize, Optimizer
from .contenders import announce, first_update
from .race import Track
from .results import OURS, Row
from .workload import ADAMW_RATE, EPS, Entry, Workload

PLAYERS = "discriminator", "generator"


def prepared(workload: Workload, backend: Any) -> tuple[Model, Optimizer]:
    model, adam = workload.build().model(backend=backend), partial(Adam, ADAMW_RATE, eps=EPS)
    if model.network.terms:
        return model, adam()
    return model, Alternate([Minimize(f"{name}_loss", adam(), weights=f"{name}.*") for name in PLAYERS])


def lbref(workload: Workload, backend: Any) -> Entry:
    """For the GAN, one step of each player."""
    (model, optimizer), batch = prepared(workload, backend), workload.batch()
    turns = optimizer.turns()
    kernels = [task.kernel for turn in turns for task in model.schedule(batch, optimizer=turn).tasks]
    announce("train_step" if len(turns) == 1 else "two train_steps", kernels)
    return first_update(
        lambda: [model.train_step(batch, optimizer) for _ in turns],
        model.gather_weights,
        model.network.trainable(),
    )


def first_noise(workload: Workload) -> list[Array]:
    """What lbref draws in each turn of that first step. It depends on the step's number alone."""
    (model, optimizer), batch, drawn = prepared(workload, "reference"), workload.batch(), []
    for turn in range(len(optimizer.turns())):
        model.engine.state.step_count = turn
        drawn.append(model.forward(batch).activation("noise"))
    return drawn


def pytorch(workload: Workload, **options: bool) -> Entry:
    """Only the worker may import PyTorch."""
    return importlib.import_module(f"{__package__}.torch_generative").entry(workload, **options)


def speed(workload: Workload, track: Track, name: str) -> list[Row]:
    settings, torch = track.settings, partial(pytorch, workload)
    field = {OURS: partial(lbref, workload, settings.backend)}
    if "torch" in settings.vs and settings.backend != "cudnn":
        field["torch"] = torch
        if not workload.has_images():
            field["torch packed"] = partial(torch, packed=True)
        else:
            field["torch channels last"] = partial(torch, channels_last=True)
            if settings.compile:
                field["torch compiled"] = partial(torch, channels_last=True, compiled=True)
    return track.race(name, field).split({} if settings.backend == "onednn" else workload.targets)
