"""PyTorch's checker is given a fair trial: the same wrapper passes the op once its bug is fixed."""

import numpy as np
import pytest

from lbref.ops.base import as_tuple
from lbref.verify.gallery import BUGS
from tests.conftest import optional

optional("torch")

from lbref.bench import gradcheck as bench  # noqa: E402


@pytest.mark.parametrize("name", BUGS)
def test_torch_passes_the_correct_op(name):
    assert bench.torch_passes(BUGS[name].reference, BUGS[name].inputs, fast_mode=True)


def test_a_row_of_the_table(monkeypatch):
    monkeypatch.setattr(bench, "BUGS", {name: BUGS[name] for name in ("LostMinus", "SlightlyWrongBias")})
    assert bench.detection().rows[-1] == ["found, of 2", 2, 2, 2, 1, 1]


def test_both_checkers_are_timed_on_the_same_function():
    for case, function in bench.WORKLOADS:
        inputs = [x for x in case.draw() if x is not None]
        theirs = as_tuple(function(*bench.as_tensors(inputs)))[0]
        np.testing.assert_allclose(as_tuple(case.op.forward(*inputs)[0])[0], theirs, atol=1e-12)
