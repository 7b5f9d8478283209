"""Published architectures as torchvision and transformers define them, with random weights."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..ops import Array
from . import vision  # noqa: F401
from .contenders import first_update
from .workload import LEARN_RATE, MOMENTUM, Entry

TOKENS, VOCABULARY = 128, 30522


class Encoder(nn.Module):
    """BERT at the size of MiniLM-L6, from token numbers to the last hidden states."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes: Any = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12}
        config = BertConfig(vocab_size=VOCABULARY, intermediate_size=1536, **sizes)
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, x: Any) -> Any:
        return self.bert(x).last_hidden_state


def example(name: str) -> Any:
    return torch.randint(VOCABULARY, (2, TOKENS)) if name == "bert" else torch.randn(2, 3, 224, 224)


def build(name: str) -> Any:
    """The same in every process. Nothing is dropped at random, so that contenders can be compared."""
    from torchvision import models, ops

    torch.manual_seed(0)
    if name == "vit":  # ViT-S/16
        module = models.VisionTransformer(224, 16, 12, 6, 384, 1536)
    else:
        module = Encoder() if name == "bert" else models.get_model(name)
    for weight in module.parameters():
        if weight.min() == weight.max():  # a head or a layer scale near 0 would hide all that came before
            weight.data += 0.05 * torch.randn_like(weight)
    for part in module.modules():
        if isinstance(part, nn.Dropout | ops.StochasticDepth):
            part.p = 0.0
        if isinstance(part, nn.BatchNorm2d):  # centred on the kink, a deep network amplifies rounding to 2%
            part.bias.data += 1
    if any(isinstance(part, nn.BatchNorm2d) for part in module.modules()):
        # With the initial running statistics, activations would shrink to subnormal numbers.
        torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], module)
    return module


def export(name: str, training: bool, path: Path) -> None:
    """By the default exporter; for training by the other one, which keeps batch norm."""
    options: dict[str, Any] = {"dynamic_shapes": ({0: "batch"},), "external_data": False}
    if training:
        options = {"dynamo": False, "dynamic_axes": {"x": {0: "batch"}}, "do_constant_folding": False}
        options["training"] = torch.onnx.TrainingMode.TRAINING
    module, names = build(name).train(training), {"input_names": ["x"], "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (example(name),), path, verbose=False, **names, **options)


def entry(
    name: str, batch: Mapping[str, Array], channels_last: bool = False, compiled: bool = False
) -> Entry:
    """A training step if the batch has labels, and otherwise inference."""
    training, layout = "label" in batch, {"memory_format": torch.channels_last} if channels_last else {}
    module = build(name).train(training).to(**layout)
    optimizer = torch.optim.SGD(module.parameters(), LEARN_RATE, MOMENTUM, fused=True)
    if compiled:
        torch.compiler.reset()
        torch._inductor.config.freezing = not training
    forward = torch.compile(module) if compiled else module

    def step() -> Any:
        with torch.inference_mode(not training):
            y = forward(torch.from_numpy(batch["x"]).to(**layout))
        if not training:
            return {"y": y.numpy()}
        loss = nn.functional.cross_entropy(y, torch.from_numpy(batch["label"]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    def weights() -> dict[str, Array]:
        return {key: weight.detach().numpy() for key, weight in module.named_parameters()}

    return first_update(step, weights, weights()) if training else (step, step())
