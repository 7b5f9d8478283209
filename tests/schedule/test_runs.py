"""Runs of entrywise ops become one loop, and give what they give apart."""

import numpy as np
import pytest

import lbref as lb

pytest.importorskip("numba")


def labels(model, batch):
    return [task.kernel.label.partition(":")[2] for task in model.schedule(batch).tasks]


def test_a_divergence_and_its_sum_are_one_loop(rng):
    mean, log_variance = lb.Input(20, name="mean"), lb.Input(20, name="log_variance")
    divergence = lb.Reduction(0.5 * (lb.Exp(log_variance) + mean**2 - 1 - log_variance), name="kl")
    model, batch = (
        lb.Model(divergence, backend="numba"),
        {k: rng.normal(size=(3, 20)) for k in ("mean", "log_variance")},
    )
    name = "loop exp+5 more+reduce"
    assert labels(model, batch) == [name] and str(model.describe(batch)).count(name) == 7
    assert len(labels(lb.Model(divergence, backend=lb.get_backend("numba", fusion=False)), batch)) == 7


def test_a_run_waits_for_what_interrupts_it():
    x = lb.Input(20)
    model = lb.Model(lb.Tanh(x) * lb.Sigmoid(lb.Softmax(x)), backend="numba")
    assert labels(model, np.ones((2, 20))) == ["loop", "loop tanh+sigmoid+multiply"]


def test_what_is_asked_for_or_smaller_stays_apart():
    x, gate = lb.Input((3, 20), name="x"), lb.Input(20, name="gate")
    inner = lb.Tanh(x)
    model = lb.Model([inner, lb.Exp(inner) * lb.Sigmoid(gate)], backend="numba")
    assert labels(model, {"x": np.ones((2, 3, 20)), "gate": np.ones((2, 20))}) == [
        "loop",
        "loop",
        "loop exp+multiply",
    ]


def test_a_weight_is_not_repeated_for_each_sample(backend):
    x = lb.Input((5, 20))
    y = x * lb.Exp(lb.WeightsLayer(20)) + lb.WeightsLayer((5, 20))
    nodes = lb.Model(y, backend=backend).schedule(np.ones((7, 5, 20))).graph.nodes
    assert [node.outputs[0].shape[0] for node in nodes] == [1, 1, 7, 1, 7]


def random_expression(rng):
    x = lb.Input((3, 17), name="x")
    weights = [
        lb.WeightsLayer(dims, weights={"values": lb.NormalInitializer()}) for dims in ((3, 17), (3, 1), ())
    ]
    pool = [x * weights[0], *weights, lb.Gaussian(dims=17)]
    steps = [
        *[lambda a, b: a + b, lambda a, b: a * b, lambda a, b: a - 2 * b, lambda a, b: a / (1 + b**2)],
        *[lambda a, b: lb.Select(a > 0.1, b, a), lambda a, b: lb.Tanh(a), lambda a, b: lb.Dropout(a)],
        *[lambda a, b: lb.Silu(a), lambda a, b: lb.StopGradient(a) * b, lambda a, b: lb.Floor(a + 0.3) + b],
    ]
    for _ in range(24):
        pool.append(rng.choice(steps)(pool[-1 - rng.integers(2)], pool[rng.integers(len(pool))]))
    return lb.Reduction(lb.Tanh(pool[-1]) + lb.Tanh(pool[-2]) * x, "mean")


@pytest.mark.parametrize("seed", range(6))
def test_random_expressions_train_as_they_do_op_by_op(seed):
    rng = np.random.default_rng(seed)
    loss, batch = random_expression(rng), {"x": rng.normal(size=(4, 3, 17))}
    run = lb.Model(loss, loss=loss, backend="reference", dtype="float64").forward(
        batch
    )  # which keeps every tensor
    gradients = run.backward().weights
    for backend in "numba", "reference":
        model = lb.Model(loss, loss=loss, backend=backend)
        before = dict(model.gather_weights())
        assert model.train_step(batch, lb.SGD(1)) == pytest.approx(run.loss, abs=1e-5)
        for key, gradient in gradients.items():
            np.testing.assert_allclose(before[key] - model.weights[key], gradient, 1e-4, 1e-5)
