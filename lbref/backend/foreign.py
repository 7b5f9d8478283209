"""What the twins share for calling a C library: declared signatures, checked statuses, owned handles."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any


class Handle(ctypes.c_void_p):
    """A native object that is destroyed with its last Python reference. ``live`` counts those that exist."""

    live = 0
    _destroy: Callable[[Any], object] | None = None

    def own(self, destroy: Callable[[Any], object]) -> "Handle":
        self._destroy = destroy
        Handle.live += 1
        return self

    def __del__(self) -> None:
        if self._destroy:
            type(self).live -= 1
            self._destroy(self)


class Library:
    """A C library whose functions return 0 or an error status. Each is an attribute, under its C name."""

    def __init__(
        self, dll: Any, signatures: Mapping[str, Sequence[Any]], error: Callable[[str, int], Exception]
    ) -> None:
        def check(status: int, function: Any, arguments: Any) -> None:
            if status:
                raise error(function.__name__, status)

        self.dll = dll
        for name, argtypes in signatures.items():
            function = dll[name]
            function.argtypes, function.restype, function.errcheck = argtypes, ctypes.c_int, check
            setattr(self, name, function)

    def create(self, function: str, destroy: str, *arguments: Any) -> Handle:
        """Call a constructor whose first argument receives the new object."""
        handle = Handle()
        getattr(self, function)(ctypes.byref(handle), *arguments)
        return handle.own(getattr(self, destroy))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} has no declared signature")
