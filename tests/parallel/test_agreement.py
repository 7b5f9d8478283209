"""Ranks that differ in anything that matters are told what it is, and nothing changes."""

from dataclasses import dataclass

import numpy as np
import pytest

import lbref as lb
from lbref.parallel import MismatchError, RankError, agreement
from tests.parallel.sweep import assert_same

DATA = np.random.default_rng(0).normal(size=(8, 6))


@dataclass(frozen=True)
class Times(lb.ops.Op):
    factor: float

    def forward(self, x):
        return self.factor * x, None

    def backward(self, saved, dy):
        return (self.factor * dy,)


def build(comm, between=lb.Tanh, scale=1.0, **keywords):
    x = lb.Input(6, name="x")
    y = lb.FullyConnected(between(lb.FullyConnected(x, 6, name="f"), name="between"), 6, name="g")
    return lb.Model(y, {lb.MeanSquaredError(y, x): scale}, comm=comm, backend="reference", **keywords)


def refused(call, message):
    def run(comm):
        with pytest.raises(MismatchError, match=f"(?s){message}"):
            call(comm)

    lb.simulate(2, run)


@pytest.mark.parametrize(
    ("differ", "message"),
    [
        (lambda r: {"between": [lb.Tanh, lb.Relu][r]}, "model.*layer between.*rank 0: Tanh.*rank 1: Relu"),
        (lambda r: {"between": lambda x, name: lb.Dropout(x, 0.5 + r / 4, name=name)}, "keep_prob=0.75"),
        (lambda r: {"between": lambda x, name: lb.Apply(Times(r + 1.0), x, name=name)}, "factor=2.0"),
        (lambda r: {"scale": 1 + r}, "model.*loss"),
        (lambda r: {"precision": [None, "bfloat16"][r]}, "model.*precision"),
        (
            lambda r: {"weights": {"g.bias": np.full(6, r)}},
            "weights.*weight g.bias.*same weights on every rank",
        ),
    ],
)
def test_models(differ, message):
    refused(lambda comm: build(comm, **differ(comm.rank)).train_step(DATA, lb.SGD()), message)


@pytest.mark.parametrize("strategy", [None, {"filter_groups": 2}])
def test_weights_that_only_one_rank_loads_again(strategy):
    def call(comm):
        model = build(comm, parallel_strategy=strategy)
        first = model.gather_weights()
        model.train_step(DATA, lb.SGD())
        if comm.rank == 0:
            model.weights.update(first)
        model.predict(DATA)

    refused(call, "about the weights.*rank 0: set after 1 steps")


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda r: lb.SGD(0.1 * (r + 1)), "learn_rate.*rank 1: 0.2"),
        (lambda r: lb.SGD(clip_norm=r or None), "clip_norm"),
        (lambda r: lb.Adam(beta2=0.9 + r / 20), "beta2.*rank 1: 0.95"),
        (lambda r: lb.KFAC(lb.SGD(), damping=r + 1.0), "damping"),
    ],
)
def test_optimizers(optimizer, message):
    refused(
        lambda comm: build(comm).train_step(DATA, optimizer(comm.rank)), f"about the optimizer.*{message}"
    )


def one_entry(x):
    return np.where(np.arange(x.size).reshape(x.shape) == 29, x + 1e-6, x)


@pytest.mark.parametrize("change", [lambda x: x[::-1], lambda x: x[:, ::-1], np.negative, one_entry])
@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: model.train_step(x, lb.SGD()),
        lambda model, x: model.fit(x, lb.SGD(), batch_size=4, progress=False),
        lambda model, x: model.predict(x, batch_size=4),
        lambda model, x: model.forward(DATA).backward(x),
        lambda model, x: model.apply_gradients({"f.matrix": x[:6]}, lb.SGD()),
    ],
)
def test_batches(change, use):
    refused(lambda comm: use(build(comm), change(DATA) if comm.rank else DATA), "about the batch.*DDP")


def test_a_refusal_changes_nothing_and_layouts_do_not_matter():
    def run(comm):
        model, optimizer = build(comm, dtype="float64"), lb.Adam()
        if comm:
            with pytest.raises(MismatchError):
                model.train_step(DATA + comm.rank, optimizer)
        model.train_step(np.asfortranarray(DATA) if comm and comm.rank else DATA, optimizer)
        return model.gather_weights()

    assert_same(lb.simulate(2, run)[1], run(None))


def test_a_huge_array_is_sampled(monkeypatch):
    monkeypatch.setattr(agreement, "LARGEST", 100)
    assert agreement.digest(DATA) == agreement.digest(np.asfortranarray(DATA)) != agreement.digest(DATA[::-1])
    assert agreement.digest(np.broadcast_to(1.0, (10**6, 10**6)))


def test_a_nan_in_one_ranks_samples_stops_them_all():
    def run(comm):
        model, bad = build(comm), DATA.copy()
        bad[7, 0], before = np.nan, model.gather_weights()
        with pytest.raises(FloatingPointError, match="x: this input holds a NaN"):
            model.train_step(bad, lb.SGD())
        assert_same(model.gather_weights(), before, tolerance=0)
        return model.train_step(DATA, lb.SGD())

    assert len(set(lb.simulate(3, run))) == 1


def test_a_users_own_reduction_replaces_the_allreduce():
    def halves(comm, gradients):
        return {key: comm.allreduce(x.astype(np.float16)) for key, x in gradients.items()}

    def run(comm, reduction):
        model = build(comm, reduce_gradients=reduction)
        model.train_step(DATA, lb.SGD(1.0))
        return comm.traffic.bytes, model.gather_weights()

    (sent, got), (usual, expected) = (lb.simulate(2, run, f)[1] for f in (halves, None))
    assert sent == 2 * 2 * 42 < usual / 2
    assert_same(got, expected, tolerance=2e-3)
    assert not np.array_equal(got["f.matrix"], expected["f.matrix"])
    with pytest.raises(RankError, match="(?s)MismatchError.*reduce_gradients returned"):
        lb.simulate(2, run, lambda comm, gradients: gradients)
    with pytest.raises(RankError, match="must return an array of shape"):
        lb.simulate(2, run, lambda comm, gradients: None)
