"""Networks that people download. lbref and the ONNX runtimes read the file that PyTorch exports."""

import functools
import hashlib
import importlib
import os
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import lbref as lb

from ..zoo import Blueprint
from . import contenders
from .race import Contender, Track
from .results import OURS, Row
from .worker import Worker, WorkerFailed
from .workload import Workload

LIBRARIES = "torch", "torchvision", "transformers", "onnxscript"


@dataclass(frozen=True)
class Imported(Blueprint):
    weights: Any = None

    def model(self, **keywords: Any) -> lb.Model:
        return super().model(weights=self.weights, **keywords)


@functools.lru_cache(1)
def imported(path: Path, training: bool) -> Imported:
    with warnings.catch_warnings(action="ignore"):  # of which initializers train
        model = lb.import_onnx(path, exported_for_training=training, backend="reference")
    y = model.layers["y"]
    loss = lb.SoftmaxCrossEntropy(y, lb.Input((), dtype="int64", name="label")) if training else None
    return Imported((y,), loss, weights=model.weights)


def _in_torch(function: str, *arguments: Any, **options: Any) -> Any:
    """Only a worker may import PyTorch."""
    return getattr(importlib.import_module(f"{__package__}.torch_networks"), function)(*arguments, **options)


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("LBREF_CACHE") or platformdirs.user_cache_path("lbref"), "networks")


def exported(network: str, training: bool, threads: int) -> Path:
    """The ONNX file. It is kept in lbref's cache, since an export takes longer than a race."""
    recipe = Path(__file__).with_name("torch_networks.py").read_text(), *map(metadata.version, LIBRARIES)
    folder = cache_folder()
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]
    path = folder / f"{network}-{'train' if training else 'predict'}-{digest}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as unfinished, closing(Worker(threads)) as worker:
            worker.call(_in_torch, "export", network, training, Path(unfinished, path.name))
            Path(unfinished, path.name).replace(path)
    return path


def speed(
    network: str, batch_size: int, task: str, targets: Mapping[str, float], track: Track, name: str
) -> list[Row]:
    settings, training = track.settings, task == "train"
    if missing := [library for library in LIBRARIES if not find_spec(library)]:
        return [Row(name, skipped=f'it needs {", ".join(missing)}: pip install "lbref[oracles]"')]
    if settings.backend == "cudnn":
        return [Row(name, skipped="its peers run on the CPU")]
    try:
        path = exported(network, training, settings.threads)
        workload = Workload(partial(imported, path, training), batch_size, task)
        batch = workload.batch()
    except (WorkerFailed, NotImplementedError) as error:
        return [Row(name, failures={OURS: str(error)})]

    images, torch = batch["x"].ndim == 4, partial(_in_torch, "entry", network, batch)
    field: dict[str, Contender] = {
        own: partial(contenders.lbref, workload, own) for own in contenders.OWN_PEERS
    }
    field["torch"] = torch
    if images:
        field["torch channels last"] = partial(torch, channels_last=True)
    if settings.compile:
        field["torch compiled"] = partial(torch, channels_last=images, compiled=True)
    if not training:
        field |= {
            who: partial(run, path, batch, settings.threads) for who, run in contenders.RUNTIMES.items()
        }
    field = {who: contender for who, contender in field.items() if who.split()[0] in settings.vs}
    row = track.race(name, {OURS: partial(contenders.lbref, workload, settings.backend), **field})
    row.gflops = row.ours and workload.flops() / row.ours / 1e6
    return row.split(targets)
