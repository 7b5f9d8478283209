"""Whole models under the stand-in, against the reference backend."""

import gc
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import lbref as lb
import lbref_cudnn
from lbref import zoo
from lbref.backend import get_backend
from lbref.backend.foreign import Handle

pytestmark = pytest.mark.filterwarnings("error:cudnn")  # as when a capture fails


def odds_and_ends():
    """What the ready-made models lack: dropout, two directions, a projection, and kernels of array code."""
    x, label = lb.Input((5, 3), name="x"), lb.Input((), dtype="int64", name="label")
    h = lb.LSTM(x, hidden_size=4, num_layers=2, bidirectional=True, dropout=0.3, projection_size=2)
    h = lb.GRU(lb.Tanh(h), hidden_size=3, linear_before_reset=False)
    h = lb.Dropout(lb.EntrywiseScaleBias(lb.Elu(h)), keep_prob=0.7)
    scores = lb.FullyConnected(lb.BatchNormalization(h), num_neurons=3, name="scores")
    return zoo.Blueprint((scores,), lb.SoftmaxCrossEntropy(scores, label))


def attention():
    """One block of a transformer with a single head, from the layers that it is made of."""
    tokens, label = (lb.Input((6,), dtype="int64", name=name) for name in ("tokens", "label"))
    x = lb.Embedding(tokens, 11, 8)
    query, key, value = (lb.ChannelwiseFullyConnected(lb.LayerNorm(x), 8) for _ in range(3))
    x = x + lb.Dropout(lb.Softmax(query @ lb.Transpose(key, (1, 0)), axis=-1), keep_prob=0.9) @ value
    x = lb.Gelu(x + lb.FullyConnected(x, 8))
    scores = lb.ChannelwiseFullyConnected(x, 11, name="scores")
    return zoo.Blueprint((scores,), lb.SoftmaxCrossEntropy(scores, label, axis=-1))


MODELS = {
    "attention": attention,
    "gpt": lambda: zoo.gpt(11, 8, 2, 2, 16, dropout=0.1),
    "vit": lambda: zoo.vit((2, 4, 4), 2, 8, 1, 2),
    "lenet5": zoo.lenet5,
    "vgg": lambda: zoo.vgg(dims=(3, 8, 8), widths=(4, 8)),
    "resnet18": lambda: zoo.resnet18(width=4),
    "digits_cnn": zoo.digits_cnn,
    "digits_gru": zoo.digits_gru,
    "unet": lambda: zoo.unet((1, 9, 10), width=2),
    "unet 3-d": lambda: zoo.unet((1, 5, 6, 7), width=2, levels=1),
    "cosmoflow": lambda: zoo.cosmoflow(size=16, width=2),
    "char lstm": lambda: zoo.char_rnn("lstm", hidden_size=6, num_layers=2),
    "char gru": lambda: zoo.char_rnn("gru", hidden_size=6, num_layers=2, steps=5, streaming=False),
    "odds and ends": odds_and_ends,
}


def assert_close(got, expected, tolerance):
    for key, value in expected.items():
        np.testing.assert_allclose(got[key], value, rtol=tolerance, atol=tolerance, err_msg=key)


@pytest.mark.parametrize("name", MODELS)
def test_training_matches_the_reference(gpu, name):
    """The first step runs call by call, the second is captured, and the others are replays on new data."""
    net = MODELS[name]()
    ours, reference = (net.model(backend=backend, dtype="float64") for backend in ("cudnn", "reference"))
    optimizer = lb.SGD(lambda step: 0.01 / (1 + step), momentum=0.9, weight_decay=0.01)
    for seed, size in enumerate([3, 3, 3, 2, 3]):
        batch = net.random_batch(size, seed=seed, steps=5)
        assert ours.train_step(batch, optimizer) == pytest.approx(
            reference.train_step(batch, optimizer), 1e-9
        )
        if seed % 2 == 0:
            assert_close(ours.predict(batch), reference.predict(batch), 1e-9)
    assert_close(ours.weights, reference.weights, 1e-9)


@pytest.mark.parametrize("name", ["lenet5", "char gru", "gpt"])
@pytest.mark.parametrize("optimizer", [lb.SGD(0.01, momentum=0.9), lb.Adam()], ids=["sgd", "adam"])
def test_a_step_is_two_graphs_and_only_the_batch_and_the_loss_cross_the_bus(device, name, optimizer):
    net = MODELS[name]()
    model, batch = net.model(backend="cudnn"), net.random_batch(4)
    for _ in range(3):
        device.counts.clear()
        model.train_step(batch, optimizer)
    rates, counter = 4 * 4, 2 * 8 * (name == "gpt")  # its dropout reads the seed and the step count
    assert device.counts == {
        "graphs": 2,
        "from host": sum(x.nbytes for x in batch.values()) + rates + counter,
        "to host": 2 * 4,  # the loss, and the norm that shows whether the gradient is finite
    }


@pytest.mark.parametrize(("options", "tolerance"), [({"graphs": False}, 1e-5), ({"math": "tf32"}, 3e-3)])
def test_float32_training_with_options(gpu, options, tolerance):
    net, optimizer = MODELS["vgg"](), lb.SGD(0.01, clip_norm=0.5)
    ours, reference = net.model(backend=get_backend("cudnn", **options)), net.model(backend="reference")
    for model in ours, reference:
        model.fit(net.random_batch(12), optimizer, batch_size=4, progress=False)
    assert_close(ours.weights, reference.weights, tolerance)


@pytest.mark.parametrize(("name", "most"), [("lenet5", 55), ("resnet18", 300), ("char gru", 35)])
def test_launches_in_a_step(device, name, most):
    """A call of cuDNN or cuBLAS counts as one."""
    net, optimizer = MODELS[name](), lb.SGD(0.01, momentum=0.9)
    model, batch = net.model(backend=get_backend("cudnn", graphs=False)), net.random_batch(4)
    for _ in range(2):
        device.counts.clear()
        model.train_step(batch, optimizer)
    assert device.counts["launches"] <= most and not device.counts["graphs"]


def test_a_data_set_of_cupy_arrays_stays_on_the_device(device, backend):
    net = zoo.digits_cnn()
    data, (ours, reference) = net.random_batch(10), (net.model(backend=b) for b in (backend, "reference"))
    there = {name: backend.cupy.asarray(x) for name, x in data.items()}
    device.counts.clear()
    history = ours.fit(there, lb.SGD(0.01), batch_size=4, metrics="accuracy", progress=False)
    assert device.counts["from host"] + device.counts["to host"] < data["image"].nbytes / 4
    assert_close(
        history, reference.fit(data, lb.SGD(0.01), batch_size=4, metrics="accuracy", progress=False), 1e-5
    )
    scores = ours.predict({"image": there["image"]})
    assert type(scores["scores"]) is np.ndarray
    assert_close(scores, reference.predict(data), 1e-5)
    with pytest.raises(ValueError, match="labels must be between 0 and 9"):
        ours.train_step(there | {"label": there["label"] + 10}, lb.SGD(0.01))


@pytest.mark.parametrize("name", ["digits_cnn", "odds and ends"])
def test_gradcheck_and_compare_of_a_model(gpu, name):
    net = MODELS[name]()
    model, batch = net.model(backend="cudnn"), net.random_batch(3)
    assert (report := lb.gradcheck(model, batch, backend="cudnn")).passed, str(report)
    assert ("no GPU" in report.about["gpu"]) != gpu
    assert (report := lb.compare(model, batch, backend="cudnn")).passed, str(report)


def test_two_ranks_train_like_one(gpu):
    """Halo exchanges and allreduces need the host, so they run between graphs."""
    net = zoo.digits_cnn(4)

    def train(comm, backend="cudnn"):
        strategy = comm and lb.ParallelStrategy(height_groups=2)
        model, optimizer = net.model(backend=backend, comm=comm, parallel_strategy=strategy), lb.SGD(0.01)
        return [model.train_step(net.random_batch(4, seed), optimizer) for seed in range(3)]

    np.testing.assert_allclose(lb.simulate(2, train), [train(None, "reference")] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("home", "own"), [("cudnn", "reference"), ("reference", "cudnn"), ("cudnn", "cudnn")]
)
def test_a_layer_may_have_a_backend_of_its_own(gpu, home, own):
    image = lb.Input((1, 5, 5), name="image")
    net = zoo.classifier(lb.FullyConnected(lb.Convolution(image, 2, 3, backend=own), num_neurons=3))
    ours, reference = net.model(backend=home), net.model(backend="reference", uniform=True)
    for model in ours, reference:
        model.fit(net.random_batch(6), lb.SGD(0.1), batch_size=2, progress=False)
    assert_close(ours.weights, reference.weights, 1e-5)


def test_a_pickled_model_keeps_its_backends_options(gpu):
    model = zoo.digits_cnn(4).model(backend=get_backend("cudnn", math="tf32", workspace_limit=5000))
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.backend.math, copy.backend.workspace_limit) == ("tf32", 5000)
    assert_close(copy.weights, model.weights, 0)


def test_describe_tells_native_kernels_from_array_code(gpu):
    text = str(odds_and_ends().model(backend="cudnn").describe())
    assert all(f"cudnn:{kernel}" in text for kernel in ("rnn", "cublas", "cross_entropy", "cupy"))
    assert "numpy" not in text


def test_only_a_request_for_cudnn_uses_the_gpu(device):
    net = zoo.digits_cnn()
    net.model(backend="auto").schedule(net.random_batch(2))
    assert not device.counts


@dataclass(frozen=True)
class Cube(lb.ops.Op):
    def forward(self, x):
        return x**3, x

    def backward(self, x, dy):
        return 3 * x**2 * dy


def test_a_users_op_runs_on_cupy_once_it_is_registered(gpu, monkeypatch, rng):
    monkeypatch.setattr(lbref_cudnn.Backend, "twins", lb.backend.Twins())
    model, x = lb.Model(lb.Apply(Cube(), lb.Input((3,)), name="y"), backend="cudnn"), rng.normal(size=(2, 3))
    with pytest.raises(lb.Unsupported, match="cudnn has no kernel for Cube"):
        model.predict(x)
    lbref_cudnn.Backend.twins.of(Cube)(lbref_cudnn.ArrayCode)
    np.testing.assert_allclose(model.predict(x)["y"], x**3, rtol=1e-6)


def test_a_step_that_cannot_be_captured_warns_once_and_stays_right(gpu, monkeypatch):
    monkeypatch.setattr(lbref_cudnn.EagerArrayCode, "on_host", False)
    net, optimizer = odds_and_ends(), lb.SGD(0.01)
    ours, reference = net.model(backend="cudnn"), net.model(backend="reference")
    with pytest.warns(RuntimeWarning, match="could not be captured.*cuBLAS") as caught:
        for model in [ours, reference] * 3:
            model.train_step(net.random_batch(3), optimizer)
    assert len(caught) == 1 and gc.isenabled()
    assert_close(ours.weights, reference.weights, 1e-5)


def test_native_objects_go_with_their_model(device):
    gc.collect()
    before, net = Handle.live, MODELS["char lstm"]()
    model = net.model(backend="cudnn")
    for steps in (2, 3, 3):
        model.train_step(net.random_batch(2, steps=steps), lb.SGD(0.01))
    assert Handle.live > before
    del model
    device.calls.clear()
    gc.collect()
    assert Handle.live == before
