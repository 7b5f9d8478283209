import pickle
from collections import OrderedDict

import numpy as np
import pytest
from safetensors.numpy import save_file

import lbref as lb
from lbref import zoo

SMALL = {
    "lenet5": zoo.lenet5,
    "vgg": lambda: zoo.vgg(dims=(3, 8, 8), widths=(4, 6)),
    "plain vgg": lambda: zoo.vgg(dims=(3, 8, 8), widths=(4, 6), batch_norm=False),
    "resnet18": lambda: zoo.resnet18(size=16, width=4),
    "resnet18 imagenet": lambda: zoo.resnet18(stem="imagenet", size=40, width=4),
    "digits_cnn": zoo.digits_cnn,
    "digits_gru": zoo.digits_gru,
    "unet 2-d": lambda: zoo.unet((2, 12, 13), num_classes=3, width=2),
    "unet 3-d": lambda: zoo.unet((1, 11, 8, 9), width=2),
    "cosmoflow": lambda: zoo.cosmoflow(16, width=2),
    "char lstm": lambda: zoo.char_rnn("lstm", 8, num_layers=2),
    "char gru": lambda: zoo.char_rnn("gru", 8),
    "char gru on fixed windows": lambda: zoo.char_rnn("gru", 8, steps=5, streaming=False),
}


@pytest.mark.parametrize("name", SMALL)
def test_loss_and_gradients_match_pytorch(name, torch):
    from lbref.bench.peer import to_torch

    net = pickle.loads(pickle.dumps(SMALL[name]()))
    model, batch = net.model(backend="reference", dtype="float64"), net.random_batch(3)
    twin = to_torch(model, loss=True)
    loss = twin(twin.tensors(batch))
    loss.backward()
    run = model.forward(batch)
    assert run.loss == pytest.approx(loss.item(), rel=1e-10)
    for key, gradient in run.backward().weights.items():
        np.testing.assert_allclose(gradient, twin.weights[key].grad, rtol=1e-10, atol=1e-10, err_msg=key)


@pytest.mark.parametrize(
    ("net", "count"),
    [(zoo.lenet5(), 61_706), (zoo.resnet18(), 11_173_962), (zoo.resnet18(1000, "imagenet"), 11_689_512)],
)
def test_known_networks_have_their_known_sizes(net, count):
    assert sum(np.prod(w.shape) for w in net.network.weights.values() if w.trainable) == count


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: zoo.resnet18(stem="small"), "stem must be"),
        (lambda: zoo.char_rnn("rnn"), "cell must be"),
        (lambda: zoo.cosmoflow(4), "at least 8"),
        (lambda: zoo.unet((1, 3, 8)), "does not fit"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("net", "data", "learn_rate"),
    [
        (
            zoo.unet((1, 12, 12), width=4, levels=1),
            lambda n, seed: zoo.balls(n, (1, 12, 12), seed=seed),
            0.02,
        ),
        (zoo.cosmoflow(8, width=8), lambda n, seed: zoo.fields(n, 8, seed), 0.001),
    ],
    ids=["unet", "cosmoflow"],
)
def test_generated_data_can_be_learned(net, data, learn_rate):
    model, held_out = net.model(backend="reference"), data(100, 1)
    model.fit(data(512, 0), lb.Adam(learn_rate), epochs=5, batch_size=16, progress=False)
    if "label" in held_out:
        share = held_out["label"].mean()
        guess = -share * np.log(share) - (1 - share) * np.log(1 - share)
    else:
        guess = held_out["parameters"].var(axis=0).mean()
    assert model.evaluate(held_out)["loss"] < 0.7 * guess


@pytest.fixture
def torch_resnet(torch):
    """A narrow ResNet-18 with torchvision's names and random statistics, written without lbref."""
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self, before, after):
            super().__init__()
            stride = after // before
            self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
            self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
            shortcut = [nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)]
            self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

        def forward(self, x):
            return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()

    torch.manual_seed(0)
    parts = {"conv1": nn.Conv2d(3, 4, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(4), "relu": nn.ReLU()}
    parts["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for i, (before, after) in enumerate([(4, 4), (4, 8), (8, 16), (16, 32)], 1):
        parts[f"layer{i}"] = nn.Sequential(Block(before, after), Block(after, after))
    parts |= {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(32, 7)}
    module = nn.Sequential(OrderedDict(parts)).double().eval()
    for value in module.state_dict().values():
        if value.ndim == 1:
            value.uniform_(0.5, 1.5)
    return module


def narrow_resnet(num_classes=7, stem="imagenet"):
    return zoo.resnet18(num_classes, stem, size=40, width=4).model(backend="reference", dtype="float64")


@pytest.mark.parametrize("from_file", [False, True])
def test_torchvision_weights_give_torchvisions_scores(torch, torch_resnet, from_file, tmp_path, rng):
    state = torch_resnet.state_dict()
    if from_file:
        save_file({name: value.numpy() for name, value in state.items()}, tmp_path / "model.safetensors")
    model, image = narrow_resnet(), rng.normal(size=(2, 3, 40, 40))
    zoo.load_torchvision(model, tmp_path / "model.safetensors" if from_file else state)
    expected = torch_resnet(torch.tensor(image)).detach()
    np.testing.assert_allclose(model.predict({"image": image})["scores"], expected, rtol=1e-10)


def test_a_new_head_keeps_its_own_weights(torch_resnet):
    model, state = narrow_resnet(3), torch_resnet.state_dict()
    zoo.load_torchvision(model, state, head=False)
    np.testing.assert_array_equal(model.weights["scores.matrix"], narrow_resnet(3).weights["scores.matrix"])
    np.testing.assert_array_equal(model.weights["layer4.1.bn2.scale"], state["layer4.1.bn2.weight"])


@pytest.mark.parametrize(
    ("settings", "edit", "message"),
    [
        ({"num_classes": 3}, dict, "head=False"),
        ({"stem": "cifar"}, dict, "imagenet"),
        ({}, lambda state: {k: v for k, v in state.items() if k != "fc.bias"}, "has no 'fc.bias'"),
        ({}, lambda state: {**state, "layer1.2.conv1.weight": 0}, "another network"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(torch_resnet, settings, edit, message):
    model = narrow_resnet(**settings)
    with pytest.raises(ValueError, match=message):
        zoo.load_torchvision(model, edit(torch_resnet.state_dict()))
    np.testing.assert_array_equal(model.weights["bn1.scale"], 1)
