"""A deep convolutional generative adversarial network: one graph, with two objectives."""

from typing import Any

from .. import layers as L
from ..layers import Layer
from ..model import Model
from ..ops.base import require
from ..training import Adam, Alternate, Minimize
from .blueprint import Blueprint


class Adversaries(Blueprint):
    def model(self, **keywords: Any) -> Model:
        """Its ``optimizer`` alternates between the discriminator's objective and the generator's."""
        model = super().model(**keywords)
        model.optimizer = Alternate(
            [
                Minimize(f"{player}_loss", Adam(1e-3, beta1=0.5), weights=f"{player}.*")
                for player in ("discriminator", "generator")
            ]
        )
        return model


def dcgan(size: int = 8, channels: int = 1, width: int = 32, latent: int = 16) -> Blueprint:
    """A DCGAN for "image"s between 0 and 1, whose side is a power of two. It has no single loss.

    Its outputs are a "fake" for each image that it is given, "discriminator_loss" and "generator_loss".
    """
    require(size >= 8 and size.bit_count() == 1, f"size must be 8, 16, 32 or so on, got {size}")
    widths = [width << level for level in range(size.bit_length() - 2)]  # down to 2 by 2
    fake = _generator(L.Gaussian(dims=latent, name="noise"), widths[::-1], channels)
    first: dict[str, Layer] = {}
    on_real = _discriminator(L.Input((channels, size, size), name="image"), widths, first)
    on_fake = _discriminator(fake, widths, first)

    def judged(logit: Layer, truth: float, **options: Any) -> Layer:
        return L.SigmoidBinaryCrossEntropy(logit, L.Constant(truth, 1), **options)

    judging = L.Sum(judged(on_real, 1), judged(on_fake, 0), name="discriminator_loss")
    return Adversaries((fake, judging, judged(on_fake, 1, name="generator_loss")), None)


def _generator(noise: Layer, widths: list[int], channels: int) -> Layer:
    x: Layer = L.FullyConnected(noise, (widths[0], 2, 2), has_bias=False, name="generator.project")
    for i, out in enumerate([*widths[1:], channels], 1):
        x = L.Relu(L.BatchNormalization(x, name=f"generator.norm{i}"))
        x = L.Deconvolution(
            x, out, 4, stride=2, padding=1, has_bias=i == len(widths), name=f"generator.up{i}"
        )
    return L.Sigmoid(x, name="fake")


def _discriminator(x: Layer, widths: list[int], first: dict[str, Layer]) -> Layer:
    """It is applied twice. The second time, each layer shares the weights of its namesake in ``first``."""

    def add(kind: Any, name: str, *arguments: Any, **settings: Any) -> Layer:
        if name in first:
            return kind(*arguments, **settings, weights=first[name].weights, name=f"on_fake.{name}")
        return first.setdefault(name, kind(*arguments, **settings, name=f"discriminator.{name}"))

    for i, out in enumerate(widths, 1):
        x = add(L.Convolution, f"down{i}", x, out, 4, stride=2, padding=1, has_bias=i == 1)
        x = L.LeakyRelu(x if i == 1 else add(L.BatchNormalization, f"norm{i}", x), 0.2)
    return add(L.FullyConnected, "logit", x, 1)
