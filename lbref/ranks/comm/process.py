"""This process as a rank: under mpiexec or srun, or as an engine of a cluster."""

import atexit
import functools
import os
import sys
import time
from collections import Counter
from typing import Any

from .communicator import Communicator
from .endpoint import Endpoint
from .errors import DeadlockError, PeerFailed, ipython_shell

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")

#: Where launchers say how many processes they started. mpiexec comes first, since it may run inside srun.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

_node = {"rank": 0}


@functools.cache
def world() -> Communicator:
    """The communicator of all the processes that were launched together. Every one of them must call it.

    The first call starts MPI and gives this rank its share of the node's cores. From then on
    an uncaught exception on one rank ends them all. Without a launcher the world has one rank.
    """
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError("no MPI library was found: load your site's, or install lbref[mpi]") from error
    from .mpi import MPITransport

    check_launch(MPI, next((int(os.environ[name]) for name in SIZE_VARIABLES if name in os.environ), 1))
    node: Any = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    cores = set().union(*node.allgather(usable_cores()))
    if node.size > 1:
        share_cores(max(1, min(len(usable_cores()), len(cores) // node.size)))
    _node["rank"] = node.rank
    cuda_aware = os.environ.get("LBREF_CUDA_AWARE_MPI") == "1"
    endpoint = Endpoint(MPITransport(MPI.COMM_WORLD, crowded=node.size > len(cores), cuda_aware=cuda_aware))
    if shell := ipython_shell():
        _watch_cells(endpoint, shell)
    elif MPI.COMM_WORLD.size > 1:
        _watch_script(endpoint, MPI.COMM_WORLD)
    return Communicator(endpoint)


def check_launch(MPI: Any, launched: int) -> None:
    """An MPI library that cannot speak to its launcher makes every process rank 0 of 1, and says nothing."""
    if MPI.COMM_WORLD.size < launched:
        library = " ".join(MPI.Get_library_version().splitlines()[0].split())
        raise RuntimeError(
            f"{launched} ranks were launched, but this one is in a world of {MPI.COMM_WORLD.size}: "
            f"the launcher must belong to the MPI library that mpi4py loads ({library}). "
            "For srun, see `srun --mpi=list`: MPICH usually needs --mpi=pmi2, and Open MPI --mpi=pmix."
        )


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def share_cores(threads: int) -> None:
    """Limit the math libraries, loaded or not, unless the user has chosen a thread count."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    from threadpoolctl import threadpool_limits

    threadpool_limits(threads)
    numba = sys.modules.get("numba")
    for name in THREAD_VARIABLES:
        if numba and name == "NUMBA_NUM_THREADS":  # once loaded, it objects to a change of its variable
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        else:
            os.environ.setdefault(name, str(threads))


def rank_on_node() -> int:
    """Which of this node's ranks this process is, once ``world()`` has run. It decides the rank's GPU."""
    return _node["rank"]


def _watch_cells(endpoint: Endpoint, shell: Any) -> None:
    """For ipyparallel's own %%px: a cell that fails releases the other ranks, and the next starts afresh."""

    times_run: Counter[str] = Counter()

    def before(info: Any) -> None:
        times_run[info.raw_cell] += 1
        endpoint.begin((info.raw_cell, times_run[info.raw_cell]))

    def after(result: Any) -> None:
        if result is not None and not result.success:
            endpoint.fail(result.error_before_exec or result.error_in_exec)

    shell.events.register("pre_run_cell", before)
    shell.events.register("post_run_cell", after)


def _watch_script(endpoint: Endpoint, mpi_world: Any) -> None:
    """MPI waits at exit for all ranks, so a rank that raises or leaves early would hang the rest."""
    show = sys.excepthook

    def abort(kind: Any, error: BaseException, trace: Any) -> None:
        print(f"rank {endpoint.rank} of {mpi_world.size} failed:", file=sys.stderr)
        show(kind, error, trace)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # the launcher drops output that it has not forwarded when the abort arrives
        mpi_world.Abort(1)

    def finish() -> None:
        if sys.modules["mpi4py.MPI"].Is_finalized():
            return
        try:
            endpoint.finish()
        except (DeadlockError, PeerFailed) as error:
            abort(type(error), error, None)

    sys.excepthook = abort
    atexit.register(finish)
