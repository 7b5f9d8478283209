"""How long a cluster takes to become ready, beside stock ipyparallel: `python -m lbref.bench.startup`."""

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile

# Each program runs in a new process, and times everything from its import to an answer from every rank.
PROGRAMS = {
    "lbref": """
import lbref.parallel
with lbref.parallel.Cluster({size}) as cluster:
    cluster.run(lambda comm: comm.rank)
    ready = time.perf_counter()
""",
    "ipyparallel": """
import ipyparallel
with ipyparallel.Cluster(engines="mpi", n={size}) as client:
    client[:].apply_sync(lambda: None)
    ready = time.perf_counter()
""",
}


def startup_seconds(size: int = 4, repeats: int = 3) -> dict[str, float]:
    """The median time to `size` ready ranks, for "lbref" and for "ipyparallel" with its defaults."""
    seconds: dict[str, list[float]] = {name: [] for name in PROGRAMS}
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    with tempfile.TemporaryDirectory() as profile:
        for _ in range(repeats):
            for name, body in PROGRAMS.items():
                program = (
                    f"import time; start = time.perf_counter(){body.format(size=size)}print(ready - start)"
                )
                environment = os.environ | {"IPYTHONDIR": profile, "PATH": path}
                done = subprocess.run(
                    [sys.executable, "-c", program], env=environment, capture_output=True, text=True
                )
                if done.returncode:
                    raise RuntimeError(f"{name}'s cluster did not start:\n{done.stderr}")
                seconds[name].append(float(done.stdout.split()[-1]))
    return {name: statistics.median(times) for name, times in seconds.items()}


if __name__ == "__main__":
    ours, stock = startup_seconds().values()
    print(f"4 ranks ready: lbref {ours:.2f} s, stock ipyparallel {stock:.2f} s, ratio {ours / stock:.2f}")
