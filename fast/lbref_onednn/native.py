"""oneDNN's C API: finding the library, and its enums, structs and signatures. Any version 3.x will do."""

import ctypes
import functools
import os
import re
import sys
from contextlib import suppress
from ctypes import c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from ctypes.util import find_library
from importlib import metadata
from pathlib import Path
from typing import Any

from lbref.backend import BackendUnavailable, Unsupported
from lbref.backend.foreign import Library

from .openmp import OpenMP, short_spin

HOW_TO_GET = (
    "Install it with `pip install onednn-cpu-gomp` (Linux x86-64) or `conda install -c conda-forge onednn`, "
    "or set LBREF_ONEDNN_LIBRARY to the path of a oneDNN 3.x library built for OpenMP"
)

CPU_ENGINE = IN_ORDER_STREAM = USER_SCRATCHPAD = FORMAT_ANY = 1
OPENMP_RUNTIME = 2
OUT_OF_MEMORY, INVALID_ARGUMENTS, UNIMPLEMENTED = 1, 2, 3
QUERY_IMPLEMENTATION, QUERY_ARGUMENT_LAYOUT = 8, 255
MAX_DIMS = 12

FORWARD_TRAINING, FORWARD_INFERENCE, BACKWARD = 64, 96, 128
CONVOLUTION_DIRECT, DECONVOLUTION_DIRECT = 0x1, 0xA
RELU, TANH, ELU, LINEAR, LOGISTIC, ROUND = 0x20, 0x21, 0x22, 0x26, 0x29, 0x32
GELU_TANH, GELU_ERF = 0x2B, 0x31
RELU_FROM_DST, TANH_FROM_DST, LOGISTIC_FROM_DST = 0x100, 0x101, 0x104
POOLING = {"max": 0x1FF, "average": 0x2FF, "average_no_pad": 0x3FF}
ADD, MULTIPLY, REDUCE_SUM = 0x1FFF0, 0x1FFF1, 0x2FFF4
RESAMPLING = {"nearest": 0x2FFF0, "linear": 0x2FFF1}
REDUCTIONS = {"sum": REDUCE_SUM, "mean": 0x2FFF6}
SOFTMAX, LRN_ACROSS_CHANNELS = 0x30000, 0xAFF
USE_GLOBAL_STATS, USE_SCALE, USE_SHIFT = 1, 2, 4
LEFT_TO_RIGHT, RIGHT_TO_LEFT = 1, 2

DATA_TYPES = {"bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}

#: Each value is a set of bits, so that ``isa & ISAS[name] == ISAS[name]`` tests for a feature.
ISAS = {
    "sse4.1": 0x1,
    "avx": 0x3,
    "avx2": 0x7,
    "avx2_vnni": 0xF,
    "avx512": 0x27,
    "avx512_vnni": 0x67,
    "avx512_bf16": 0xE7,
    "avx512_amx": 0xFEF,
}

_DIFFERENTIABLE = {
    **{"src": 1, "src_1": 2, "src_layer": 1, "src_iter": 2, "src_iter_c": 3},
    **{"dst": 17, "dst_layer": 17, "dst_iter": 18, "dst_iter_c": 19},
    **{"weights": 33, "weights_layer": 33, "weights_iter": 34, "weights_projection": 36, "bias": 41},
}
#: The number under which a primitive takes each of its tensors: DNNL_ARG_SRC and so on.
ARGUMENTS = {
    **_DIFFERENTIABLE,
    **{f"diff_{name}": number + 128 for name, number in _DIFFERENTIABLE.items()},
    **{"mean": 49, "variance": 50, "scale": 51, "shift": 52, "diff_scale": 255, "diff_shift": 256},
    **{"workspace": 64, "scratchpad": 80, "src_zero_point": 8192 | 1},
    **{f"post_op_{i}": 32768 * (i + 1) | 2 for i in range(5)},  # the operand of a binary post-op
}

Dims = c_int64 * MAX_DIMS


class Argument(ctypes.Structure):
    _fields_ = (("number", c_int), ("memory", c_void_p))


class Version(ctypes.Structure):
    _fields_ = (
        *[(name, c_int) for name in ("major", "minor", "patch")],
        ("hash", ctypes.c_char_p),
        ("cpu_runtime", c_uint),
        ("gpu_runtime", c_uint),
    )


def _pointers(count: int) -> list[Any]:
    return [c_void_p] * count


#: What each primitive's constructor takes between the engine and the attributes. The ints are the direction
#: of propagation and the algorithm. The pointers are memory descriptors, then strides, dilations and
#: paddings, and last, for a backward primitive, the forward one as a hint.
_PRIMITIVES = {
    "matmul": _pointers(4),
    "binary": [c_int, *_pointers(3)],
    "reduction": [c_int, *_pointers(2), c_float, c_float],
    "eltwise_forward": [c_int, c_int, *_pointers(2), c_float, c_float],
    "eltwise_backward": [c_int, *_pointers(3), c_float, c_float, c_void_p],
    "softmax_forward": [c_int, c_int, *_pointers(2), c_int],
    "softmax_backward": [c_int, *_pointers(3), c_int, c_void_p],
    "resampling_forward": [c_int, c_int, *_pointers(3)],
    "resampling_backward": [c_int, *_pointers(4)],
    "pooling_forward": [c_int, c_int, *_pointers(7)],
    "pooling_backward": [c_int, *_pointers(8)],
    "batch_normalization_forward": [c_int, *_pointers(2), c_float, c_uint],
    "batch_normalization_backward": [c_int, *_pointers(3), c_float, c_uint, c_void_p],
    "layer_normalization_forward": [c_int, *_pointers(3), c_float, c_uint],
    "layer_normalization_backward": [c_int, *_pointers(4), c_float, c_uint, c_void_p],
    "lrn_forward": [c_int, c_int, *_pointers(2), c_int64, c_float, c_float, c_float],
    "lrn_backward": [c_int, *_pointers(3), c_int64, c_float, c_float, c_float, c_void_p],
    "inner_product_forward": [c_int, *_pointers(4)],
    "inner_product_backward_data": _pointers(4),
    "inner_product_backward_weights": _pointers(5),
    "vanilla_rnn_forward": [c_int, c_int, c_int, *_pointers(7), c_uint, c_float, c_float],
    "vanilla_rnn_backward": [c_int, c_int, c_int, *_pointers(14), c_uint, c_float, c_float, c_void_p],
}
for _kind in "convolution", "deconvolution":
    _PRIMITIVES[f"{_kind}_forward"] = [c_int, c_int, *_pointers(8)]
    _PRIMITIVES[f"{_kind}_backward_data"] = [c_int, *_pointers(8)]
    _PRIMITIVES[f"{_kind}_backward_weights"] = [c_int, *_pointers(9)]
for _kind, _tensors in ("gru", 7), ("lbr_gru", 7), ("lstm", 11):
    _PRIMITIVES[f"{_kind}_forward"] = [c_int, c_int, *_pointers(_tensors), c_uint]
    _PRIMITIVES[f"{_kind}_backward"] = [c_int, c_int, *_pointers(2 * _tensors), c_uint, c_void_p]

_SIGNATURES = {
    **{
        f"dnnl_{name}_primitive_desc_create": [*_pointers(2), *a, c_void_p] for name, a in _PRIMITIVES.items()
    },
    **{
        f"dnnl_{kind}_destroy": [c_void_p]
        for kind in ("memory_desc", "memory", "post_ops", "primitive_attr", "primitive_desc", "primitive")
    },
    "dnnl_engine_create": [c_void_p, c_int, c_size_t],
    "dnnl_stream_create": [c_void_p, c_void_p, c_uint],
    "dnnl_memory_desc_create_with_strides": [c_void_p, c_int, c_void_p, c_int, c_void_p],
    "dnnl_memory_desc_create_with_tag": [c_void_p, c_int, c_void_p, c_int, c_int],
    "dnnl_memory_desc_clone": _pointers(2),
    "dnnl_memory_create": _pointers(4),
    "dnnl_memory_set_data_handle": _pointers(2),
    "dnnl_post_ops_create": [c_void_p],
    "dnnl_post_ops_append_sum": [c_void_p, c_float, c_int, c_int],
    "dnnl_post_ops_append_binary": [c_void_p, c_int, c_void_p],
    "dnnl_post_ops_append_eltwise": [c_void_p, c_int, c_float, c_float],
    "dnnl_primitive_attr_create": [c_void_p],
    "dnnl_primitive_attr_set_post_ops": _pointers(2),
    "dnnl_primitive_attr_set_scratchpad_mode": [c_void_p, c_int],
    "dnnl_primitive_attr_set_zero_points_mask": [c_void_p, c_int, c_int],
    "dnnl_primitive_attr_set_rnn_data_qparams": [c_void_p, c_float, c_float],
    "dnnl_primitive_attr_set_rnn_weights_qparams": [c_void_p, c_int64, c_int, c_void_p],
    "dnnl_reorder_primitive_desc_create": _pointers(6),
    "dnnl_primitive_desc_query": [c_void_p, c_int, c_int, c_void_p],
    "dnnl_primitive_create": _pointers(2),
    "dnnl_primitive_execute": [c_void_p, c_void_p, c_int, c_void_p],
}

#: The functions that return something other than a status.
_QUERIES = {
    "dnnl_get_effective_cpu_isa": (c_int, []),
    "dnnl_memory_desc_get_size": (c_size_t, [c_void_p]),
    "dnnl_memory_desc_equal": (c_int, _pointers(2)),
    "dnnl_primitive_desc_query_md": (c_void_p, [c_void_p, c_int, c_int]),
}


def _error(function: str, status: int) -> Exception:
    if status == OUT_OF_MEMORY:
        return MemoryError(f"{function} ran out of memory")
    if function == "dnnl_memory_desc_create_with_strides" and status == INVALID_ARGUMENTS:
        return Unsupported("oneDNN cannot describe a tensor with these strides")
    if function.endswith("desc_create") and status in (UNIMPLEMENTED, INVALID_ARGUMENTS):
        name = function.removeprefix("dnnl_").removesuffix("_primitive_desc_create")
        return Unsupported(f"oneDNN has no {name} for these shapes and types on this CPU")
    return RuntimeError(f"{function} failed with status {status}")


class OneDNN(Library):
    """The loaded library, with the one engine and stream that it needs on a CPU."""

    def __init__(self, path: str) -> None:
        with short_spin():
            dll = ctypes.CDLL(path)
        dll.dnnl_version.restype = ctypes.POINTER(Version)
        version = dll.dnnl_version().contents
        self.path, self.version = path, (version.major, version.minor, version.patch)
        if version.major != 3 or version.cpu_runtime != OPENMP_RUNTIME:
            raise OSError(
                f"it is version {version.major}.{version.minor}, for CPU runtime {version.cpu_runtime}"
            )
        super().__init__(dll, _SIGNATURES, _error)
        for name, (restype, argtypes) in _QUERIES.items():
            function = dll[name]
            function.restype, function.argtypes = restype, argtypes
            setattr(self, name, function)
        self.openmp = OpenMP(dll)
        self.engine, self.stream = c_void_p(), c_void_p()  # these last as long as the process
        self.dnnl_engine_create(ctypes.byref(self.engine), CPU_ENGINE, 0)
        self.dnnl_stream_create(ctypes.byref(self.stream), self.engine, IN_ORDER_STREAM)


def find() -> str | None:
    """LBREF_ONEDNN_LIBRARY, or else the newest that pip or conda installed, or else the system's."""
    files = list(Path(sys.prefix, "lib").glob("libdnnl*"))
    with suppress(metadata.PackageNotFoundError):  # pip's record also knows where --user put it
        files += [Path(file.locate()) for file in metadata.files("onednn-cpu-gomp") or ()]
    installed = [path for path in files if re.match(r"libdnnl(\.so)?\.3\b", path.name)]
    newest = max(installed, key=lambda path: [*map(int, re.findall(r"\d+", path.name))], default="")
    return os.environ.get("LBREF_ONEDNN_LIBRARY") or str(newest) or find_library("dnnl")


@functools.cache
def library() -> OneDNN:
    path = find()
    if path is None:
        raise BackendUnavailable(f"the oneDNN library was not found. {HOW_TO_GET}")
    try:
        return OneDNN(path)
    except (OSError, AttributeError) as error:
        raise BackendUnavailable(f"{path} cannot serve as oneDNN ({error}). {HOW_TO_GET}") from None


def has_isa(name: str) -> bool:
    """Whether oneDNN may use these instructions. ONEDNN_MAX_CPU_ISA lowers the limit."""
    return library().dnnl_get_effective_cpu_isa() & ISAS[name] == ISAS[name]


def has_vnni() -> bool:
    return has_isa("avx512_vnni") or has_isa("avx2_vnni")


def isa() -> str:
    return next((name for name in reversed(ISAS) if has_isa(name)), "default")
