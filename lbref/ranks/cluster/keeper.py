"""Runs one command, and sees that nothing of it outlives the process that asked for it.

A program of its own, because it must still work when its parent has been killed or its child is
stuck in native code. It imports only the standard library, so that it starts in milliseconds.

    python keeper.py '{"command": [...], "owner": pid, "status": path, "farewell": [...], "folder": path}'

Every key is optional. When the command ends, its return code goes into the file `status`, with the
launcher's number for this rank. The command is stopped if that file's folder goes, which reaches
a host that the launcher has lost. If the owner (by default the parent) dies, `farewell` is run and
`folder` removed.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


def command_line(**orders: Any) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, json.dumps(orders, default=str)]


def write_atomically(path: Path, content: Any) -> None:
    draft = path.with_name(f"draft-{path.name}")
    draft.write_text(json.dumps(content))
    draft.replace(path)


def remove(folder: Path) -> None:
    """Rename the folder first, or a rank that reports its end meanwhile would put a file back in it."""
    with suppress(OSError):
        shutil.rmtree(folder.rename(f"{folder}-removed"), ignore_errors=True)


def keep(orders: dict[str, Any]) -> None:
    owner = orders.get("owner", os.getppid())
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)  # the group that is killed below holds this process and its descendants only
    stop: list[int] = []
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: stop.append(number))
    try:
        # An MPI launcher speaks to its ranks through inherited descriptors.
        child = subprocess.Popen(orders["command"], close_fds=False) if "command" in orders else None
        home = Path(orders.get("status", "/")).parent
        while (
            not stop and os.getppid() == owner and home.exists() and (child is None or child.poll() is None)
        ):
            time.sleep(0.1)
        if "status" in orders and child:
            rank = next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), "0")
            with suppress(OSError):
                write_atomically(Path(f"{orders['status']}-{rank}"), None if stop else child.poll())
        if child and orders.get("gently"):  # a launcher has ranks to stop, and files to remove
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(2)
        if child:
            child.kill()
            child.wait()
        if os.getppid() != owner:
            if "farewell" in orders:
                subprocess.run(orders["farewell"], timeout=60)
            if "folder" in orders:
                remove(Path(orders["folder"]))
    except OSError as error:
        print(error, file=sys.stderr, flush=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    keep(json.loads(sys.argv[1]))
