"""What the tiled twin promises beyond the shared cases."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import lbref as lb
from lbref import ops
from lbref.backend import Problem, Spec, Twin

pytest.importorskip("numba")


def test_memory_is_linear_in_the_length_even_with_dropout():
    def nbytes(length):
        x, counter = Spec((1, length, 64), np.float32), Spec((2,), np.int64)
        problem = Problem.of(ops.Attention(2, True, keep_prob=0.9), [x, x, x, None, None, counter])
        kernel = lb.get_backend("numba").plan(problem)
        buffers = kernel.saved, kernel.forward_scratch, kernel.backward_scratch
        return sum(spec.nbytes for own in buffers for spec in own.values())

    assert nbytes(20480) <= 10 * nbytes(2048)


def test_any_number_of_threads_gives_the_same_bits(rng):
    """One long sample, whose two heads are shared out among several tasks each."""
    op, (q, k, v, dy) = ops.Attention(2, True), rng.standard_normal((4, 1, 800, 6), np.float32)
    results = []
    for threads in 1, 2, 5:
        with threadpool_limits(threads):
            twin = Twin(op, lb.get_backend("numba"))
            y, saved = twin.forward(q, k, v)
            results.append([y, *twin.backward(saved, dy)[:3]])
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])
    y, saved = op.forward(*[x.astype(np.float64) for x in (q, k, v)])
    np.testing.assert_allclose(results[0], [y, *op.backward(saved, dy)[:3]], 0, 1e-5)


@pytest.mark.parametrize("spoiled", range(4), ids=["q", "k", "v", "dy"])
def test_a_nan_spreads_as_far_as_in_the_definition(rng, spoiled):
    """Only heads that hold one take the slow products, which leave out the hidden keys."""
    op, arrays = ops.Attention(2, True), rng.standard_normal((4, 2, 150, 6), np.float32)
    arrays[spoiled, 1, 101, 4] = np.nan
    results = []
    for each in op, Twin(op, lb.get_backend("numba")):
        y, saved = each.forward(*arrays[:3])
        results.append([y, *each.backward(saved, arrays[3])[:3]])
    np.testing.assert_allclose(results[1], results[0], 0, 1e-5)
    assert 0 < np.isnan(results[1]).mean() < 1 / 4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_problems(seed):
    rng = np.random.default_rng(seed)
    (samples, heads), (queries, keys) = (
        rng.integers(1, 4, 2).tolist(),
        rng.choice([1, 31, 33, 100, 600], 2).tolist(),
    )
    d, e = rng.choice([1, 16, 50, 130], 2).tolist()
    origin = 1, 2, int(rng.choice([0, keys - queries])), 0
    op = ops.Attention(heads, bool(seed % 2), keep_prob=0.8 if seed % 3 == 0 else 1.0, origin=origin)
    shapes = (samples, queries, heads * d), (samples, keys, heads * d), (samples, keys, heads * e)
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in shapes)
    lengths = rng.integers(keys + 1, size=samples, dtype=np.int32) if rng.integers(2) else None
    dims = np.where(rng.integers(2, size=3), (heads, queries, keys), 1)[rng.integers(3) :]
    bias = rng.standard_normal((samples, *dims), np.float32) if seed > 5 else None
    report = lb.compare(op, q, k, v, lengths, bias, np.array([seed, 1]), backend="numba")
    assert report.verdict == "pass", report
