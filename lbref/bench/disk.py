"""A 3-d CNN trained from a large HDF5 file, beside the same from memory: `python -m lbref.bench.disk`."""

import argparse
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .. import zoo
from ..layers import ParallelStrategy
from ..parallel import Cluster, Local
from ..training import SGD
from ..viz.style import Table

SIZE, WIDTH, BATCH = 64, 8, 4
#: The samples that are timed in memory. So few stay in the CPU's cache in part, which favours them.
IN_MEMORY = 32


def write(path: Path, samples: int) -> None:
    """The same few fields again and again, since making them takes longer than training on them."""
    few = zoo.fields(BATCH, SIZE)
    with h5py.File(path, "w") as file:
        for name, x in few.items():
            stored = file.create_dataset(name, (samples, *x.shape[1:]), x.dtype)
            for start in range(0, samples, BATCH):
                stored[start : start + BATCH] = x[: samples - start]


def measure(comm: Any, path: Path) -> tuple[float, float, int]:
    """Samples a second from memory and in a shuffled epoch of the file, and this process's peak bytes."""
    strategy = comm and ParallelStrategy(depth_groups=comm.size)
    model, optimizer = zoo.cosmoflow(SIZE, WIDTH).model(comm=comm, parallel_strategy=strategy), SGD(1e-3)

    def speed(data: Any, epochs: int) -> float:
        start = time.perf_counter()
        model.fit(data, optimizer, epochs, BATCH, progress=False)
        return epochs * data["field"].shape[0] / (time.perf_counter() - start)

    with h5py.File(path) as file:
        memory = {name: x[:IN_MEMORY] for name, x in file.items()}
        if comm:  # or each epoch would hash all of it, as no long epoch would
            memory["field"] = _own_slab(model, memory["field"])
        speed(memory, 1)
        before, from_file, after = speed(memory, 8), speed(file, 1), speed(memory, 8)
    return (before + after) / 2, from_file, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _own_slab(model: Any, x: np.ndarray) -> Local:
    box = model.box("field", x.shape)
    return Local(x[box].copy(), box, x.shape)


def compare(path: Path, ranks: int) -> tuple[Any, ...]:
    if ranks == 1:
        memory, file, peak = measure(None, path)
    else:
        with Cluster(ranks, threads=1) as cluster:
            results = cluster.run(measure, path)
        memory, file, peak = *results[0][:2], max(result[2] for result in results)
    return ranks, memory, file, f"{file / memory:.0%}", peak / 1e6, path.stat().st_size / peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4096, help="of 1 MiB each, in a temporary folder")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="that split the depth")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write(file := Path(folder) / "fields.h5", options.samples)
        header = "ranks", "samples/s from memory", "from the file", "ratio", "peak MB", "file / peak"
        print(Table(header, [compare(file, ranks) for ranks in options.ranks]))
