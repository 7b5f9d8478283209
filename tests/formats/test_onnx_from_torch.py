"""Real exports, from both of PyTorch's exporters, with the batch size fixed and free."""

import numpy as np
import pytest

import lbref as lb
from tests.conftest import optional
from tests.networks import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def network(torch, name):
    """A module, and for each of its inputs the shape, with None for the batch axis."""
    nn, f = torch.nn, torch.nn.functional

    def cnn(m, x):
        h = f.max_pool2d(f.relu(m.conv(x)), 2)
        return f.log_softmax(m.head(h.view(h.size(0), -1)), 1)

    def resnet(m, x):
        h = f.relu(m.stem(x))
        h = f.relu(h + m.conv(f.relu(m.norm(h))))
        return m.head(f.adaptive_avg_pool2d(h, 1).flatten(1))

    def unet(m, x):
        skip = f.relu(m.down(x))
        low = m.low(f.max_pool2d(skip, 2))
        ups = m.up(low), f.interpolate(low, scale_factor=2)
        ups += (f.interpolate(low, scale_factor=2, mode="bilinear", align_corners=True),)
        rows = skip.size(2) - ups[0].size(2)
        return m.head(torch.cat([skip, *[f.pad(up, [0, 0, rows // 2, rows - rows // 2]) for up in ups]], 1))

    def both_ends(m, x):
        _, (hidden, _) = m.rnn(m.embedding(x))
        return m.head(torch.cat([hidden[-2], hidden[-1]], 1))

    def conv(inputs):
        return nn.Conv2d(inputs, 4, 3, padding=1)

    image, head = [(None, 3, 9, 8)], nn.Linear(4, 3)
    forward, shapes, parts = {
        "cnn": (cnn, image, {"conv": conv(3), "head": nn.Linear(64, 3)}),
        "resnet": (
            resnet,
            image,
            {"stem": conv(3), "norm": nn.BatchNorm2d(4), "conv": conv(4), "head": head},
        ),
        "unet": (
            unet,
            image,
            {"down": conv(3), "low": conv(4), "up": nn.ConvTranspose2d(4, 4, 2, 2), "head": conv(16)},
        ),
        "gru": (
            lambda m, x: m.head(m.rnn(x)[0][:, -1]),
            [(None, 5, 3)],
            {"rnn": nn.GRU(3, 4, 2, batch_first=True), "head": head},
        ),
        "time_major": (
            lambda m, x, h, c: m.head(m.rnn(x, (h, c))[0]),
            [(5, None, 3), (4, None, 2), (4, None, 2)],
            {"rnn": nn.LSTM(3, 2, 2, bidirectional=True), "head": head},
        ),
        "text": (
            both_ends,
            [(None, 5)],
            {
                "embedding": nn.Embedding(7, 3),
                "rnn": nn.LSTM(3, 2, 2, bidirectional=True, batch_first=True),
                "head": head,
            },
        ),
        "rnn": (lambda m, x: m.head(m.rnn(x)[0]), [(5, None, 3)], {"rnn": nn.RNN(3, 4), "head": head}),
    }[name]

    class Module(nn.Module):
        def forward(self, x, h=None, c=None):
            return forward(self, x) if h is None else forward(self, x, h, c)

    module = Module()
    for key, part in parts.items():
        module.add_module(key, part)
    return module.eval(), dict(zip(("x", "h", "c"), shapes))


def arrays(torch, shapes, count):
    sized = {key: [size or count for size in shape] for key, shape in shapes.items()}
    return {
        key: torch.randint(7, size) if len(size) == 2 else torch.randn(size) for key, size in sized.items()
    }


def exported(torch, name, path, count=1, **options):
    torch.manual_seed(0)
    module, shapes = network(torch, name)
    example = tuple(arrays(torch, shapes, count).values())
    torch.onnx.export(
        module, example, path, input_names=list(shapes), output_names=["y"], verbose=False, **options
    )
    return module, shapes


NAMES = "cnn", "resnet", "unet", "gru", "time_major", "text", "rnn"


EXPORTS = [(name, how) for name in NAMES for how in ("one", "two", "free")]
EXPORTS += [(name, "dynamo") for name in ("resnet", "unet", "text", "rnn")]  # that exporter is slow


@pytest.mark.parametrize(("name", "how"), EXPORTS)
def test_outputs_match_for_another_batch_size(torch, name, how, tmp_path):
    if how == "dynamo":
        optional("onnxscript")
    sizes = network(torch, name)[1]
    free = {key: {shape.index(None): "n"} for key, shape in sizes.items()} if how == "free" else None
    options = {"count": 1 + (how == "two"), "dynamo": how == "dynamo", "dynamic_axes": free}
    module, shapes = exported(torch, name, tmp_path / "m.onnx", **options)
    batch = arrays(torch, shapes, 3)
    actual = lb.import_onnx(tmp_path / "m.onnx").predict({key: x.numpy() for key, x in batch.items()})
    assert_same(actual, {"y": module(*batch.values()).detach().numpy()}, 1e-5)


def test_a_free_time_axis_stays_free_and_the_stack_stays_plain(torch, tmp_path):
    module, _ = exported(
        torch, "gru", tmp_path / "m.onnx", dynamo=False, dynamic_axes={"x": {0: "n", 1: "t"}}
    )
    model, x = lb.import_onnx(tmp_path / "m.onnx"), torch.randn(2, 11, 3)
    assert_same(model.predict(x.numpy()), {"y": module(x).detach().numpy()}, 1e-5)
    assert model.layers["gru2"].parents == (model.layers["gru1"],)


def with_loss(path, **keywords):
    y = lb.import_onnx(path).layers["y"]
    return lb.Model(y, loss=lb.MeanSquaredError(y, lb.Constant(0, hint_layer=y)), **keywords)


@pytest.mark.parametrize("name", ["cnn", "unet", "gru", "text"])
def test_training_follows_pytorch(torch, name, tmp_path, backend):
    module, shapes = exported(torch, name, tmp_path / "m.onnx", dynamo=False)
    model, x = with_loss(tmp_path / "m.onnx", backend=backend), arrays(torch, shapes, 4)["x"]
    ours, theirs = lb.SGD(0.05), torch.optim.SGD(module.parameters(), 0.05)
    for _ in range(3):
        theirs.zero_grad()
        (loss := module(x).square().mean()).backward()
        theirs.step()
        assert model.train_step(x.numpy(), ours) == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("name", ["unet", "resnet"])
def test_an_import_can_be_partitioned(torch, name, tmp_path):
    _, shapes = exported(torch, name, tmp_path / "m.onnx", dynamo=False)
    x = arrays(torch, shapes, 2)["x"].numpy()

    def gradients(comm=None):
        strategy = comm and lb.ParallelStrategy(height_groups=2)
        keywords = {"backend": "reference", "dtype": "float64", "comm": comm, "parallel_strategy": strategy}
        return dict(with_loss(tmp_path / "m.onnx", **keywords).forward(x).backward().weights)

    for result in lb.simulate(2, gradients):
        for key, expected in gradients().items():
            np.testing.assert_allclose(result[key], expected, atol=1e-12)
