"""Fused kernels with one mistake each are all found, and PyTorch's own are never accused."""

import pytest

import lbref as lb
from tests.conftest import optional

torch = optional("torch")
from lbref.bench import frameworks, fused  # noqa: E402 (they import PyTorch)

DTYPES = pytest.mark.parametrize("dtype", frameworks.DTYPES, ids=str)


@DTYPES
def test_every_planted_bug_is_a_failure_and_its_mended_kernel_passes(dtype):
    for bug, workload in fused.BUGS.items():
        reports = [
            lb.compare(workload.function, *workload.draw(dtype), kernel=workload.fused(own), explain=False)
            for own in (bug, "")
        ]
        assert [report.verdict for report in reports] == ["fail", "pass"], bug


@DTYPES
@pytest.mark.parametrize("seeds", [5, pytest.param(200, marks=pytest.mark.slow)])
def test_pytorchs_own_kernels_pass(dtype, seeds):
    assert frameworks.false_failures(frameworks.lbref_compare, dtype, seeds) == 0
