import numpy as np
import pytest

from lbref.ops.special import sigmoid as exact_sigmoid

pytest.importorskip("numba")
from lbref_numba.jit import vectors
from lbref_numba.jit.loop import helper, loop
from lbref_numba.jit.unrolled import Floats, Int, program, routine, span
from lbref_numba.jit.vectors import LANES, highest, load, put, total
from lbref_numba.ops.base import entrywise


def apply(formula, x):
    x = np.array(x, np.float32)
    entrywise(formula, x.size, [x], [y := np.empty_like(x)])()
    return y


@pytest.mark.parametrize(
    ("formula", "exact", "ulps"),
    [
        (vectors.exp, np.exp, 2),
        (vectors.expm1, np.expm1, 3),
        (vectors.sigmoid, exact_sigmoid, 4),
        (vectors.tanh, np.tanh, 4),
    ],
)
def test_functions_are_right_to_a_few_units_in_the_last_place(formula, exact, ulps):
    small = np.geomspace(1e-30, 1, 5000)
    x = np.concatenate([np.linspace(-86, 86, 100_001), small, -small]).astype(np.float32)
    truth = exact(x.astype(np.float64))
    assert (abs(apply(formula, x) - truth) <= ulps * np.spacing(abs(truth).astype(np.float32))).all()


@pytest.mark.parametrize(
    ("formula", "limits"),
    [(vectors.exp, [0, np.inf]), (vectors.sigmoid, [0, 1]), (vectors.tanh, [-1, 1])],
)
def test_functions_reach_their_limits_and_pass_nan_on(formula, limits):
    np.testing.assert_array_equal(
        apply(formula, [-np.inf, np.inf, -1e30, 1e30, np.nan]), [*limits * 2, np.nan]
    )


@loop
def move(start, stop, source, target, count, adding, summary):
    value = load(source, 1, count)
    put(target, 2, value, count, adding)
    summary[0], summary[1] = total(value), highest(value)


@pytest.mark.parametrize("adding", [False, True])
def test_loads_and_stores_touch_only_the_entries_counted(adding):
    source = np.arange(1, 3 * LANES, dtype=np.float32)
    for count in range(LANES + 3):
        target, summary = np.full(3 * LANES, 100, np.float32), np.zeros(2)
        move.bind(1, source, target, count, adding, summary)()
        moved = source[1 : 1 + min(count, LANES)]
        assert target.tolist() == [100, 100, *(moved + 100 * adding), *[100] * (3 * LANES - 2 - len(moved))]
        assert summary.tolist() == [moved.sum(), moved.max(initial=0)]


@pytest.mark.parametrize(("formula", "exact"), [(vectors.maximum, np.maximum), (vectors.minimum, np.minimum)])
def test_a_nan_on_either_side_of_a_comparison_is_kept(formula, exact):
    a, b = (x.ravel() for x in np.meshgrid(*[np.float32([np.nan, -np.inf, -1, 2, np.inf])] * 2))
    entrywise(formula, a.size, [a, b], [y := np.empty_like(a)])()
    np.testing.assert_array_equal(y, exact(a, b))


def test_a_nan_in_any_lane_is_the_highest():
    for lane in range(LANES):
        source, summary = np.ones(LANES + 1, np.float32), np.zeros(2)
        source[1 + lane] = np.nan
        move.bind(1, source, np.zeros(2 * LANES, np.float32), LANES, False, summary)()
        assert np.isnan(summary).all()


def formula(x):
    return vectors.where(x > 0, vectors.tanh(x) / np.sqrt(x), 1 - abs(vectors.maximum(x, -2)))


@routine
def apply_formula(y: Floats, x: Floats, size: Int):
    for i in span((size + (LANES - 1)) // LANES):
        (y + i * LANES).store(formula((x + i * LANES).load(size - i * LANES)), size - i * LANES)


def test_a_formula_means_the_same_in_a_loop_and_in_a_routine():
    x, y = np.linspace(-4, 4, 38, dtype=np.float32), np.full(39, 7, np.float32)
    program([[apply_formula(y, x, len(x))]])()
    expected = np.where(x > 0, np.tanh(x) / np.sqrt(abs(x)), 1 - abs(np.maximum(x, -2)))
    np.testing.assert_allclose(y, [*expected, 7], rtol=1e-6)
    np.testing.assert_allclose(apply(helper(formula), x), expected, rtol=1e-6)


def test_python_cannot_branch_on_a_value_that_exists_only_at_run_time():
    @routine
    def branches(count: Int):
        return 1 if count < 2 else 0

    with pytest.raises(TypeError, match="use `where`"):
        branches(1)
