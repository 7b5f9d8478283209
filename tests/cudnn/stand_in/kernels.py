"""A CUDA kernel is compiled twice: by NVRTC, to show that it can be, and by g++, to be run."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from cupy.cuda import nvrtc

from lbref_cudnn.libraries import locate

from .arrays import ndarray
from .device import launch, state

# CuPy would look for these only in site-packages.
for file in ("libnvrtc-builtins.so.13.*", "libnvrtc.so.13"):
    ctypes.CDLL(locate(file))

ON_HOST = """
#define __global__
#define __device__
#define __shared__ static
#define MATH(g) static float g(float x) {{ return __builtin_##g##f(x); }} \\
                static double g(double x) {{ return __builtin_##g(x); }}
MATH(exp) MATH(expm1) MATH(log) MATH(sqrt) MATH(tanh) MATH(fabs) MATH(erfc) MATH(erf) MATH(log1p)
MATH(floor) MATH(ceil) MATH(rint) MATH(trunc) MATH(sin) MATH(cos) MATH(tan) MATH(sinh) MATH(cosh)
MATH(asin) MATH(acos) MATH(atan) MATH(asinh) MATH(acosh) MATH(atanh)
#define MATH2(g) static float g(float x, float y) {{ return __builtin_##g##f(x, y); }} \\
                 static double g(double x, double y) {{ return __builtin_##g(x, y); }}
MATH2(pow) MATH2(fmod) MATH2(hypot)
template <class R> R erfinv(R x) {{  // the C library has none, so this bisects
    double size = fabs(x), low = 0, high = 6 * size;
    for (int i = 0; i < 60; ++i) {{
        const double middle = (low + high) / 2;
        ((size < 0.5 ? erf(middle) < size : erfc(middle) > 1 - size) ? low : high) = middle;
    }}
    return size < 1 ? (x < 0 ? -low : low) : -x * log(1 - size);
}}
template <class R> R rsqrt(R x) {{ return 1 / sqrt(x); }}
static float fma(float a, float b, float c) {{ return __builtin_fmaf(a, b, c); }}
static double fma(double a, double b, double c) {{ return __builtin_fma(a, b, c); }}
extern struct Index {{ unsigned x; }} threadIdx;
static Index blockIdx;
extern "C" void __syncthreads(), run_block(int, void (*)(void*), void*);
{source}
extern "C" void launch(int grid, int block, {parameters}) {{
    auto thread = [&] {{ {name}({names}); }};
    for (blockIdx.x = grid; blockIdx.x--;)
        run_block(block, [](void* f) {{ (*(decltype(thread)*)f)(); }}, &thread);
}}
"""


def library(text, *options, mode=ctypes.RTLD_LOCAL):
    """Its functions hold the GIL, since they share the coroutines."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *options, "-shared", "-fPIC", "-x", "c++", "-", "-o", f"{folder}/library.so"]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.PyDLL(f"{folder}/library.so", mode)


library(Path(__file__).with_name("threads.cpp").read_text(), "-O0", mode=ctypes.RTLD_GLOBAL)


def cubin(source):
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, ["-arch=sm_90", "-ftz=true"])
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)) from None
    return nvrtc.getCUBIN(program)


@functools.cache
def compiled(source, name):
    assert name.encode() in cubin(source)
    parameters = re.search(rf"void {name}\((.*?)\)", source)[1]
    names = ", ".join(re.findall(r"(\w+)(?:,|$)", parameters))
    text = ON_HOST.format(source=source, name=name, parameters=parameters, names=names)
    fused = "-march=native", "-fexpensive-optimizations", "-ffp-contract=fast"  # NVRTC fuses a * b + c too
    return library(text, "-O1", *fused, "-nostdlib", "-lm").launch


class RawKernel:
    def __init__(self, code, name):
        self.code, self.name = code, name

    def __call__(self, grid, block, args):
        assert grid[0] > 0 and 0 < block[0] <= 1024
        state.counts[self.name] += 1
        function, values, guards = compiled(self.code, self.name), [], []
        for arg in args:
            if isinstance(arg, ndarray):
                arg.memory.touch()
                guards.append(arg.memory.guard)
                values.append(ctypes.c_void_p(arg.data.ptr))
            else:  # as in CuPy, a number goes as its own type, whatever the kernel declares
                values.append(np.ctypeslib.as_ctypes_type(arg.dtype)(arg))

        def work():
            function(*grid, *block, *values)
            assert all(guard.min() == 0xFF for guard in guards), "a kernel wrote past the end of its memory"

        launch(work)
