"""Twins of lbref's ops on an NVIDIA GPU: cuDNN 9 and cuBLAS through ctypes, on CuPy arrays.

Importing this package loads neither CuPy nor CUDA. ``Backend()`` does, and ``status()`` says what it would
find. The backend has not yet been run on a GPU.
"""

from . import activations, arithmetic, convolution, linear, normalization, pooling, recurrent, updates
from .array_code import ArrayCode, EagerArrayCode
from .backend import Backend
from .kernel import twins
from .libraries import status

__all__ = [
    "ArrayCode",
    "Backend",
    "EagerArrayCode",
    "activations",
    "arithmetic",
    "convolution",
    "linear",
    "normalization",
    "pooling",
    "recurrent",
    "status",
    "twins",
    "updates",
]
