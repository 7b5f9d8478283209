"""The kinds of measurement. Each takes the track and a name, and gives rows."""

import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..backend import get_backend
from . import contenders
from .race import Contender, Settings, Track
from .results import OURS, Row
from .worker import Worker, WorkerFailed, environment
from .workload import Workload

Measure = Callable[[Track, str], list[Row]]
#: On a GPU, these take the place of the workloads' own targets. They are against eager PyTorch.
GPU_TARGETS = {"cnn/lenet5": 2, "gru/small": 2, "layers/characters": 2, "cnn/unet": 2, "cnn/resnet18": 1}
GPU_TARGETS |= {"gpt/64": 2, "gpt/384": 1}
#: "onednn" runs much the same library as PyTorch does, so it has these targets for a suite, and no others.
ONEDNN_TARGETS = {"cnn": 1, "gru": 1.5}


def cpu_info(field: str) -> str:
    """What Linux says of the CPU. Empty elsewhere."""
    info = Path("/proc/cpuinfo")
    found = re.search(rf"^{field}\s*: (.*)", info.read_text() if info.exists() else "", re.M)
    return found[1] if found else ""


def peers(workload: Workload, settings: Settings) -> Iterator[tuple[str, Contender]]:
    """Each way in which the chosen peers can run a workload."""
    on_gpu = settings.backend == "cudnn"
    torch = partial(contenders.pytorch, workload, "cuda" if on_gpu else "cpu")
    images = workload.has_images()
    for name in filter(settings.vs.__contains__, contenders.OWN_PEERS):
        yield name, partial(contenders.lbref, workload, name)
    if "torch" in settings.vs:
        yield "torch", torch
        if images:
            yield "torch channels last", partial(torch, channels_last=True)
        if settings.compile and workload.compiles:
            yield "torch compiled", partial(torch, channels_last=images, compiled=True)
        if on_gpu and not workload.one_layer and "lengths" not in workload.build().network.inputs:
            yield "torch CUDA graph", partial(torch, graphs=True)
            if images:
                yield "torch CUDA graph channels last", partial(torch, graphs=True, channels_last=True)
    if workload.task == "predict" and not (on_gpu or workload.precision):
        for name in filter(settings.vs.__contains__, contenders.RUNTIMES):
            yield name, partial(contenders.through_onnx, name, workload, settings.threads)


def speed(workload: Workload, track: Track, name: str, backend: Any = None) -> list[Row]:
    backend = backend or track.settings.backend
    ours = partial(contenders.lbref, workload, backend)
    row = track.race(name, dict([(OURS, ours), *peers(workload, track.settings)]), workload.precision)
    row.gflops = row.ours and workload.flops() / row.ours / 1e6
    if backend == "onednn":
        return row.split({"torch": ONEDNN_TARGETS.get(name.partition("/")[0]), "torch compiled": None})
    on_gpu = {"torch": GPU_TARGETS.get(name), "torch CUDA graph": None, "torch compiled": None}
    return row.split(on_gpu if track.settings.backend == "cudnn" else workload.targets)


def reduced(workload: Workload, needs: tuple[str, ...], track: Track, name: str) -> list[Row]:
    """A reduced precision against the peers' and against float32, if the CPU has one of ``needs``."""
    fast = get_backend(track.settings.backend).name in ("numba", "onednn")
    if not (fast and set(needs) & set(cpu_info("flags").split())):
        return [Row(name, skipped=f"it needs a fast backend on a CPU with {' or '.join(needs)}")]
    ours, full = (
        partial(contenders.lbref, w, track.settings.backend)
        for w in (workload, replace(workload, precision=None))
    )
    field: dict[str, Contender] = dict([(OURS, ours), ("float32", full), *peers(workload, track.settings)])
    return track.race(name, field, workload.precision).split(workload.targets)


def two_ranks(workload: Workload, track: Track, name: str, **keywords: Any) -> list[Row]:
    """Two ranks of one thread, against the peers that the targets name: one such rank, and PyTorch's DDP."""
    settings = track.settings
    field = {OURS: partial(contenders.lbref, workload, settings.backend, **keywords)}
    if "one rank" in workload.targets:
        field["one rank"] = partial(contenders.lbref, workload, settings.backend)
    if "torch" in workload.targets and "torch" in settings.vs:
        field["torch DDP"] = partial(contenders.pytorch, workload, "cpu")
        field["torch DDP channels last"] = partial(contenders.pytorch, workload, "cpu", channels_last=True)
    ranks = {who: 1 if who == "one rank" else 2 for who in field}
    return track.race(name, field, ranks=ranks).split(workload.targets)


def split_gpt(
    workload: Workload, way: str, strategy: Any, track: Track, name: str, **options: Any
) -> list[Row]:
    """Two ranks of one thread under a ``strategy``, against PyTorch's ``way`` of doing the same on gloo."""
    settings = track.settings
    field = {
        OURS: partial(contenders.lbref, workload, settings.backend, parallel_strategy=strategy, **options)
    }
    if "torch" in settings.vs:
        field[f"torch {way}"] = partial(contenders.pytorch_gpt, workload, way, **options)
    return track.race(name, field, ranks=dict.fromkeys(field, 2)).split(workload.targets)


def fit_overhead(workload: Workload, batches: int, track: Track, name: str) -> list[Row]:
    epoch = partial(contenders.epoch, workload, track.settings.backend, batches)
    return track.race(name, {OURS: partial(epoch, True), "steps": partial(epoch, False)}).split(
        {"steps": 1 / 1.05}
    )


def growth(small: Workload, large: Workload, track: Track, name: str) -> list[Row]:
    """The time and the planned memory of ten times the work, against ten times those of the work."""
    backend, targets = track.settings.backend, {"10 small": 0.8}
    field = {OURS: partial(contenders.repeated, 1, large, backend)}
    times = track.race(name, field | {"10 small": partial(contenders.repeated, 10, small, backend)})
    one, ten = (w.build().model(backend=backend).memory_plan(w.batch()).peak / 1e6 for w in (small, large))
    return times.split(targets) + Row(name, "MB", ten, {"10 small": 10 * one}, what="the memory plan").split(
        targets
    )


def less_memory(workload: Workload, slowdown: float, track: Track, name: str, **options: Any) -> list[Row]:
    """The time and the planned memory of a step under ``Model``'s ``options``, against those without."""
    backend, net = track.settings.backend, workload.build()
    plain = partial(contenders.lbref, workload, backend)
    times = track.race(name, {OURS: partial(plain, **options), "plain": plain})
    less, whole = (net.model(backend=backend, **own).memory_plan(workload.batch()) for own in (options, {}))
    memory = Row(name, "MB", less.peak / 1e6, {"plain": whole.peak / 1e6}, what="the memory plan")
    return times.split({"plain": 1 / slowdown}) + memory.split({"plain": 2.5})


def peak_memory(workload: Workload, track: Track, name: str) -> list[Row]:
    """The most memory that a new process held, imports included, in three steps."""
    settings, row = replace(track.settings, compile=False), Row(name, "MB", what="a process's peak")
    for who, contender in [
        (OURS, partial(contenders.lbref, workload, settings.backend)),
        *peers(workload, settings),
    ]:
        with closing(Worker(settings.threads)) as worker:
            try:
                row.peers[who] = worker.call(_high_water_mark, contender)
            except WorkerFailed as error:
                row.failures[who] = str(error)
    row.ours = row.peers.pop(OURS, None)
    return row.split({"torch": 1})


def _high_water_mark(contender: Contender) -> float:
    step, _ = contender()
    step(), step()
    # Not getrusage, which counts the parent's memory at the fork.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def start_up(program: str, budget: float, track: Track, name: str, cold: bool = False) -> list[Row]:
    """Seconds for a new interpreter to run ``program``, with the disk cache of loops empty or filled."""
    row, settings = Row(name, "s", peers={"budget": budget}, target=1, what="a new process"), track.settings
    timed = f"import time; start = time.perf_counter(); {program}; print(time.perf_counter() - start)"
    command, times = [sys.executable, "-c", timed.replace("BACKEND", repr(settings.backend))], []
    with tempfile.TemporaryDirectory() as empty:
        variables = environment(settings.threads, **{"LBREF_CACHE": empty} if cold else {}) | {
            "LBREF_QUIET": "1"
        }
        for _ in range(1 if cold else 3):  # the median passes over a first run that had to fill the cache
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            if done.returncode:
                return [replace(row, failures={OURS: done.stderr.strip().rpartition("\n")[2]})]
            times.append(float(done.stdout))
    return [replace(row, ours=statistics.median(times), samples={OURS: times})]


def matmul_peak(track: Track, size: int = 1536) -> float | None:
    """GFLOP/s in the quickest of some large products."""
    row = track.race("peak", {OURS: partial(contenders.matmul, size)})
    return row.ours and 2 * size**3 / min(row.samples[OURS]) / 1e6
