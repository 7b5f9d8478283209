"""Keeps compiled code on disk as object files, and loads it.

A file is named by a hash of all that went into it, and appears by an atomic rename, so many processes can
share the folder. (Numba's own cache numbers its files, which lets two processes take the same number, and
it does not notice when a helper in another module changes.)
"""

import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
import platformdirs
from numba import types

from . import cpu, notice
from .frames import Kind, numba_type
from .numba_internals import compile_function, compiler_lock

#: The modules that generate code. A change to any of them may change every object file.
GENERATORS = (
    "cpu",
    "values",
    "memory",
    "vectors",
    "functions",
    "system",
    "unrolled",
    "numba_internals",
    "machine_code",
)
CHECKSUM = hashlib.sha256().digest_size

_addresses: dict[str, int] = {}

if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that it lacks
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=compiler_lock.release,
    )


def cache_folder() -> Path:
    return Path(os.environ.get("LBREF_CACHE") or platformdirs.user_cache_path("lbref")) / "loops"


@functools.cache
def entry(function: Callable[..., None], kinds: tuple[Kind, ...], integers: int = 0) -> int:
    """The address of ``void (void *frame, int64...)``, which calls ``function(*integers, *frame)``."""
    arguments = list(map(numba_type, kinds))
    make = functools.partial(compile_function, function, integers, arguments)
    return linked(function, list(map(_describe_type, arguments)), make)


def linked(function: Callable[..., Any], details: Any, make: Callable[[str], bytes]) -> int:
    """The address of what ``make(name)`` compiles from ``function`` and ``details``, once for all runs."""
    generators = [file_hash(str(Path(__file__).with_name(f"{module}.py"))) for module in GENERATORS]
    versions = sys.version, numba.__version__, llvm.llvm_version_info, generators
    recipe = repr(
        (versions, llvm.get_process_triple(), cpu.NAME, cpu.FEATURES, _describe(function, set()), details)
    )
    name = f"{function.__name__}_{hashlib.sha256(recipe.encode()).hexdigest()[:32]}"
    with compiler_lock:
        if name not in _addresses:
            path = cache_folder() / f"{name}.o"
            if not (code := _read(path)):
                with notice.compiling():
                    _write(path, code := make(name))
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
        return _addresses[name]


def _read(path: Path) -> bytes | None:
    """A damaged file would crash the process, so each one starts with a checksum."""
    with suppress(OSError):
        data = path.read_bytes()
        if hashlib.sha256(data[CHECKSUM:]).digest() == data[:CHECKSUM]:
            return data[CHECKSUM:]
    return None


def _write(path: Path, code: bytes) -> None:
    with suppress(OSError):  # with nowhere to write, the next process compiles again
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        Path(file.name).replace(path)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu.NAME, cpu.FEATURES, jit=True)


@functools.cache
def file_hash(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _describe_type(kind: types.Type) -> Any:
    if isinstance(kind, types.BaseTuple):
        return getattr(kind, "fields", None), [_describe_type(item) for item in kind]
    return str(kind)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _describe(value: Any, seen: set[int]) -> Any:
    """All that the compiler would read from ``value``, following the functions that it calls."""
    if isinstance(value, ModuleType):
        path = getattr(value, "__file__", None)
        return file_hash(path) if path else value.__name__
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, tuple | list):
        return [_describe(item, seen) for item in value]
    if isinstance(value, type) and value.__module__.startswith("lbref_numba."):  # its methods may emit code
        return value.__qualname__, _describe(sys.modules[value.__module__], seen)
    if not isinstance(value, FunctionType):  # of a named tuple's class, the order of the fields counts
        return repr(value).partition(" at 0x")[0], getattr(value, "_fields", None)
    if value.__module__ in (f"{__package__}.{module}" for module in GENERATORS):
        return value.__qualname__
    if id(value) in seen:
        return value.__qualname__
    seen.add(id(value))
    codes = list(_codes(value.__code__))
    used = [value.__globals__[name] for code in codes for name in code.co_names if name in value.__globals__]
    used += [cell.cell_contents for cell in value.__closure__ or ()]
    text = [(c.co_code, c.co_names, [k for k in c.co_consts if not isinstance(k, CodeType)]) for c in codes]
    return text, _describe([*used, value.__defaults__], seen)
