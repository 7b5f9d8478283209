"""A frame is the arguments of a compiled function, frozen into 64-bit words."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import from_dtype, types

from lbref.backend.native_call import Pointers, Shift
from lbref.ops import Array

from .numba_internals import array_words

#: An argument's type as plain data. A network binds thousands of frames, and Numba's types are slow to make.
Kind = str | tuple[Any, ...]


class Frame:
    """It keeps its arguments alive.

    They are arrays, ints, bools, floats (float32, unless given as ``np.float64``), None, and tuples or named
    tuples of these.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments = arguments
        #: The positions of the words that hold the addresses of arrays.
        self.addresses: list[int] = []
        words: list[int] = []
        self.kinds = tuple(self._pack(argument, words) for argument in arguments)
        self.words = (ctypes.c_int64 * len(words))(*words)
        self.address = ctypes.addressof(self.words)

    def _pack(self, value: Any, words: list[int]) -> Kind:
        """Append ``value`` to the words, and return its kind."""
        if isinstance(value, np.ndarray):
            fields, address = array_words(value)
            self.addresses.append(len(words) + address)
            words += fields
            return np.ndarray, value.dtype, value.ndim, "C" if value.flags.c_contiguous else "A"
        if isinstance(value, tuple):
            return type(value), *[self._pack(item, words) for item in value]
        if value is None:
            return "none"
        if isinstance(value, float | np.floating):
            double = isinstance(value, np.float64)
            words += struct.unpack(
                "q", struct.pack("d", value) if double else np.float32(value).tobytes() * 2
            )
            return "float64" if double else "float32"
        words.append(int(value))
        return "boolean" if isinstance(value, bool | np.bool_) else "int64"


def numba_type(kind: Kind) -> types.Type:
    if isinstance(kind, str):
        return getattr(types, kind)
    container, *details = kind
    if container is np.ndarray:
        return types.Array(from_dtype(details[0]), *details[1:])
    return types.BaseTuple.from_types(list(map(numba_type, details)), container)


def in_words(words: Any, positions: Sequence[int] | Array) -> Pointers:
    """For addresses stored at ``positions`` of an array of int64."""

    def pointers(span: range) -> list[Shift]:
        flat, every = np.frombuffer(words, np.int64), np.asarray(positions, np.intp)
        inside = every[(flat[every] >= span.start) & (flat[every] < span.stop)]
        bound = flat[inside]
        pairs, entries = list(zip(inside.tolist(), bound.tolist())), flat.data

        def one_by_one(distance: int) -> None:
            for position, address in pairs:
                entries[position] = address + distance

        # For a few addresses, that takes a fraction of the time of NumPy's two calls.
        if len(pairs) <= 16:
            return [one_by_one] if pairs else []
        return [lambda distance: flat.put(inside, bound + distance)]

    return pointers
