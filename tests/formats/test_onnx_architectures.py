"""torchvision's, timm's and transformers' own models, through both of PyTorch's exporters."""

from collections import Counter

import numpy as np
import pytest

import lbref as lb
from tests.conftest import optional
from tests.formats.test_onnx_export import runtime

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WITH_BATCH_NORM = """resnext regnet densenet mobilenet_v2 mobilenet_v3 efficientnet shufflenet inception
    timm_resnet timm_efficientnet generator"""
OTHERS = """convnext squeezenet vit swin swin_v2 timm_convnext timm_vit timm_deit timm_swin timm_mixer
    encoder time_major_encoder causal_encoder gpt spelled_out_gpt unet free_unet
    bert eager_bert distilbert roberta gpt2 llama"""
#: The default exporter takes seconds for each, so it gets one of each kind.
EXPORTS = {
    "script": f"{OTHERS} mobilenet_v3 shufflenet generator",
    "script training": f"{WITH_BATCH_NORM} encoder bert",
    "script fixed": "timm_vit time_major_encoder bert",
    "script fixed one": "vit shufflenet encoder distilbert",
    "dynamo": "efficientnet timm_vit encoder bert free_unet",
    "dynamo training": "densenet generator gpt distilbert",
    "dynamo fixed one": "convnext vit time_major_encoder",
}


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


@pytest.mark.parametrize(("name", "how"), [(x, how) for how in EXPORTS for x in EXPORTS[how].split()])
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
        if name in WITH_BATCH_NORM.split():  # the exporter has folded that into the convolutions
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


@pytest.mark.parametrize(
    ("name", "how", "rates"),
    [
        ("convnext", "script training", [0.25, 0.5]),
        ("convnext", "dynamo training", [0.25, 0.5]),
        ("timm_vit", "script training", [0.5, 0.5]),
        ("timm_vit", "dynamo training", [0.5, 0.5]),
    ],
)
def test_stochastic_depth_drops_whole_samples_and_only_in_training(torch, zoo, name, how, rates, tmp_path):
    module, batch = zoo.built(name), zoo.batch(name, 1, 0)
    zoo.export(module, name, how, tmp_path / "m.onnx")
    imported = lb.import_onnx(tmp_path / "m.onnx", backend="reference")
    assert [1 - x.keep_prob for x in imported.layers.values() if isinstance(x, lb.Dropout)] == rates
    assert_close(imported.predict(arrays(batch))["y"], module(batch["x"]).detach(), 1e-5)
    # Two branches that may be dropped give four outcomes, which many copies of one sample all reach.
    copies = batch["x"].repeat(128, 1, 1, 1)
    ours, theirs = imported.forward(copies.numpy()).outputs["y"], module.train()(copies).detach().numpy()
    close = np.abs(ours[:, None] - theirs).max(axis=2) < 1e-5
    assert close.any(axis=0).all() and close.any(axis=1).all() and len(np.unique(close, axis=0)) == 4


def test_a_pretrained_vit_gives_the_logits_of_transformers(torch, zoo, tmp_path):
    try:
        vit = zoo.transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    module, images = zoo.Module(lambda m, x: m.vit(x).logits, vit=vit).eval(), torch.randn(2, 3, 224, 224)
    torch.onnx.export(module, (images[:1],), tmp_path / "m.onnx", output_names=["y"], verbose=False)
    imported = lb.import_onnx(tmp_path / "m.onnx")
    kinds = Counter(type(layer) for layer in imported.layers.values())
    assert (kinds[lb.ScaledDotProductAttention], kinds[lb.Gelu], kinds[lb.LayerNorm]) == (12, 12, 25)
    with torch.no_grad():
        assert_close(imported.predict(images.numpy())["y"], module(images), 1e-4)
