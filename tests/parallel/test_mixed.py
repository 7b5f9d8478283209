"""All strategies at once, with micro-batches and recomputation, on random networks of all kinds of layer."""

import pytest

import lbref as lb
from tests.parallel.sweep import assert_same
from tests.parallel.sweep_mixed import Case, trained

SIZES = [2, 4, 3, 2, 4, 6, 2, 4, 8]


def slow(cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    ("seed", "size"), [*enumerate(SIZES), *slow(enumerate([*SIZES, *SIZES, 12, 16, 16, 16], len(SIZES)))]
)
def test_simulated_ranks_train_as_one_does(seed, size):
    expected = trained(None, seed, size)
    for got in lb.simulate(size, trained, seed, size, timeout=300):
        assert_same(got, expected)


def test_real_ranks_train_as_one_does(mpiexec):
    with lb.Cluster(4) as cluster:
        for seed in range(100, 103):
            expected = trained(None, seed, 4)
            for got in cluster.run(trained, seed, 4):
                assert_same(got, expected)


@pytest.mark.parametrize(("seed", "size"), [(50, 4), (51, 2), *slow(enumerate(SIZES, 52))])
def test_predicted_bytes_messages_and_memory_are_the_counted_ones(seed, size):
    case, adam = Case(seed, size), lb.Adam()
    trace = lb.simulate(size, lambda comm: case.model(comm).trace(case.batch, adam, repeats=1))[0]
    model = case.model(None).copy(**case.options, recompute=case.recompute)
    predicted = model.estimate(case.batch, lb.parallel.CostModel(), case.strategy, ranks=size, optimizer=adam)
    assert (predicted.traffic == trace.traffic).all()
    assert (predicted.messages, predicted.memory) == (trace.messages, trace.memory)


def test_a_checkpoint_resumes_under_any_other_mix(tmp_path):
    """With tied weights, dropout, clipping and Adam's state."""
    gpt, path = lb.zoo.gpt(11, 8, 2, 2, 6, dropout=0.1), tmp_path / "model.safetensors"
    batch, adam = gpt.random_batch(5, steps=6), lb.Adam(0.01, eps=1e-3, clip_norm=0.5)
    serial = gpt.model(backend="reference", dtype="float64")
    serial.save(path, adam)

    def resume(comm, strategy, options):
        model = lb.load(path, backend="reference", comm=comm, parallel_strategy=strategy, **options)
        model.train_step(batch)
        model.save(path)

    for size, strategy, options in [
        (4, {"pipeline_groups": 2, "zero_stage": 1}, {"micro_batches": 3}),
        (3, {"zero_stage": 3}, {"recompute": True}),
        (4, {"tensor_groups": 2, "sequence_groups": 2, "zero_stage": 2}, {}),
        (3, {"pipeline_groups": 3, "pipeline_schedule": "interleaved"}, {"micro_batches": 2}),
    ]:
        lb.simulate(size, resume, strategy, options)
        serial.train_step(batch, adam)
    back = lb.load(path, backend="reference")
    assert_same(
        back.gather_weights() | back.optimizer.state(back), serial.gather_weights() | adam.state(serial)
    )
