"""Gaussian, Uniform and Bernoulli."""

import numpy as np
import pytest
from scipy import stats

import lbref as lb

X = lb.Input((None, 6), name="x")
DATA = np.zeros((8, 5, 6))


def noisy(layer=None, **options):
    """A model whose loss and gradient depend on each of its random numbers."""
    y = lb.Identity(layer or lb.Gaussian(hint_layer=X, name="noise"), name="y")
    loss = lb.Reduction((X + y + lb.WeightsLayer(6, name="w")) ** 3, "mean")
    return lb.Model(y, loss=loss, **{"backend": "reference", **options})


@pytest.mark.parametrize(
    "layer, law",
    [
        (lb.Gaussian(1, 2, hint_layer=X), stats.norm(1, 2)),
        (lb.Uniform(-1, 3, hint_layer=X), stats.uniform(-1, 4)),
    ],
)
def test_the_distribution_and_that_neighbours_are_independent(layer, law):
    y = noisy(layer).predict(np.zeros((100, 100, 6)))["y"]
    assert stats.kstest(y.ravel(), law.cdf).pvalue > 0.01
    for axis in range(3):
        assert abs(np.corrcoef(y.ravel(), np.roll(y, 1, axis).ravel())[0, 1]) < 4 / y.size**0.5


@pytest.mark.parametrize("prob", [0, 0.3, 1])
def test_bernoulli(prob):
    y = noisy(lb.Bernoulli(prob, hint_layer=X)).predict(np.zeros((100, 100, 6)))["y"]
    assert np.isin(y, [0, 1]).all() and abs(y.mean() - prob) <= 4 * (prob * (1 - prob) / y.size) ** 0.5


def test_each_predicted_sample_is_new_however_they_are_batched():
    model, whole = noisy(), noisy().predict(np.concatenate([DATA] * 3))["y"]
    parts = [model.predict(DATA)["y"], model.predict(DATA)["y"], model.predict(DATA, batch_size=3)["y"]]
    np.testing.assert_array_equal(np.concatenate(parts), whole)
    assert len(np.unique(whole)) == whole.size
    assert not np.isin(noisy(seed=1).predict(DATA)["y"], whole).any()


def test_predicting_changes_nothing_in_training(tmp_path):
    quiet, busy, sgd = noisy(), noisy(), lb.SGD(1e-9)
    losses = []
    for _ in range(2):
        busy.predict(DATA)
        losses.append(quiet.train_step(DATA, sgd))
        assert busy.train_step(DATA, sgd) == losses[-1]
    assert abs(losses[0] - losses[1]) > 1e-3
    busy.save(tmp_path / "m.safetensors")
    loaded = lb.load(tmp_path / "m.safetensors", backend="reference")
    np.testing.assert_array_equal(loaded.predict(DATA)["y"], quiet.predict(DATA)["y"])


def test_training_only():
    for layer, resting in (
        (lb.Gaussian(2, 1, 6, training_only=True), 2),
        (lb.Uniform(0, 3, 6, training_only=True), 1.5),
    ):
        model = lb.Model(lb.Add(X, layer, name="y"), backend="reference")
        assert (model.predict(DATA)["y"] == resting).all() and model.forward(DATA).outputs["y"].std() > 0.5


def trained(comm=None, **options):
    model = noisy(comm=comm, **options)
    loss = model.train_step(DATA, lb.SGD(0.1))
    return np.concatenate([[loss], model.gather_weights()["w.values"], model.predict(DATA)["y"].ravel()])


def test_any_split_dtype_or_backend_draws_the_same(fast):
    others = [
        trained(micro_batches=3),
        trained(recompute=True),
        trained(dtype="float64"),
        trained(backend=fast),
    ]
    for strategy in {}, {"channel_groups": 2}, {"width_groups": 2}:
        others += lb.simulate(2, lambda comm: trained(comm, parallel_strategy=strategy))  # noqa: B023
    for other in others:
        np.testing.assert_allclose(other, trained(), 1e-5, 1e-6)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: lb.Gaussian(64), "Gaussian: give either dims or a hint_layer"),
        (lambda: lb.Gaussian(dims=(None, 2), name="z"), "z: dims must be an integer"),
        (lambda: lb.Gaussian(0, -1, 3), "stdev must be at least 0"),
        (lambda: lb.Uniform(2, 1, 3), "must be finite and in order"),
        (lambda: lb.Bernoulli(1.5, 3), "prob must be between 0 and 1"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
