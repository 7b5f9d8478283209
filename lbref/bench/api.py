"""Choosing measurements by name, and running them."""

import os
import platform
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from ..backend import get_backend
from ..ops.base import as_tuple, require, require_count
from ..viz.progress import progress_bar
from . import measures
from .contenders import OWN_PEERS, RUNTIMES
from .race import Settings, Track
from .results import Results
from .suites import MEASURES, QUICK
from .workload import Workload

PEERS = (*OWN_PEERS, "torch", *RUNTIMES)


def workload_names(only: str | Sequence[str] = "all") -> list[str]:
    """The measurements that ``only`` selects: by suite ("gru"), name ("gru/small") or wildcard, or "all"."""
    names = []
    for pattern in as_tuple(only):
        found = [n for n in MEASURES if pattern in ("all", n.partition("/")[0]) or fnmatchcase(n, pattern)]
        suites = dict.fromkeys(name.partition("/")[0] for name in MEASURES)
        require(found, f"no benchmark matches {pattern!r}; the suites are {', '.join(suites)} and all")
        names += found
    return list(dict.fromkeys(names))


def run_bench(
    only: str | Sequence[str] | Mapping[str, Workload] = (),
    backend: Any = "auto",
    vs: str | Sequence[str] = ("reference",),
    threads: int | None = None,
    seconds: float = 1.0,
    compile: bool = False,
    progress: bool = False,
) -> Results:
    """Time lbref beside its peers, each in a process of its own.

    only: what ``workload_names`` takes, or {name: Workload} of your own. By default, a quick selection.
    vs: any of "reference", "numba", "onednn", "torch", "onnxruntime" and "openvino".
    threads: for each contender; by default, as many as the backend would use.
    seconds: how long each contender is timed on each workload.
    compile: whether torch.compile is a peer too. It takes up to a minute or two for each network.
    """
    if isinstance(only, Mapping):
        chosen = {name: partial(measures.speed, workload) for name, workload in only.items()}
    else:
        quick = list(measures.GPU_TARGETS) if backend == "cudnn" else QUICK
        chosen = {name: partial(MEASURES[name]) for name in workload_names(only or quick)}
    peers = as_tuple(vs)
    require(set(peers) <= set(PEERS), f"vs must be among {PEERS}, got {peers}")
    libraries = [peer for peer in peers if peer not in OWN_PEERS]
    for library in libraries:
        # OpenVINO's dependencies include a package that reports its use.
        what = "--no-deps openvino" if library == "openvino" else '"lbref[peers]"'
        require(find_spec(library), f"{library} is not installed: pip install {what}")
    require(0 < seconds < 3600, f"seconds must be above 0 and below 3600, got {seconds}")
    made = get_backend(backend)
    usual = int(made.about().get("threads") or os.cpu_count() or 1)
    threads = usual if threads is None else require_count("threads", threads)
    machine = {"cpu": _cpu(), "backend": backend if isinstance(backend, str) else made.name}
    for each in (*[partner.backend for partner in made.partners], made):
        machine |= each.about()
    machine["threads"] = str(threads)
    machine |= {library: metadata.version(library) for library in libraries}
    if "torch" in peers:
        machine["torch.compile"] = "a peer" if compile else "not timed"
    results = Results([], machine)
    with Track(Settings(backend, peers, threads, seconds, compile)) as track:
        for name in (bar := progress_bar(chosen, leave=False, disable=not progress)):
            bar.set_description(name)
            results.rows += chosen[name](track, name)
        if made.device == "cpu" and any(row.gflops for row in results.rows):
            results.peak = measures.matmul_peak(track)
    return results


def _cpu() -> str:
    return measures.cpu_info("model name") or platform.machine()
