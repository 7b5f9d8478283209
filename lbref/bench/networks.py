"""Networks for benchmarks that the zoo lacks: each is about one kind of layer."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from .. import layers as L
from ..layers import Layer
from ..layers.base import fill
from ..zoo import Blueprint, classifier, resnet18

Build = Callable[[], Blueprint]
#: What the random networks are made of, in turn.
FAMILIES = "conv", "conv", "rnn", "conv", "deconv", "conv", "fc"


def tagger(cell: str, steps: int, size: int, ragged: bool = False, **options: Any) -> Blueprint:
    """A recurrent stack with ``size`` inputs and units, which gives each step one of 10 classes."""
    lengths = L.Input((), dtype="int64", name="lengths") if ragged else None
    states = getattr(L, cell)(L.Input((steps, size), name="x"), size, lengths=lengths, **options)
    scores, label = L.ChannelwiseFullyConnected(states, 10), L.Input((steps,), dtype="int64", name="label")
    return Blueprint((scores,), L.SoftmaxCrossEntropy(scores, label, axis=-1, lengths=lengths))


def convolutions(
    dims: Sequence[int], *settings: Any, depth: int = 2, kind: Any = L.Convolution, **options: Any
) -> Blueprint:
    """The same convolution and a ReLU ``depth`` times, then a classifier of the channels' means."""
    x: Layer = L.Input(dims, name="x")
    for _ in range(depth):
        x = L.Relu(kind(x, *settings, **options))
    return classifier(L.FullyConnected(L.Pooling(x, "average", fill(x.dims[1:], 1)), 10))


def perceptron(*widths: int) -> Blueprint:
    x: Layer = L.Input(widths[0], name="x")
    for width in widths[1:]:
        x = L.Relu(L.FullyConnected(x, width))
    return classifier(L.FullyConnected(x, 10))


def scale_bias(*dims: int) -> Blueprint:
    y = L.EntrywiseScaleBias(L.Input(dims, name="x"))
    return Blueprint((y,), L.MeanSquaredError(y, L.Input(dims, name="truth")))


def resnet18_with_local_statistics() -> Blueprint:
    """What DDP trains: on CPUs, PyTorch has no batch norm across ranks."""
    blueprint = resnet18()
    for layer in blueprint.network.names:
        if isinstance(layer, L.BatchNormalization):
            layer.statistics_group_size = 1
    return blueprint


def random_network(seed: int) -> tuple[str, Build, int]:
    """A description, a network and a batch size. The batch keeps a step to a few billion operations."""
    rng = np.random.default_rng(seed)

    def pick(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    def between(low: int, high: int) -> int:
        value = np.exp(rng.uniform(np.log(low), np.log(high)))
        return max(round(value / (unit := pick(1, 8, 16))) * unit, low)

    family, batch = FAMILIES[seed % len(FAMILIES)], between(1, 128)
    if family == "fc":
        widths = [between(32, 2048) for _ in range(3)]
        return f"fc {_sizes(widths)}", partial(perceptron, *widths), batch
    if family == "rnn":
        cell, steps, size = pick("GRU", "LSTM", "RNN"), between(8, 64), between(16, 384)
        flags = {"bidirectional": pick(False, True), "ragged": pick(False, False, True)}
        words = [f"{cell.lower()} T{steps} H{size}", *[key for key, value in flags.items() if value]]
        return " ".join(words), partial(tagger, cell, steps, size, **flags), batch
    ndim, kernel, stride, channels = (
        pick(1, 2, 2, 2, 3),
        pick(1, 2, 3, 3, 3, 5),
        pick(1, 1, 2),
        between(4, 192),
    )
    sizes = [between(*{1: (32, 1024), 2: (7, 56), 3: (6, 20)}[ndim])] * ndim
    dilation, groups = pick(1, 1, 1, 2), pick(1, 1, 1, channels, 2 - channels % 2)
    filters = channels if groups > 1 else between(4, 192)
    kind, spread = (L.Deconvolution, stride**ndim) if family == "deconv" else (L.Convolution, 1)
    work = spread * prod(sizes) * filters * (max(channels, filters) // groups * kernel**ndim + 100 * spread)
    settings = filters, kernel, stride, dilation * (kernel // 2), dilation, groups
    text = f"{family} {_sizes([channels, *sizes])} F{filters} k{kernel} s{stride} d{dilation} g{groups}"
    build = partial(convolutions, (channels, *sizes), *settings, kind=kind)
    return text, build, max(min(batch, 10**9 // work), 1)


def _sizes(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))
