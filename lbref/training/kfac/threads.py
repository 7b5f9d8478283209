"""NumPy's BLAS and a fast backend each have a pool of threads, and the idle one spins against the other."""

import functools
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...backend import Backend

#: From factors of this size on, BLAS's threads save more time than their spinning costs.
LARGE_FACTOR = 1024


def blas_threads(backend: Backend, largest_factor: int) -> AbstractContextManager[Any]:
    """Keep BLAS to one thread where that is quicker. The limit is the process's, so one thread sets it."""
    rivals = "threads" in backend.about() and largest_factor < LARGE_FACTOR
    if rivals and threading.current_thread() is threading.main_thread():
        return _blas().limit(limits=1)
    return nullcontext()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
