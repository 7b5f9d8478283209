"""Ring attention equals serial attention, sends the closed form's bytes, and shares work and memory."""

import numpy as np
import pytest

import lbref as lb
from lbref.parallel.ring import Ring
from tests.conftest import available
from tests.parallel.sweep import assert_same


def results(comm, seed, strategy=None, backend="reference", dtype="float64", **keywords):
    """Every result of one random layer. Sizes seldom divide, and are often smaller than the ring."""
    rng = np.random.default_rng(seed)
    samples, queries, keys = rng.integers(1, 4), *rng.choice([1, 2, 5, 8, 13, 40], 2)
    x, lengths = lb.Input((None, 12), name="x"), lb.Input((), "int64", name="n") if rng.integers(2) else None
    memory = lb.Input((None, 5), name="memory") if seed % 4 > 1 else None
    settings = seed % 2, lengths, rng.integers(2), rng.choice([0, 0.3])
    y = lb.MultiHeadAttention(x, 3, memory, *settings, name="y")
    batch = {"x": rng.standard_normal((samples, queries, 12))}
    batch |= {"memory": rng.standard_normal((samples, keys, 5))} if memory else {}
    batch |= {"n": rng.integers((keys if memory else queries) + 1, size=samples)} if lengths else {}
    split = {"comm": comm, "parallel_strategy": strategy, **keywords} if comm else {}
    model = lb.Model(y, lb.MeanSquaredError(y, x), backend=backend, dtype=dtype, **split)
    run = model.forward(batch)
    found = {"y": run.outputs["y"], **run.backward().inputs}
    found |= {f"loss {step}": model.train_step(batch, lb.SGD(0.3)) for step in range(2)}
    kernels = [task.kernel for task in model.schedule(batch).tasks]
    assert not comm or comm.rank or any(isinstance(kernel, Ring) for kernel in kernels)
    return found | model.gather_weights() | {"prediction": model.predict(batch)["y"]}


MIXES = [
    *[(size, {"sequence_groups": size}) for size in (2, 3, 4, 7, 16)],
    (4, {"sequence_groups": 2}),
    (6, {"sequence_groups": 3, "tensor_groups": 2}),
    (8, {"sequence_groups": 2, "tensor_groups": 2, "zero_stage": 3}),
]


@pytest.mark.parametrize("seed", range(32))
def test_it_equals_serial_attention(seed):
    size, strategy = MIXES[seed // 4]
    expected = results(None, seed)
    for got in lb.simulate(size, results, seed, strategy, timeout=120):
        assert_same(got, expected)


@pytest.mark.parametrize("seed", range(4))
def test_with_micro_batches_and_recomputation(seed):
    def run(comm):
        return results(comm, seed, {"sequence_groups": 2}, micro_batches=2, recompute=True)

    assert_same(lb.simulate(2, run, timeout=120)[1], results(None, seed))


@pytest.mark.parametrize("seed", [5, 10, 15])
def test_it_runs_on_the_backends_own_kernel(seed):
    backend = available("numba")
    for got in lb.simulate(3, results, seed, {"sequence_groups": 3}, backend, "float32", timeout=300):
        assert_same(got, results(None, seed, dtype="float32"), tolerance=1e-5)


@pytest.mark.slow
def test_on_mpi_ranks(mpiexec):
    with lb.Cluster(3) as cluster:
        for seed in range(40, 46):
            for got in cluster.run(results, seed, {"sequence_groups": 3}):
                assert_same(got, results(None, seed))


def alone(comm, length, causal):
    x = lb.Input((length, 16), name="x")
    y = lb.MultiHeadAttention(lb.LayerNorm(x), 2, causal=causal, name="y")
    strategy = {"sequence_groups": comm.size}
    model = lb.Model(y, lb.MeanSquaredError(y, x), backend="reference", comm=comm, parallel_strategy=strategy)
    return model, np.ones((2, length, 16), np.float32)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("c", [2, 4])
def test_a_rank_sends_the_closed_forms_bytes_to_its_neighbour(c, causal):
    def sent(comm):
        model, batch = alone(comm, 16, causal)
        traces = model.trace(batch, repeats=1), model.estimate(batch, lb.parallel.CostModel())
        matrices = np.zeros((2, 2, c))
        for matrix, trace in zip(matrices, traces):
            for event in (e for e in trace.events[comm.rank] if e.layer == "y"):
                matrix[int(event.phase == "backward"), list(event.bytes_to)] += list(event.bytes_to.values())
        return matrices

    bsh = 4 * 2 * 16 * 16
    for rank, (counted, predicted) in enumerate(lb.simulate(c, sent)):
        expected = np.zeros((2, c), int)
        expected[:, (rank + 1) % c] += np.array([2, 4]) * bsh * (c - 1) // c
        expected[:, c - 1 - rank] += causal * 2 * bsh // c  # the zigzag: half a block each of q, k, v and y
        assert counted.tolist() == predicted.tolist() == expected.tolist()


def test_under_a_causal_mask_every_rank_has_the_same_work_at_every_turn():
    def pairs(comm):
        model, batch = alone(comm, 32, True)
        (ring,) = (task.kernel for task in model.schedule(batch).tasks if isinstance(task.kernel, Ring))
        return [
            [pair.kernel.inputs[0].shape[1] * pair.kernel.inputs[1].shape[1] for pair in turn]
            for turn in ring.turns
        ]

    assert lb.simulate(4, pairs) == [[[16] * 3, *[[16] * 2] * 3]] * 4  # 2 c + 1 blocks of half the size


def test_memory_falls_with_the_ranks():
    def peak(comm):
        net = lb.zoo.gpt(8, 32, 4, 2, 4096)
        model = net.model(
            backend=available("numba"), comm=comm, parallel_strategy={"sequence_groups": comm.size}
        )
        return model.memory_plan(net.random_batch(1)).peak

    one, two, eight = (max(lb.simulate(size, peak)) for size in (1, 2, 8))
    assert two < 0.6 * one and eight < 0.27 * two, (one, two, eight)


def test_a_later_nan_reaches_no_earlier_step():
    def run(comm):
        model, batch = alone(comm, 12, True)
        batch[:, 8] = np.nan
        return model.predict(batch)["y"]

    y = lb.simulate(3, run)[0]
    assert np.isfinite(y[:, :8]).all() and np.isnan(y[:, 8:]).all()
