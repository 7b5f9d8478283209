"""The zoo's VAE and GAN in PyTorch, with the same weights, and in their first step the same noise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from .. import layers as L
from .contenders import first_update
from .generative import first_noise
from .peer import load
from .torch_layers import MODULES
from .workload import ADAMW_RATE, EPS, Entry, Workload

Noise = Callable[[], Any]


def entry(workload: Workload, **options: bool) -> Entry:
    model = workload.build().model(backend="reference")
    modules, weights = {}, dict[str, Any]()
    for name, layer in model.network.layers.items():
        if layer.weights and not layer.borrowed:
            modules[name] = MODULES[type(layer)](layer)
            load(modules[name], layer, model.network, model.weights, weights)
    given = list(map(torch.from_numpy, first_noise(workload)))
    shape = given[0].shape
    build = _gan if any(isinstance(x, L.Deconvolution) for x in model.network.names) else _vae
    step = build(modules, workload.batch(), lambda: given.pop(0) if given else torch.randn(shape), **options)
    return first_update(
        step, lambda: {key: x.detach().numpy() for key, x in weights.items()}, model.network.trainable()
    )


def _minimizer(module: Any) -> Callable[[Any], float]:
    parameters = list(module.parameters())
    adam = torch.optim.Adam(parameters, ADAMW_RATE, eps=EPS, fused=True)

    def minimize(loss: Any) -> float:
        adam.zero_grad()
        loss.backward(inputs=parameters)
        adam.step()
        return loss.item()

    return minimize


def _vae(modules: dict[str, Any], batch: Any, noise: Noise, packed: bool = False) -> Any:
    """Unless the sequences are ``packed``, the GRUs run through the padding too."""
    net = nn.ModuleDict(modules)
    minimize, depth = _minimizer(net), modules["decoder"].stack.num_layers

    def step() -> list[float]:
        text, following, lengths = (torch.from_numpy(batch[name]) for name in ("text", "next", "lengths"))
        x, steps, skipping = net.embedding(text), text.shape[1], lengths if packed else None
        states, final = net.encoder(x, None, skipping, None)
        summary = final[:, 0] if packed else states[torch.arange(len(text)), lengths - 1]
        mean, log_variance = net.mean(summary[:, None]), net.log_variance(summary[:, None])
        code = mean + torch.exp(0.5 * log_variance) * noise()
        first = net.first_state(code)[:, None].expand(-1, depth, -1)
        y, _ = net.decoder(torch.cat([x, code[:, None].expand(-1, steps, -1)], 2), first, skipping, None)
        labels = following.masked_fill(torch.arange(steps) >= lengths[:, None], -100)
        total = F.cross_entropy(net.scores(y).flatten(0, 1), labels.flatten(), reduction="sum")
        divergence = 0.5 * (log_variance.exp() + mean**2 - 1 - log_variance).sum()
        return [minimize((total + 0.1 * divergence) / len(text))]

    return step


def _gan(
    modules: dict[str, Any], batch: Any, noise: Noise, channels_last: bool = False, compiled: bool = False
) -> Any:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    generator: Any = nn.Sequential()
    discriminator: Any = nn.Sequential()
    for name, module in modules.items():
        (generator if name.startswith("generator") else discriminator).append(module)
        if name.startswith("generator.norm"):
            generator.append(nn.ReLU(inplace=True))
        if name.startswith("discriminator.norm") or name == "discriminator.down1":
            discriminator.append(nn.LeakyReLU(0.2, inplace=True))
    generator.append(nn.Sigmoid())
    improve_discriminator, improve_generator = (
        _minimizer(net.to(memory_format=layout)) for net in (discriminator, generator)
    )

    def judged(images: Any, truth: float) -> Any:
        logits = discriminator(images)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, truth))

    def discriminator_loss(real: Any, z: Any) -> Any:
        with torch.no_grad():
            fake = generator(z)
        return judged(real, 1) + judged(fake, 0)

    losses: Any = discriminator_loss, lambda z: judged(generator(z), 1)
    if compiled:
        torch.compiler.reset()
        losses = list(map(torch.compile, losses))

    def step() -> list[float]:
        real = torch.from_numpy(batch["image"]).to(memory_format=layout)
        first = improve_discriminator(losses[0](real, noise()))
        discriminator.requires_grad_(False)
        second = improve_generator(losses[1](noise()))
        discriminator.requires_grad_(True)
        return [first, second]

    return step
