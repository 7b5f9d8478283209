"""Random networks under random strategies give the serial outputs, gradients and trained weights."""

import pytest

import lbref as lb
from tests.parallel.sweep import Builder, assert_same, results
from tests.parallel.sweep_sequences import SequenceBuilder


@pytest.mark.parametrize(("seed", "size"), list(enumerate([2, 3, 4, 2, 4] * 2 + [6, 8, 12, 16])))
def test_transformers_on_simulated_ranks(seed, size):
    case = seed, size, "reference", "float64", SequenceBuilder
    expected = results(None, *case)
    for got in lb.simulate(size, results, *case, timeout=120):
        assert_same(got, expected)


@pytest.mark.parametrize(("seed", "size"), list(enumerate([2, 3, 4, 2, 4] * 3 + [5, 6, 8, 12, 16])))
def test_simulated_ranks(seed, size):
    expected = results(None, seed, size)
    for got in lb.simulate(size, results, seed, size, timeout=120):
        assert_same(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 4])
def test_mpi_ranks(mpiexec, size):
    with lb.Cluster(size) as cluster:
        for seed in range(100, 106):
            case = seed, size, "reference", "float64", (Builder, SequenceBuilder)[seed % 2]
            expected = results(None, *case)
            for got in cluster.run(results, *case):
                assert_same(got, expected)


@pytest.mark.parametrize(("seed", "size"), list(enumerate([2, 3, 4, 6, 2, 4])))
def test_fast_kernels_against_the_serial_reference(seed, size, fast):
    for got in lb.simulate(size, results, seed, size, fast, "float32", timeout=300):
        assert_same(got, results(None, seed, size, "reference", "float32"), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [6, 8])
def test_fast_kernels_on_transformers(seed, fast):
    expected = results(None, seed, 2, "reference", "float32", SequenceBuilder)
    for got in lb.simulate(2, results, seed, 2, fast, "float32", SequenceBuilder, timeout=300):
        assert_same(got, expected, tolerance=1e-4)
