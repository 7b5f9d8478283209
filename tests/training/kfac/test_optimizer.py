import numpy as np
import pytest

import lbref as lb
from lbref import zoo
from lbref.bench import kfac as race
from lbref.training.kfac import factors
from tests.conftest import available


def every_block():
    x = lb.Convolution(lb.Input((2, 5, 4), name="image"), 4, 3, padding=1, groups=2, name="conv")
    x = lb.Reshape(lb.Tanh(lb.BatchNormalization(x, name="bn")), (4, 20))
    x = lb.GRU(lb.ChannelwiseFullyConnected(x, 5, name="steps"), 3, num_layers=2, dropout=0.2, name="gru")
    return zoo.classifier(lb.FullyConnected(x, 3, name="scores"))


NET = every_block()


def train(sizes=(7, 2, 7, 5, 1, 7), settings={}, **keywords):  # noqa: B006
    model = NET.model(**{"backend": "reference", "dtype": "float64", **keywords})
    kfac = lb.KFAC(lb.SGD(0.05, 0.9), **settings)
    for seed, size in enumerate(sizes):
        model.train_step(NET.random_batch(size, seed), kfac)
    return model, kfac


def assert_close(got, expected, tolerance):
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(got[key], value, rtol=tolerance, atol=tolerance, err_msg=key)


def snapshot(model, kfac):
    return model.gather_weights() | kfac.state(model)


@pytest.mark.parametrize("kl_clip", [None, 1e-3])
def test_a_step_solves_the_damped_kronecker_system(kl_clip):
    net = zoo.classifier(lb.FullyConnected(lb.Input((4,), name="image"), 3, name="scores"))
    model, batch = net.model(backend="reference", dtype="float64"), net.random_batch(9)

    def flat(arrays):
        return np.column_stack([arrays["scores.matrix"], arrays["scores.bias"]]).ravel()

    before, gradient = flat(model.weights), flat(model.forward(batch).backward().weights)
    model.train_step(batch, kfac := lb.KFAC(lb.SGD(0.5, momentum=0.75), damping=0.04, kl_clip=kl_clip))
    (A,), (G,) = kfac.factors(model)["scores.matrix"]
    pi = np.sqrt(np.trace(A) / 5 / (np.trace(G) / 3))
    fisher = np.kron(G + 0.2 / pi * np.eye(3), A + 0.2 * pi * np.eye(5))
    step = 0.5 * np.linalg.solve(fisher, gradient)
    if kl_clip:
        step *= np.sqrt(kl_clip / ((4 * step) @ fisher @ (4 * step)))
    np.testing.assert_allclose(before - flat(model.weights), step, rtol=1e-10)


def test_factors_are_running_averages_and_both_intervals_are_kept():
    net = zoo.classifier(lb.FullyConnected(lb.Input((1,), name="image"), 2, has_bias=False, name="scores"))
    model, seen = net.model(backend="reference"), []
    kfac = lb.KFAC(lb.SGD(0.01), kronecker_decay=0.6, factor_interval=2, inverse_interval=3)
    for x in range(1, 8):
        model.train_step({"image": [[x]], "label": [0]}, kfac)
        seen.append(
            [kfac.state(model)[f'kfac/{kind}/A/["scores.matrix"]'].item() for kind in ("factors", "inverses")]
        )
    running, inverses = np.transpose(seen)
    np.testing.assert_allclose(running, [1, 1, 5, 5, 13, 13, 27.4])
    assert list(np.flatnonzero(np.diff(inverses)) + 1) == [3, 6]


def test_the_default_intervals_grow_and_a_measurement_counts_for_those_left_out():
    net = zoo.classifier(lb.FullyConnected(lb.Input((1,), name="image"), 2, has_bias=False, name="scores"))
    model, kfac, seen = net.model(backend="reference", dtype="float64"), lb.KFAC(lb.SGD(0.01)), []
    for step in range(130):
        model.train_step({"image": [[(1 + step) ** 0.5]], "label": [step % 2]}, kfac)
        state = kfac.state(model)
        seen.append([state[f'kfac/{kind}/A/["scores.matrix"]'].item() for kind in ("factors", "inverses")])
    measured, inverted = (list(np.flatnonzero(np.diff(own)) + 1) for own in np.transpose(seen))
    assert measured == [*range(2, 16, 2), *range(16, 32, 4), *range(32, 64, 8), *range(64, 130, 16)]
    assert inverted == [4, 8, 12, 16, 24, 32, 48, 64, 96, 128]
    steps = np.array([0, *measured])
    assert seen[-1][0] == pytest.approx(np.average(1 + steps, weights=np.diff(steps, append=144)))


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-4), ("bfloat16", 0.05)])
def test_every_backend_trains_alike(backend, precision, tolerance):
    expected, _ = train([16] * 5)
    model, _ = train(
        [16] * 5,
        backend="auto" if precision and backend != "reference" else backend,
        dtype="float32",
        precision=precision,
    )
    assert_close(model.gather_weights(), expected.gather_weights(), tolerance)


def test_three_ranks_give_the_serial_result_and_share_the_inversions(monkeypatch):
    inverted = []

    def counting(pair, damping, invert=factors.damped_inverses):
        inverted.append(pair)
        return invert(pair, damping)

    monkeypatch.setattr(factors, "damped_inverses", counting)
    expected, count = snapshot(*train()), len(inverted)
    for got in lb.simulate(3, lambda comm: snapshot(*train(comm=comm))):
        assert_close(got, expected, 1e-10)
    assert len(inverted) == 2 * count


def test_the_dearest_inverse_gets_a_rank_to_itself():
    pairs = {(str(n),): factors.Factors(np.eye(n)[None], np.eye(1)[None]) for n in (2, 9, 3, 4)}
    assert factors.owners(pairs, 2) == {("9",): 0, ("4",): 1, ("3",): 1, ("2",): 1}


@pytest.mark.parametrize("strategy", [{"height_groups": 2}, {"filter_groups": 2}])
def test_other_strategies_are_refused_unless_their_layers_are_disabled(strategy):
    settings = {"disable_layers": ["conv", "bn", "steps", "scores"]}

    def rank(comm):
        with pytest.raises(ValueError, match="conv: K-FAC needs it split by sample"):
            train(comm=comm, parallel_strategy=strategy)
        return train(settings=settings, comm=comm, parallel_strategy=strategy)[0].gather_weights()

    assert_close(lb.simulate(2, rank)[1], train(settings=settings)[0].gather_weights(), 1e-10)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_singular_factor_is_an_error_on_every_rank_that_changes_nothing(ranks):
    def rank(comm):
        model, kfac = train([], {"damping": 0}, comm=comm)
        before = snapshot(model, kfac)
        with pytest.raises(FloatingPointError, match="is singular; raise damping"):
            model.train_step(NET.random_batch(4), kfac)
        assert_close(snapshot(model, kfac), before, 0)

    lb.simulate(ranks, rank)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("steps", [0, 1])
def test_nan_in_a_batch_is_an_error_that_changes_nothing(steps):
    model, kfac = train([4] * steps)
    before, batch = snapshot(model, kfac), NET.random_batch(4)
    batch["image"][1, 0, 0, 0] = np.nan
    with pytest.raises(FloatingPointError, match="image: this input holds a NaN .* reaches conv first"):
        model.train_step(batch, kfac)
    assert_close(snapshot(model, kfac), before, 0)


def test_layers_with_no_input_or_no_error_signal_stay_finite():
    net = zoo.digits_cnn(2)
    model, kfac = net.model(backend="reference"), lb.KFAC(lb.SGD(0.1))
    model.weights["conv1.bias"] = [-100, -100]
    model.fit(net.random_batch(12), kfac, epochs=2, batch_size=4, progress=False)
    assert all(np.isfinite(weight).all() for weight in model.weights.values())


@pytest.mark.parametrize(("settings", "plain"), [({}, "embedding"), ({"max_factor_size": 50}, "scores")])
def test_a_weight_without_a_block_is_named_and_keeps_its_gradient(settings, plain, recwarn):
    net = zoo.char_rnn("gru", 4)
    batch, (sgd, warned, told) = net.random_batch(3), [net.model(backend="reference") for _ in range(3)]
    sgd.train_step(batch, lb.SGD(0.1))
    with pytest.warns(UserWarning, match=f"disable_layers=.*'{plain}'"):
        warned.train_step(batch, lb.KFAC(lb.SGD(0.1), **settings))
    told.train_step(batch, lb.KFAC(lb.SGD(0.1), disable_layers=["embedding", plain]))
    assert not recwarn
    assert_close(dict(told.weights), dict(warned.weights), 0)
    for key, value in sgd.weights.items():
        assert np.array_equal(told.weights[key], value) == key.startswith(("embedding", plain))


def test_freezing_and_unfreezing():
    model, kfac = train([4])
    kernel = model.weights["conv.kernel"]
    model.freeze("conv", "bn")
    model.fit(NET.random_batch(8), kfac, batch_size=4, progress=False)
    assert "conv.kernel" not in kfac.factors(model) and np.array_equal(model.weights["conv.kernel"], kernel)
    model.unfreeze("conv")
    model.fit(NET.random_batch(8), kfac, batch_size=4, progress=False)
    assert "conv.kernel" in kfac.factors(model)


def test_a_layer_in_another_dtype_is_preconditioned_too():
    x = lb.FullyConnected(lb.Input((3,), name="image"), 3, dtype="float64", name="wide")
    net = zoo.classifier(lb.FullyConnected(x, 3, weights=x, name="scores"))
    model, kfac = net.model(backend="reference"), lb.KFAC(lb.Adam())
    model.train_step(net.random_batch(5), kfac)
    assert list(kfac.factors(model)) == ["wide.matrix"]


def test_a_resumed_fit_equals_an_unbroken_one(backend, tmp_path):
    data, path = NET.random_batch(20), tmp_path / "model.safetensors"
    model, kfac = train([], {"damping": 0.01, "disable_layers": "steps"}, backend=backend, dtype="float32")
    model.fit(data, kfac, batch_size=7, progress=False)
    model.save(path, optimizer=kfac)
    resumed = lb.load(path, backend=backend)
    for each, optimizer in [(model, kfac), (resumed, resumed.optimizer)]:
        each.fit(data, optimizer, epochs=2, batch_size=7, progress=False)
    assert_close(snapshot(resumed, resumed.optimizer), snapshot(model, kfac), 0)


@pytest.mark.parametrize("value", [np.eye(2)[None], np.zeros(3), None])
def test_a_state_that_does_not_fit_is_refused(value):
    model, kfac = train([4])
    state, key = kfac.state(model), 'kfac/inverses/G/["bn.scale", "bn.bias"]'
    del state[key]
    with pytest.raises(ValueError, match="does not fit this model"):
        kfac.load_state(model, state if value is None else state | {key: value})


@pytest.mark.parametrize(
    "settings",
    [
        {"damping": -1},
        {"kronecker_decay": 1},
        {"factor_interval": 0},
        {"kl_clip": 0},
        {"disable_layers": "absent"},
    ],
    ids=str,
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))}|absent"):
        train([2], settings)


def test_misuse_is_explained():
    model, kfac = train([])
    with pytest.raises(TypeError, match="wraps an optimizer"):
        lb.KFAC(0.1)
    with pytest.raises(ValueError, match="use train_step or fit"):
        model.apply_gradients(model.forward(NET.random_batch(2)).backward(), kfac)
    with pytest.raises(ValueError, match="before the first training step"):
        kfac.plot(model)


def test_the_plot_has_a_row_for_each_block():
    model, kfac = train([4])
    drawing = kfac.plot(model, ["conv.kernel", "gru.hh_matrix_l1"])
    titles = [panel.get_title() for panel in drawing.axes if panel.images]
    assert titles == ["conv.kernel: A", "conv.kernel: G", "gru.hh_matrix_l1: A", "gru.hh_matrix_l1: G"]
    assert drawing._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(KeyError, match="no block is called 'conv'"):
        kfac.plot(model, "conv")


def test_the_defaults_learn_the_digits_in_half_the_steps_of_tuned_sgd():
    available("numba")
    net, (data, _) = zoo.digits_cnn(), zoo.digits()
    kfac, sgd = (
        sum(race.trial(net, data, optimizer, seed).steps for seed in race.SEEDS)
        for optimizer in (lb.KFAC(lb.SGD(0.05, 0.9)), lb.SGD(0.15, 0.8))
    )
    assert 2 * kfac <= sgd < np.inf
