"""Attention on the GPU or its stand-in, beyond the shared cases."""

import numpy as np
import pytest

import lbref as lb
from lbref import ops
from lbref.backend import Problem, Spec, Twin
from lbref.verify import verify
from lbref_cudnn.ops.attention import Attention
from tests.parallel.sweep import assert_same
from tests.parallel.test_ring import results


def test_chunks_of_queries_give_the_same(gpu, monkeypatch):
    monkeypatch.setattr(Attention, "SCORES", 0)
    monkeypatch.setattr(Attention, "QUERIES", 2)
    verify("cudnn", [f"Attention/{name}" for name in ("causal", "bias", "dropout")], ["float64"]).require()


def test_memory_is_linear_in_the_length(backend):
    def nbytes(length):
        kernel = backend.plan(
            Problem.of(ops.Attention(8, True), [Spec((4, length, 512), np.float32)] * 3 + [None] * 3)
        )
        return sum(spec.nbytes for spec in (*kernel.saved.values(), *kernel.backward_scratch.values()))

    assert nbytes(40960) <= 10 * nbytes(4096)


@pytest.mark.parametrize("rubbish", [np.nan, np.inf])
def test_what_a_later_step_holds_does_not_reach_an_earlier_one(backend, rng, rubbish):
    op, (q, k, v, dy) = ops.Attention(2, True), rng.standard_normal((4, 1, 5, 6))
    v[0, 3, 0] = k[0, 4, 4] = rubbish
    found = []
    for each in op, Twin(op, backend):
        with np.errstate(invalid="ignore"):
            y, saved = each.forward(q, k, v)
            found.append(np.array([y, *each.backward(saved, dy)[:3]]))
    assert np.isfinite(found[1][:2, 0, :3]).all() and not np.isfinite(found[1][0, 0, 3, 0])
    np.testing.assert_allclose(*[np.where(np.isfinite(x), x, np.nan) for x in found], 0, 1e-12)


def test_a_ring_of_two_ranks(gpu):
    for got in lb.simulate(2, results, 5, {"sequence_groups": 2}, "cudnn"):
        assert_same(got, results(None, 5))
