"""The code that runs on the engines. `main` takes `FOLDER SIZE [ipengine's options]`."""

import faulthandler
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..comm import world
from ..comm.errors import Failure
from . import shipping


@dataclass(frozen=True)
class Outcome:
    """How a run ended on one rank."""

    result: bytes | None
    failure: Failure | None
    next_epoch: int


def identify() -> tuple[int, int]:
    return world().rank, world().size


def run_rank(parcel: bytes, name: str, epoch: int, paths: list[str], folder: str) -> Outcome:
    comm = world()
    endpoint, running = comm.endpoint, True

    def interrupt(*_: object) -> None:
        nonlocal running
        if endpoint.stepping and not endpoint.asked_to_stop:
            endpoint.asked_to_stop = True
        elif running:  # once only, and never while the reply is being made
            running = False
            raise KeyboardInterrupt

    result = failure = None
    try:
        signal.signal(signal.SIGINT, interrupt)  # the engine puts its own handler back after each request
        endpoint.begin(name, epoch)
        endpoint.link(comm.members, "to begin")  # after a failure, which spares the first collective a wait
        comm.traffic.reset()
        sys.path += [path for path in paths if path not in sys.path]
        if Path(folder).is_dir():
            os.chdir(folder)
        function, args, kwargs = shipping.unpack(parcel)
        result = shipping.pack(function(comm, *args, **kwargs))
        endpoint.finish()
        running = False
    except BaseException as error:
        running = False
        failure = Failure.of(error)
        endpoint.fail(error)
    return Outcome(result, failure, endpoint.epoch + bool(endpoint.failures))


def main() -> None:
    folder, size, options = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    # No front end can reach an engine's debugger, and loading it takes a sixth of the start-up.
    sys.modules["debugpy.server"] = None  # type: ignore[assignment]
    import psutil
    from ipyparallel.engine.app import IPEngine
    from ipyparallel.engine.kernel import IPythonParallelKernel
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != size:
        library = " ".join(MPI.Get_library_version().splitlines()[0].split())
        sys.exit(
            f"asked for {size} ranks, but this one is in a world of {MPI.COMM_WORLD.size}: "
            f"the launcher must belong to the MPI library that mpi4py loads ({library})"
        )
    # MPICH removes its shared memory only on a clean exit. Once all have mapped it, the name can go.
    MPI.COMM_WORLD.Barrier()
    for mapping in psutil.Process().memory_maps() if psutil.LINUX else []:
        if mapping.path.startswith("/dev/shm/mpich_shm_"):
            Path(mapping.path).unlink(missing_ok=True)

    with (folder / f"stack-{MPI.COMM_WORLD.rank}").open("w") as stack:
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)

        # ipyparallel leaves signals to a second process for each engine, which doubles the start-up time.
        def signal_request(stream: Any, ident: Any, request: Any) -> None:
            number = request["content"]["sig"]
            signal.pthread_kill(main_thread, getattr(signal, number) if isinstance(number, str) else number)
            kernel = IPythonParallelKernel.instance()
            kernel.session.send(stream, "signal_reply", {"status": "ok"}, parent=request, ident=ident)

        main_thread = threading.get_ident()
        IPythonParallelKernel.signal_request = staticmethod(signal_request)
        IPythonParallelKernel.control_msg_types.append("signal_request")

        while not (connection := folder / "engine.json").exists():  # the controller starts meanwhile
            time.sleep(0.01)
        IPEngine.launch_instance(
            [
                "--mpi",
                f"--file={connection}",
                f"--profile-dir={folder}",
                "--IPEngine.enable_nanny=False",
                *options,
            ]
        )
