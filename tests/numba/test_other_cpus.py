"""The compiled code as other x86 CPUs get it, as far as this one can tell."""

import os
import subprocess
import sys

import pytest

from tests.conftest import available

pytest.importorskip("numba")
from lbref_numba.jit import has

pytestmark = pytest.mark.skipif(not has("avx2"), reason="it needs an x86 CPU")


def run_for(cpu, features, program):
    """In a process of its own, since LLVM aborts on an instruction that the target lacks."""
    available("numba")
    variables = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_scan_is_right_with_sixteen_lanes():
    """Naming AVX-512 selects the wide vectors. Taking it back has LLVM split each of them in two."""
    program = """
import lbref as lb, lbref_numba.jit.vectors
assert lbref_numba.jit.vectors.LANES == 16
lb.verify.verify("numba", ["GRU/lengths", "LSTM/lengths", "Int8LSTM/codes out"], ["float32"]).require()
"""
    run_for("haswell", "+avx2,+fma,+avx512f,-avx512f", program)


@pytest.mark.slow
def test_the_products_are_right_with_four_lanes():
    """As on Arm, a tile has more rows than a vector has lanes."""
    program = """
import lbref as lb, lbref_numba.jit
assert lbref_numba.jit.LANES == 4
lb.verify.verify("numba", ["GRU/lengths", "Int8LSTM/codes out"], ["float32"]).require()
"""
    run_for("x86-64", "+sse2", program)


def test_llvm_accepts_the_wide_products_and_transposes():
    """Binding compiles them, and runs nothing."""
    program = """
import numpy as np, lbref as lb
from lbref_numba import copies, jit
from lbref_numba.gemm.blocking import Gemm
assert jit.LANES == 16
a, empty = np.zeros((83, 83), np.float32), lb.get_backend("numba").empty
for gemm, left, right in (Gemm(83, 83, 83), a, a.T), (Gemm(83, 83, 83, a_run=83), a.T, a):
    assert gemm.bind(a, left, right, None, None, None, empty(gemm.scratch))
assert copies.copy(a, a.T).owners
"""
    run_for("znver4", "+avx2,+fma,+avx512f", program)


@pytest.mark.parametrize(
    ("cpu", "features"),
    [("znver4", "+avx2,+fma,+avx512f,+avx512vnni"), ("alderlake", "+avx2,+fma,+avxvnni")],
    ids=["16 lanes", "8 lanes"],
)
def test_llvm_accepts_the_vnni_product(cpu, features):
    program = """
from lbref_numba.jit import cpu
from lbref_numba.ops.recurrent import product
assert cpu.VNNI
assert product.product(integers=True, transposed=False).address
"""
    run_for(cpu, features, program)
