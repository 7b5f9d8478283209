"""torchvision's, timm's and transformers' own models, through both of PyTorch's exporters."""

import numpy as np
import pytest

import lbref as lb
from tests.conftest import optional
from tests.formats.test_onnx_export import runtime

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WITH_BATCH_NORM = [
    "resnext",
    "regnet",
    "densenet",
    "mobilenet_v2",
    "mobilenet_v3",
    "efficientnet",
    "shufflenet",
    "inception",
    "timm_resnet",
    "timm_efficientnet",
    "generator",
]
OTHERS = [
    "convnext",
    "squeezenet",
    "vit",
    "swin",
    "swin_v2",
    "timm_convnext",
    "timm_vit",
    "timm_deit",
    "timm_swin",
    "timm_mixer",
    "encoder",
    "time_major_encoder",
    "causal_encoder",
    "gpt",
    "spelled_out_gpt",
    "unet",
    "free_unet",
    "bert",
    "eager_bert",
    "distilbert",
    "roberta",
    "gpt2",
    "llama",
]
EXPORTS = [
    (name, how)
    for name in WITH_BATCH_NORM + OTHERS
    for how in (
        "script",
        "script training",
        "script fixed one",
        "script fixed",
        "dynamo",
        "dynamo training",
        "dynamo fixed one",
    )
]


@pytest.fixture(scope="module")
def zoo(torch):
    for library in "onnxscript", "tests.vision", "timm", "transformers":
        optional(library)
    return optional("tests.formats.architectures")


def arrays(batch):
    return {key: x.numpy() for key, x in batch.items()}


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert np.abs(actual - np.asarray(expected)).max() <= tolerance * np.abs(np.asarray(expected)).max()


@pytest.mark.parametrize(("name", "how"), EXPORTS)
def test_it_predicts_and_trains_as_in_pytorch(torch, zoo, name, how, tmp_path):
    module, path = zoo.built(name, random=False), tmp_path / "m.onnx"
    zoo.export(module, name, how, path)
    imported = lb.import_onnx(path, backend="reference")
    # Tracing nn.MultiheadAttention fixes the length, whatever the export declares.
    fixed = "fixed" in how or ("encoder" in name and "script" in how)
    batch = zoo.batch(name, 3, 6 if fixed else 9)
    if "training" not in how:
        assert_close(imported.predict(arrays(batch))["y"], module(*batch.values()).detach(), 1e-5)
        if "fixed" not in how:
            assert_close(imported.predict(arrays(batch))["y"], runtime(path)(arrays(batch))["y"], 1e-5)
        if name in WITH_BATCH_NORM:  # the exporter has folded that into the convolutions
            return
    y, inputs = imported.layers["y"], [x.double() if x.is_floating_point() else x for x in batch.values()]
    model = lb.Model(y, lb.Reduction(lb.Sin(y), "mean"), backend="reference", dtype="float64")
    before = module.double().train()(*inputs).detach()
    module(*inputs).sin().mean().backward()
    torch.optim.SGD(module.parameters(), 0.05).step()
    model.train_step(arrays(batch), lb.SGD(0.05))
    assert_close(
        model.forward(arrays(batch)).outputs["y"] - before.numpy(), module(*inputs).detach() - before, 1e-3
    )
