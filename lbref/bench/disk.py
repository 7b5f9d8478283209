"""A 3-d CNN trained from a large HDF5 file, beside the same from memory: `python -m lbref.bench.disk`."""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .. import zoo
from ..layers import ParallelStrategy
from ..model import Model
from ..parallel import Cluster, Local
from ..schedule.runtime.stored import Stored
from ..training import SGD
from ..viz.style import Table

SIZE, WIDTH, BATCH = 64, 8, 4
#: Memory and file take so many turns, on so many samples each.
ROUNDS, TIMED = 7, 32


def write(path: Path, samples: int) -> None:
    """The same few fields again and again, since making them takes longer than training on them."""
    few = zoo.fields(BATCH, SIZE)
    with h5py.File(path, "w") as file:
        for name, x in few.items():
            stored = file.create_dataset(name, (samples, *x.shape[1:]), x.dtype)
            for start in range(0, samples, BATCH):
                stored[start : start + BATCH] = x[: samples - start]
    os.sync()  # or the disk would still be busy during the timing.


def build(comm: Any) -> Model:
    strategy = comm and ParallelStrategy(depth_groups=comm.size)
    return zoo.cosmoflow(SIZE, WIDTH).model(comm=comm, parallel_strategy=strategy)


def peak_bytes(comm: Any, path: Path) -> int:
    """This process's largest resident size, by the end of a shuffled epoch of the whole file."""
    with h5py.File(path) as file:
        build(comm).fit(file, SGD(1e-3), 1, BATCH, progress=False)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def speeds(comm: Any, path: Path) -> tuple[float, float]:
    """The median samples a second from memory, and from new places all over the file."""
    model, optimizer, rng = build(comm), SGD(1e-3), np.random.default_rng(0)

    def speed(data: Any) -> float:
        start = time.perf_counter()
        model.fit(data, optimizer, 1, BATCH, progress=False)
        return TIMED / (time.perf_counter() - start)

    with h5py.File(path) as file:
        memory = {name: x[:TIMED] for name, x in file.items()}
        box, shape = model.box("field", memory["field"].shape), memory["field"].shape
        if comm:  # or the ranks would hash it, which a long epoch would not notice
            memory["field"] = Local(memory["field"][box].copy(), box, shape)
        speed(memory)
        turns, chosen = [], rng.choice(len(file["field"]), (ROUNDS, TIMED), replace=False)
        for sample in chosen.flat:  # the system may have dropped part of so large a file from its cache
            file["field"][sample]
        for samples in chosen:
            turns.append((speed(memory), speed({name: Stored(x).rows(samples) for name, x in file.items()})))
    return tuple(np.median(turns, axis=0).tolist())


def on(ranks: int, function: Callable[..., Any], path: Path) -> list[Any]:
    if ranks == 1:
        return [function(None, path)]
    with Cluster(ranks, threads=1) as cluster:
        return cluster.run(function, path)


def compare(path: Path, ranks: int) -> tuple[Any, ...]:
    peak, (memory, file) = max(on(ranks, peak_bytes, path)), on(ranks, speeds, path)[0]
    return ranks, memory, file, f"{file / memory:.0%}", peak / 1e6, path.stat().st_size / peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=3328, help="of 1 MiB each, in a temporary folder")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="that split the depth")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write(file := Path(folder) / "fields.h5", options.samples)
        header = "ranks", "samples/s from memory", "from the file", "ratio", "peak MB", "file / peak"
        print(Table(header, [compare(file, ranks) for ranks in options.ranks]))
