"""The code that runs on the engines. `main` takes `FOLDER SIZE [ipengine's options]`."""

import ast
import faulthandler
import importlib
import linecache
import os
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from ..comm import Communicator, world
from ..comm.errors import Failure, ipython_shell
from ..comm.process import check_launch
from . import shipping

# How the notebook interrupts a rank. SIGINT itself would break an engine that is still unpacking its
# request, whereas this signal is ignored until `run_rank` is ready for it.
HALT = "SIGURG"


@dataclass(frozen=True)
class Outcome:
    """How a run ended on one rank."""

    result: bytes | None
    failure: Failure | None
    next_epoch: int


def identify() -> tuple[int, int, str]:
    return world().rank, world().size, socket.gethostname()


def run_cell(comm: Communicator, cell: str, name: str) -> None:
    """Run a `%%px` cell among the engine's variables, and show its last value."""
    from IPython.display import display

    shell = ipython_shell()
    source = shell.transform_cell(cell)
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    code = ast.parse(source, name)
    last = (
        code.body[-1] if code.body and not shell.displayhook.semicolon_at_end_of_expression(source) else None
    )
    if isinstance(last, ast.Expr):
        code.body.pop()
    exec(compile(code, name, "exec"), shell.user_ns)
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), name, "eval"), shell.user_ns)
        if value is not None:
            display(value)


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

    def halt(*_: object) -> None:
        if running:
            signal.raise_signal(signal.SIGINT)  # which code that must not be interrupted knows to defer

    result = failure = None
    try:
        signal.signal(signal.SIGINT, interrupt)  # the engine puts its own handler back after each request
        signal.signal(signal.Signals[HALT], halt)
        endpoint.begin(name, epoch)
        endpoint.link(comm.members, "to begin")  # after a failure, which spares the first collective a wait
        sys.path += [path for path in paths if path not in sys.path]
        if Path(folder).is_dir():
            os.chdir(folder)
        function, args, kwargs = shipping.unpack(parcel)
        if function is not run_cell:  # cells are parts of one program, whose traffic and requests carry on
            comm.traffic.reset()
        result = shipping.pack(function(comm, *args, **kwargs))
        endpoint.finish(requests_too=function is not run_cell)
        running = False
    except BaseException as error:
        running = False
        failure = Failure.of(error)
        endpoint.fail(error)
    ipython_shell().events.trigger("post_execute")  # which shows pyplot's figures, as after a cell
    return Outcome(result, failure, endpoint.epoch + bool(endpoint.failures))


def main() -> None:
    folder, size, options = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    importlib.import_module("tqdm.auto")  # before ipykernel, so that it chooses text bars and not widgets
    import psutil
    from ipyparallel.engine.app import IPEngine
    from mpi4py import MPI

    check_launch(MPI, size)
    # MPICH removes its shared memory only on a clean exit. Once all have mapped it, the name can go.
    MPI.COMM_WORLD.Barrier()
    for mapping in psutil.Process().memory_maps() if psutil.LINUX else []:
        if mapping.path.startswith("/dev/shm/mpich_shm_"):
            Path(mapping.path).unlink(missing_ok=True)

    with (folder / f"stack-{MPI.COMM_WORLD.rank}").open("w") as stack:
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        IPEngine.launch_instance(
            ["--mpi", f"--file={folder}/engine.json", f"--profile-dir={folder}", *options]
        )
