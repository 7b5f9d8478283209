"""What a notebook asks of the machine that it runs on."""

import time
from collections.abc import Callable

from ..backend import BackendUnavailable, get_backend


def has_onednn() -> bool:
    """If not, this says how to get it, and the notebook goes on without."""
    try:
        get_backend("onednn")
    except BackendUnavailable as error:
        print(f"Skipped: {error}")
        return False
    return True


def seconds(call: Callable[[], object], budget: float = 0.2) -> float:
    """The shortest time of ``call()`` within ``budget`` seconds, after a first call that may compile."""
    call()
    times: list[float] = []
    while len(times) < 2 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)
