"""CUDA graphs and streams change when work runs, and never its result."""

import gc

import numpy as np
import pytest

import lbref as lb
from lbref import zoo
from lbref.backend import Spec, get_backend
from lbref.bench import contenders
from lbref.bench.workload import Workload
from lbref.verify import verify
from lbref_cudnn import copies, graphs
from tests.cudnn.test_models import MODELS

pytestmark = pytest.mark.filterwarnings("error:cudnn")  # as when a capture fails

FULL_SIZE = {
    "lenet5": (zoo.lenet5, 64),
    "resnet18": (zoo.resnet18, 32),
    "char gru": (lambda: zoo.char_rnn("gru", steps=64, streaming=False), 32),
    "gpt": (lambda: zoo.gpt(dropout=0.1), 16),
    "attention": (MODELS["attention"], 50),
    "odds and ends": (MODELS["odds and ends"], 50),
}


@pytest.mark.parametrize("name", FULL_SIZE)
def test_graphs_give_the_bits_of_single_calls_as_data_rate_and_dropout_change(gpu, name):
    build, size = FULL_SIZE[name] if gpu else (MODELS[name], 3)
    net, optimizer = build(), lb.Adam(lambda step: 0.01 / (1 + step))
    replayed, eager = (net.model(backend=get_backend("cudnn", graphs=on)) for on in (True, False))
    for seed, samples in enumerate([size] * 4 + [size - 1, size]):
        batch = net.random_batch(samples, seed=seed)
        assert replayed.train_step(batch, optimizer) == eager.train_step(batch, optimizer)
        np.testing.assert_equal(replayed.predict(batch), eager.predict(batch))
    np.testing.assert_equal(dict(replayed.weights), dict(eager.weights))


@pytest.mark.parametrize("name", ["gpt", "vit"])
def test_a_transformers_step_launches_nothing_but_its_two_graphs(gpu, monkeypatch, name):
    """One for forward and backward, and one for the update, which waits to hear that the step is finite."""
    net, optimizer = (
        (zoo.gpt(dropout=0.1) if name == "gpt" else zoo.vit()) if gpu else MODELS[name](),
        lb.Adam(),
    )
    model, batch, replays, launch = (
        net.model(backend="cudnn"),
        net.random_batch(4),
        [],
        graphs.Replay.__call__,
    )
    monkeypatch.setattr(graphs.Replay, "__call__", lambda self: (replays.append(self), launch(self)))
    for _ in range(3):
        replays.clear()
        model.train_step(batch, optimizer)
    assert [len(replay.launches) for replay in replays if replay.calls] == [1, 1]
    assert len(replays[0].calls) > 40 and replays[1].launches != replays[1].calls


def test_every_kind_of_kernel_can_be_captured(gpu, monkeypatch):
    some = [
        "*/plain",
        "Convolution/3x3 asymmetric",
        "LSTM/lengths",
        "LSTM/projection",
        "Softmax*/*large*",
        "*Update",
        "Dropout*",
    ]
    verify("cudnn", some, ["float32"]).require()  # the run that sets the libraries up

    def captured(self):
        with self.gpu:
            self._capture()
            self.gpu.follow_stream()
            for launch in self.launches:
                launch()

    monkeypatch.setattr(graphs.Replay, "__call__", captured)
    verify("cudnn", some, ["float32"]).require()


@pytest.mark.parametrize("task", ["train", "predict"])
def test_the_benchmark_notices_a_wrong_replay(gpu, monkeypatch, task):
    workload, record = Workload(zoo.digits_cnn, 4, task), graphs._record
    contenders.lbref(workload, "cudnn")
    monkeypatch.setattr(graphs, "_record", lambda stream, calls: record(stream, calls[1:] or calls))
    with pytest.raises(RuntimeError, match="in step 2, .* differs with and without CUDA graphs"):
        contenders.lbref(workload, "cudnn")


def test_a_broken_capture_is_blamed_on_the_call_that_broke_it(backend):
    total, one = backend.cupy.zeros(3), backend.cupy.ones(3)
    wait = lambda: backend.cupy.cuda.get_current_stream().synchronize()  # noqa: E731
    step = backend.replay([*backend.add(total, one), wait], repeated=True)
    with pytest.warns(RuntimeWarning, match="could not be captured.*not permitted") as caught:
        for _ in range(4):
            step()
    assert len(caught) == 1 and gc.isenabled()
    assert backend.download(total).tolist() == [4, 4, 4]


def test_work_stays_in_order_when_the_user_changes_streams(gpu, backend):
    net, optimizer = zoo.resnet18() if gpu else zoo.digits_cnn(), lb.SGD(0.01)
    hopping, staying = net.model(backend=backend), net.model(backend="cudnn")
    for seed in range(5):
        batch = net.random_batch(4, seed)
        expected = staying.train_step(batch, optimizer)
        with backend.cupy.cuda.Stream(non_blocking=True):
            assert hopping.train_step(batch, optimizer) == expected
        with backend.cupy.cuda.Stream(non_blocking=True):
            hopping.weights["scores.bias"] = staying.weights["scores.bias"] = np.arange(10.0) * seed / 10
    np.testing.assert_equal(dict(hopping.weights), dict(staying.weights))


@pytest.mark.parametrize("seed", range(5))
def test_copies_that_share_a_launch_keep_their_order(backend, seed):
    rng = np.random.default_rng(seed)
    expected = rng.normal(size=20_000).astype(np.float32)
    memory, calls = backend.empty(Spec(expected.shape, np.float32)), []
    backend.upload(memory, expected)
    for size in rng.choice([1, 7, 300, 1500], 150):
        first, second = rng.integers(0, 10_000 - size, 2) + rng.permutation([0, 10_000])
        calls += backend.copy(memory[first : first + size], memory[second : second + size])
        expected[first : first + size] = expected[second : second + size]
    step = backend.replay(calls, repeated=True)
    step()
    np.testing.assert_array_equal(backend.download(memory), expected)
    assert 5 < len(step.calls) < 75 and any(isinstance(call, copies.Copies) for call in step.calls)


def test_a_copy_onto_itself_launches_nothing_but_one_from_another_view_does(backend):
    memory = backend.empty(Spec((3, 4), np.float32))
    backend.upload(memory, np.arange(12).reshape(3, 4))
    assert backend.copy(memory[1:], memory[1:]) == []
    backend.replay(backend.copy(memory[:, :1], memory[:1, :1]))()  # both start at the same address
    assert backend.download(memory)[:, 0].tolist() == [0, 0, 0]
