"""The kind of network that distconv is for, large samples with few channels, and generated data for each."""

from collections.abc import Sequence

import numpy as np

from .. import layers as L
from ..layers import Layer
from ..layers.base import fill
from ..ops.base import require, require_count
from .blueprint import Blueprint, Data
from .classifiers import classifier, normalized

#: What ``cosmoflow`` estimates from one of the ``fields``.
PARAMETERS = ("amplitude", "slope", "stretch")


def unet(
    dims: Sequence[int] = (1, 32, 32), num_classes: int = 2, width: int = 8, levels: int = 2
) -> Blueprint:
    """A U-Net that labels each position of "image", in 2-d or 3-d as ``dims`` says. Sizes may be odd.

    It halves the sizes ``levels`` times, doubling the channels from ``width``.
    """

    def block(x: Layer, channels: int, name: str) -> Layer:
        for i in (1, 2):
            x = L.Relu(normalized(x, channels, f"{name}.conv{i}", f"{name}.bn{i}"))
        return x

    x: Layer = L.Input(dims, name="image")
    skips = []
    for level in range(require_count("levels", levels)):
        skips.append(block(x, width << level, f"down{level}"))
        x = L.Pooling(skips[-1], "max", 2, name=f"down{level}.pool")
    x = block(x, width << levels, "bottom")
    for level, skip in reversed(list(enumerate(skips))):
        odd = tuple((size or 0) % 2 for size in skip.dims[1:])  # what the pooling left out
        x = L.Deconvolution(x, width << level, 2, stride=2, output_padding=odd, name=f"up{level}.deconv")
        x = block(L.Concatenation(skip, x, name=f"up{level}.join"), width << level, f"up{level}")
    return classifier(L.Convolution(x, num_classes, 1, name="scores"))


def balls(count: int, dims: Sequence[int] = (1, 32, 32), noise: float = 1.0, seed: int = 0) -> Data:
    """Data for ``unet``: each "image" is three balls of brightness 1 under noise, and "label" marks them."""
    rng, sizes = np.random.default_rng(seed), dims[1:]
    grid = np.indices(sizes, sparse=True)
    label = np.zeros((count, *sizes), np.int64)
    for sample in label:
        for radius in rng.uniform(0.15, 0.3, 3) * min(sizes):
            offsets = (axis - rng.uniform(0, axis.size) for axis in grid)
            sample |= sum(offset**2 for offset in offsets) < radius**2
    image = label[:, None] + noise * rng.standard_normal((count, *dims), np.float32)
    return {"image": image.astype(np.float32), "label": label}


def cosmoflow(size: int = 32, width: int = 16) -> Blueprint:
    """A CosmoFlow-like regressor from a "field" of ``size`` cubed to an "estimate" of its "parameters".

    Each block halves the sizes and doubles the channels, from ``width``, until a side is under 8.
    """
    require(size >= 8, f"size must be at least 8, got {size}")
    x: Layer = L.Input((1, size, size, size), name="field")
    for block in range((size // 8).bit_length()):
        x = L.Convolution(x, width << block, 3, padding=1, name=f"conv{block + 1}")
        x = L.Pooling(L.LeakyRelu(x), "average", 2, name=f"pool{block + 1}")
    x = L.Pooling(x, "average", fill(x.dims[1:], size), name="mean")  # no place in a field is special
    x = L.LeakyRelu(L.FullyConnected(x, 128, name="fc1"))
    x = L.LeakyRelu(L.FullyConnected(x, 64, name="fc2"))
    estimate = L.FullyConnected(x, len(PARAMETERS), name="estimate")
    truth = L.Input((len(PARAMETERS),), name="parameters")
    return Blueprint((estimate,), L.MeanSquaredError(estimate, truth, name="loss"))


def fields(count: int, size: int = 32, seed: int = 0) -> Data:
    """Data for ``cosmoflow``: periodic Gaussian random fields, and the "parameters" in [-1, 1] behind them.

    The standard deviation is 2^(amplitude / 2). The power at wavenumber k is proportional to k^(slope - 2),
    where k counts its part along the depth 2^stretch times.
    """
    rng = np.random.default_rng(seed)
    parameters = rng.uniform(-1, 1, (count, len(PARAMETERS))).astype(np.float32)
    full, half = np.fft.fftfreq(size), np.fft.rfftfreq(size)
    depth, height, width = np.meshgrid(full, full, half, indexing="ij", sparse=True)
    field = np.empty((count, 1, size, size, size), np.float32)
    for sample, (amplitude, slope, stretch) in zip(field, parameters):
        k = np.sqrt((2**stretch * depth) ** 2 + height**2 + width**2)
        k[0, 0, 0] = np.inf  # which takes the mean away
        modes = np.fft.rfftn(rng.standard_normal((size,) * 3)) * k ** (slope / 2 - 1)
        values = np.fft.irfftn(modes, (size,) * 3, axes=(0, 1, 2))
        sample[0] = values * 2 ** (amplitude / 2) / values.std()
    return {"field": field, "parameters": parameters}
