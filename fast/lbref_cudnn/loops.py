"""CUDA kernels in which each thread works alone, for what cuDNN lacks and CuPy would do in several passes."""

from typing import Any

import numpy as np

from lbref.backend import Call, Spec

from .gpu import Gpu

THREADS = 256

C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"} | {
    f"{prefix}int{bits}": f"{sign} {name}"
    for prefix, sign in (("", "signed"), ("u", "unsigned"))
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
}

SOURCE = """\
typedef {real} T;
extern "C" __global__ void {name}({parameters}) {{
    const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= threads) return;
    const int i = (int)thread;
    {constants}
    {body}
}}
"""


class Loop:
    """``body``, in CUDA C, run once for each ``i``. The arguments of a call declare its variables:

    a dense array is a pointer to its entries in memory order, and None a null pointer; an int is an ``int``;
    a float is a ``T``, the type of the first floating-point array; a bool is a compile-time constant.
    """

    def __init__(self, name: str, body: str) -> None:
        self.name, self.body = name, body.strip()

    def __call__(self, gpu: Gpu, threads: int, /, **variables: Any) -> list[Call]:
        arrays = [value for value in variables.values() if isinstance(value, gpu.cupy.ndarray)]
        real = next(array.dtype for array in arrays if array.dtype.kind == "f")
        parameters, constants, arguments = [], [], []
        for name, value in {"threads": threads, **variables}.items():
            if value is None:
                constants.append(f"T* const {name} = nullptr;")
            elif isinstance(value, bool):
                constants.append(f"const bool {name} = {str(value).lower()};")
            elif isinstance(value, gpu.cupy.ndarray):
                parameters.append(f"{C_TYPES[value.dtype.name]}* {name}")
                arguments.append(value)
            elif isinstance(value, float):
                parameters.append(f"const T {name}")
                arguments.append(real.type(value))
            else:
                parameters.append(f"const int {name}")
                arguments.append(np.int32(value))
        name = f"lbref_{self.name}"
        source = SOURCE.format(
            real=C_TYPES[real.name],
            name=name,
            parameters=", ".join(parameters),
            constants=" ".join(constants),
            body=self.body,
        )
        kernel = gpu.cupy.RawKernel(source, name)  # CuPy compiles each source once, and caches it on disk
        launch = (-(-int(threads) // THREADS),), (THREADS,), tuple(arguments)
        return [lambda: kernel(*launch)]


ADD_BIAS = Loop("add_bias", "y[i] += bias[i / inner % channels];")

# x: (blocks, rows, columns).  y: (blocks, parts, columns).  Neighbouring threads read neighbouring entries.
FOLD = Loop(
    "fold",
    """
    const int column = i % columns, part = i / columns % parts, block = i / columns / parts;
    const int count = (rows - part - 1) / parts + 1;
    double total = 0;
    #pragma unroll 8
    for (int k = 0; k < count; ++k) total += x[(block * rows + part + k * parts) * columns + column];
    y[i] = total;
    """,
)


class Total:
    """Sums (outer, kept, inner) down to (kept,): a tree of folds in float64, in a fixed order."""

    FAN_IN = 32

    def __init__(self, outer: int, kept: int, inner: int) -> None:
        self.stages: list[tuple[int, int, int, int]] = []
        for blocks, rows, columns in ((1, outer, kept * inner), (kept, inner, 1)):
            while rows > 1 or not self.stages:
                parts = -(-rows // self.FAN_IN)
                self.stages.append((blocks * parts * columns, rows, parts, columns))
                rows = parts
        self.scratch = {f"fold{k}": Spec(stage[:1], np.float64) for k, stage in enumerate(self.stages[:-1])}

    def __call__(self, gpu: Gpu, x: Any, total: Any, scratch: Any) -> list[Call]:
        arrays = [x, *[scratch[name] for name in self.scratch], total]
        calls = []
        for k, (size, rows, parts, columns) in enumerate(self.stages):
            calls += FOLD(gpu, size, x=arrays[k], y=arrays[k + 1], rows=rows, parts=parts, columns=columns)
        return calls
