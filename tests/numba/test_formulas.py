"""The loops that are generated from the table of entrywise functions."""

from dataclasses import dataclass

import numpy as np
import pytest
import threadpoolctl

import lbref as lb
from lbref import ops
from lbref.backend import Twin, Unsupported
from lbref.verify import select
from lbref.verify.cases.formulas import SAMPLE
from tests.ops.whole_range import OPS, assert_accurate, assert_integers_exact

pytest.importorskip("numba")


@pytest.fixture
def backend():
    return lb.get_backend("numba")


@pytest.mark.parametrize("op", OPS, ids=str)
def test_accuracy_over_the_whole_range(op, backend):
    assert_accurate(op, backend)


def test_integers_are_exact_and_no_division_stops_the_process(backend):
    assert_integers_exact(backend)


@pytest.mark.parametrize("seed", range(8))
def test_random_broadcasts(seed, backend):
    rng = np.random.default_rng(seed)
    whole = rng.permutation([rng.choice([3, 16, 2100]), rng.choice([2, 37]), 2, 3])
    shapes = [np.where(rng.random(4) < 0.6, whole, 1) for _ in range(3)]
    inputs = [rng.standard_normal(shape, "float32") for shape in shapes]
    binding = Twin(SAMPLE, backend).forward(*inputs)
    y, saved = SAMPLE.forward(*[x.astype(float) for x in inputs])
    dy = rng.standard_normal(y.shape, "float32")
    for got, right in zip(
        [binding[0], *binding[1].backward(dy)], [y, *SAMPLE.backward(saved, dy.astype(float))]
    ):
        np.testing.assert_allclose(got, right, 0, 2e-6 * abs(right).max())


def test_sums_have_the_same_bits_on_any_number_of_threads(backend):
    (case,) = select("Composite/gate, large broadcast")
    results = []
    for count in 1, 3:
        with threadpoolctl.threadpool_limits(count):
            y, binding = Twin(case.op, backend).forward(*case.draw("float32"))
            results.append(binding.backward(y)[1])
    np.testing.assert_array_equal(*results)


@dataclass(frozen=True)
class Snake(ops.Formula):
    frequency: float

    def value(self, x):
        return x + np.sin(self.frequency * x) ** 2 / self.frequency

    def gradients(self, dy, x):
        return dy * (1 + np.sin(2 * self.frequency * x))


def test_a_formula_of_your_own_gets_a_twin(backend, rng):
    report = lb.compare(Snake(1.5), rng.standard_normal((3, 40), "float32"), backend=backend)
    assert report.passed, report


@pytest.mark.parametrize(
    "value, reason",
    [
        (np.cbrt, "no code for cbrt"),
        (lambda x: x if (x > 0).all() else -x, "cannot be traced"),
        (lambda x: x if x > 0 else -x, "np.where in place of `if`"),
        (lambda x: x * np.arange(3), "no arrays"),
        (np.sort, "cannot be traced"),
    ],
)
def test_what_cannot_be_generated_is_declined(value, reason, backend):
    own = type("Own", (ops.Formula,), {"value": lambda self, x: value(x)})
    with pytest.raises(Unsupported, match=reason):
        Twin(own(), backend).plan(np.ones((2, 3), "float32"))


def test_a_subclass_with_another_backward_gets_no_twin(backend):
    class Flipped(ops.Tanh):
        def backward(self, saved, dy):
            return (-dy,)

    with pytest.raises(Unsupported, match="it has no twin"):
        Twin(Flipped(), backend).plan(np.ones((2, 3), "float32"))
