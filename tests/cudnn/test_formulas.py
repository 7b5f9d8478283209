"""The CUDA loops that are generated from the table of entrywise functions."""

import numpy as np
import pytest

from lbref import ops
from lbref.backend import Twin, Unsupported
from lbref.verify.cases.formulas import composite
from tests.ops.whole_range import OPS, assert_accurate, assert_integers_exact


@pytest.mark.parametrize("op", OPS, ids=str)
def test_accuracy_over_the_whole_range(op, backend):
    assert_accurate(op, backend)


def test_integers_are_exact(backend):
    assert_integers_exact(backend)


def test_numbers_that_are_not_finite(backend):
    op = composite((ops.Select, "x0", -np.inf, np.nan), (ops.Select, "x1", np.inf, "t0"))
    y, _ = Twin(op, backend, False).forward([[1.0, 0.0, 0.0]], [[0.0, 0.0, 1.0]])
    np.testing.assert_array_equal(y, [[-np.inf, np.nan, np.inf]])


def test_a_function_that_it_lacks_is_declined(backend):
    own = type("Own", (ops.Formula,), {"value": lambda self, x: np.cbrt(x)})
    with pytest.raises(Unsupported, match="no code for cbrt"):
        Twin(own(), backend).plan(np.ones((2, 3)))
