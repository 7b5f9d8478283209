"""The scan as other x86 CPUs get it, as far as this one can tell."""

import os
import subprocess
import sys

import pytest

from tests.conftest import available

pytest.importorskip("numba")
from lbref_onednn.machine_code import cpu_features

pytestmark = pytest.mark.skipif("+avx2" not in cpu_features(), reason="it needs an x86 CPU")


def run_for(cpu, features, program):
    """In a process of its own, since LLVM aborts on an instruction that the target lacks."""
    available("onednn")
    variables = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": f"+avx2,+fma,{features}"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_scan_is_right_with_sixteen_lanes():
    """Naming AVX-512 selects the wide vectors. Taking it back has LLVM split each of them in two."""
    program = """
import lbref as lb, lbref_onednn.simd
assert lbref_onednn.simd.LANES == 16
lb.verify.verify("onednn", ["GRU/lengths", "LSTM/lengths", "Int8LSTM/codes out"], ["float32"]).require()
"""
    run_for("haswell", "+avx512f,-avx512f", program)


@pytest.mark.parametrize(
    ("cpu", "features"),
    [("znver4", "+avx512f,+avx512vnni"), ("alderlake", "+avxvnni")],
    ids=["wide", "narrow"],
)
def test_llvm_accepts_the_vnni_product(cpu, features):
    program = """
from lbref_onednn.recurrent import instructions, product
assert instructions.VNNI
assert product.product(integers=True, transposed=False).address
"""
    run_for(cpu, features, program)
