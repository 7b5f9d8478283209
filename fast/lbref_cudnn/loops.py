"""CUDA kernels written as the body of a loop, for what cuDNN lacks and CuPy would do in several passes."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import numpy as np

from lbref.backend import Call

from .gpu import Gpu

#: The threads of a block, and of a warp.
THREADS, WARP = 256, 32

C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"} | {
    f"{prefix}int{bits}": f"{sign} {name}"
    for prefix, sign in (("", "signed"), ("u", "unsigned"))
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
}

SOURCE = """\
typedef {real} T;
const int THREADS = {threads}, TEAM = {team}, SPACING = {spacing};

// A tree of fixed shape, so the result has the same bits every time. Every member of the team receives it.
__device__ double over_team(double value, bool maximum) {{
    if (TEAM == 1) return value;
    __shared__ double values[THREADS];
    const int t = threadIdx.x, member = t / SPACING % TEAM;
    values[t] = value;
    __syncthreads();
    for (int half = TEAM / 2; half > 0; half /= 2) {{
        if (member < half) {{
            const double a = values[t], b = values[t + half * SPACING];
            values[t] = maximum ? (a < b ? b : a) : a + b;
        }}
        __syncthreads();
    }}
    value = values[t - member * SPACING];
    __syncthreads();
    return value;
}}
#define TEAM_SUM(value) over_team(value, false)
#define TEAM_MAX(value) over_team(value, true)

extern "C" __global__ void {name}({parameters}) {{
    const int member = threadIdx.x / SPACING % TEAM;
    const int team = SPACING == 1 ? threadIdx.x / TEAM : threadIdx.x % SPACING;
    const long long iteration = (long long)blockIdx.x * (THREADS / TEAM) + team;
    if (iteration >= iterations) return;
    const int i = (int)iteration;
    {constants}
    {body}
}}
"""


class Loop:
    """``body``, in CUDA C, run once for each ``i``. The keywords of a call declare its variables:

    a dense array is a pointer to its entries in memory order, and None a null pointer; an int is an ``int``;
    a float is a ``T``, the type of the first floating-point array; a ``np.uint64`` keeps its type.
    Bools, and the ints that ``fixed`` names, are compile-time constants.
    """

    def __init__(self, name: str, body: str, fixed: Collection[str] = ()) -> None:
        self.name, self.body, self.fixed = name, body.strip(), fixed

    def __call__(self, gpu: Gpu, iterations: int, /, **variables: Any) -> list[Call]:
        """Two keywords are no variables, and say how the threads are arranged:

        team: the threads that run each iteration together, a power of two. Each knows which ``member``
            it is, and ``TEAM_SUM`` and ``TEAM_MAX`` combine their values.
        interleaved: neighbouring threads have neighbouring ``i``, instead of neighbouring ``member``.
        """
        team, interleaved = variables.pop("team", 1), variables.pop("interleaved", False)
        arrays = [value for value in variables.values() if isinstance(value, gpu.cupy.ndarray)]
        real = next((array.dtype for array in arrays if array.dtype.kind == "f"), np.dtype(np.float32))
        parameters, constants = [], []
        arguments: list[Any] = []
        for name, value in {"iterations": iterations, **variables}.items():
            if value is None:
                parameters.append(f"T* {name}")
                arguments.append(np.uint64(0))
            elif isinstance(value, bool) or name in self.fixed:
                constants.append(f"const int {name} = {int(value)};")
            elif isinstance(value, gpu.cupy.ndarray):
                parameters.append(f"{C_TYPES[value.dtype.name]}* {name}")
                arguments.append(value)
            else:
                kind = real.type if isinstance(value, float) else np.int32
                arguments.append(value if isinstance(value, np.uint64) else kind(value))
                parameters.append(f"const {C_TYPES[arguments[-1].dtype.name]} {name}")
        name, teams = f"lbref_{self.name}", THREADS // team
        source = SOURCE.format(
            real=C_TYPES[real.name],
            threads=THREADS,
            team=team,
            spacing=teams if interleaved else 1,
            name=name,
            parameters=", ".join(parameters),
            constants=" ".join(constants),
            body=self.body,
        )
        kernel = gpu.cupy.RawKernel(source, name)  # CuPy compiles each source once, and caches it on disk
        launch = (-(-int(iterations) // teams),), (THREADS,), tuple(arguments)
        return [lambda: kernel(*launch)]


def offset(
    index: str, sizes: Sequence[int], strides: Sequence[Any], prefix: str = ""
) -> tuple[str, dict[str, Any]]:
    """CUDA C for the offset of entry ``index`` of a view with these sizes and strides, and its variables."""
    terms = ["0"]
    variables: dict[str, Any] = {}
    for axis, (size, stride) in enumerate(zip(sizes, strides)):
        name = f"{prefix or index}{axis}"
        terms.append(f"{index} / {name}_inner % {name}_size * {name}_stride")
        variables |= {
            f"{name}_inner": prod(sizes[axis + 1 :]),
            f"{name}_size": size,
            f"{name}_stride": stride,
        }
    return " + ".join(terms), variables


def team_for(terms: int, inner: int) -> dict[str, Any]:
    """A loop's keywords for iterations that each read ``terms`` entries, which are ``inner`` apart."""
    if terms <= WARP:
        return {"team": 1}
    return {"team": WARP if inner > 1 or terms <= 16 * WARP else THREADS, "interleaved": inner > 1}
