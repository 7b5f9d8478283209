"""ResNet-18, with torchvision's names for its layers, and a loader for weights under those names."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from .. import layers as L
from ..layers import Layer
from ..layers.base import fill
from ..model import Model
from ..ops.base import require
from .blueprint import Blueprint
from .classifiers import classifier, normalized

#: The last part of a weight's key, here and in torchvision.
TORCHVISION_KEYS = {
    "kernel": "weight",
    "matrix": "weight",
    "scale": "weight",
    "running_variance": "running_var",
}


def resnet18(
    num_classes: int = 10, stem: str = "cifar", size: int | None = None, width: int = 64
) -> Blueprint:
    """ResNet-18 for colour images of ``size`` x ``size``.

    The "cifar" stem is one 3x3 convolution (default size 32). The "imagenet" stem is a strided 7x7
    convolution and a max pooling (default size 224). ``width`` is the first stage's number of channels.
    """
    sizes = {"cifar": 32, "imagenet": 224}
    require(stem in sizes, f'stem must be "cifar" or "imagenet", got {stem!r}')
    size = sizes[stem] if size is None else size
    x: Layer = L.Input((3, size, size), name="image")
    if stem == "cifar":
        x = L.Relu(normalized(x, width, "conv1", "bn1"))
    else:
        x = L.Relu(normalized(x, width, "conv1", "bn1", size=7, stride=2))
        x = L.Pooling(x, "max", 3, stride=2, padding=1, name="maxpool")
    for stage in range(4):
        x = basic_block(x, width << stage, 2 if stage else 1, f"layer{stage + 1}.0")
        x = basic_block(x, width << stage, 1, f"layer{stage + 1}.1")
    x = L.Pooling(x, "average", fill(x.dims[1:], size), name="avgpool")
    return classifier(L.FullyConnected(x, num_classes, name="scores"))


def basic_block(x: Layer, channels: int, stride: int, name: str) -> Layer:
    y: Layer = L.Relu(normalized(x, channels, f"{name}.conv1", f"{name}.bn1", stride=stride))
    y = normalized(y, channels, f"{name}.conv2", f"{name}.bn2")
    if y.dims != x.dims:
        x = normalized(x, channels, f"{name}.downsample.0", f"{name}.downsample.1", size=1, stride=stride)
    return L.Relu(L.Sum(y, x), name=name)


def load_torchvision(model: Model, state: Mapping[str, Any] | str | PathLike[str], head: bool = True) -> None:
    """Copy a torchvision or timm state dict, or a safetensors file of one, into a ``resnet18`` model.

    ``head=False`` leaves the last layer as it is, to fine-tune on other classes. After an error, the model
    is unchanged.
    """
    if not isinstance(state, Mapping):
        from safetensors.numpy import load_file

        state = load_file(state)
    unused = {name for name in state if not name.endswith("num_batches_tracked")}
    values = {}
    for key, weight in model.network.weights.items():
        layer, _, own = key.rpartition(".")
        name = f"{'fc' if layer == 'scores' else layer}.{TORCHVISION_KEYS.get(own, own)}"
        unused.discard(name)
        if head or layer != "scores":
            require(name in state, f"{key}: the state dict has no {name!r}")
            values[key] = np.asarray(state[name])
            advice = "pass head=False" if layer == "scores" else 'pretrained weights need stem="imagenet"'
            shapes = f"{key} has shape {weight.shape}, but {name} has {values[key].shape}"
            require(values[key].shape == weight.shape, f"{shapes}; {advice}")
    require(not unused, f"the state dict is of another network: this one has no {min(unused, default='')!r}")
    model.weights.update(values)
