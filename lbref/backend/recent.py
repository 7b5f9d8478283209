"""A bounded cache, so that inputs of ever-new shapes cannot fill the memory."""

from collections.abc import Callable, Hashable
from typing import Any

_MISSING = object()


class Recent(dict[Hashable, Any]):
    """The values of the ``limit`` keys that were used last.

    Unlike ``functools.lru_cache`` on a method, it makes no cycle, so its owner's memory is freed at once.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def find(self, key: Hashable, make: Callable[[], Any]) -> Any:
        value = self.pop(key, _MISSING)
        value = self[key] = make() if value is _MISSING else value
        if len(self) > self.limit:
            del self[next(iter(self))]
        return value
