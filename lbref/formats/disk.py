"""Reading that stays within bounds, and writing that cannot leave half a file."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..ops.base import require

PathLike = str | os.PathLike[str]


def regular_file(path: PathLike) -> Path:
    path = Path(path)
    path.stat()  # a missing file gets the usual error
    require(path.is_file(), f"{path} is not a regular file")
    return path


def read_at_most(limit: int, path: PathLike) -> bytes:
    size = regular_file(path).stat().st_size
    require(size <= limit, f"the file is too large: {size:,} bytes, where the limit is {limit:,}")
    return Path(path).read_bytes()


def inside(folder: Path, name: str) -> Path:
    """A file that a model refers to. Links are followed first, so none of them leads out of the folder."""
    path = (folder / name).resolve()
    require(path.is_relative_to(folder.resolve()), f"{name!r} is outside the model's folder")
    return regular_file(path)


def write_atomically(path: PathLike, data: bytes) -> None:
    """Whatever happens, ``path`` holds either what it held before or all of ``data``."""
    target = Path(path).resolve()
    target.parent.stat()
    existing = target.exists() and regular_file(target)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if existing:
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the new bytes
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_once(comm: Any, path: PathLike, make: Callable[[], bytes]) -> None:
    """The first rank writes. Every rank returns when the file is there, or raises that rank's error."""
    if comm is None:
        return write_atomically(path, make())
    error = None
    if comm.rank == 0:
        try:
            write_atomically(path, make())
        except (OSError, ValueError, TypeError, NotImplementedError) as failure:
            error = failure
    if error := comm.share(error)[0]:
        raise error
    return None
