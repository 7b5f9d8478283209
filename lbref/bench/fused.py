"""Attention, norms and cross entropy as fused kernels are written: in blocks, with sums in float32.

Each takes the name of one mistake to make. With none, it is a correct kernel for tensors of any dtype.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

BLOCK = 16
EPSILON = 1e-5


def wide(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def blocks(size: int, lose_tail: bool) -> list[slice]:
    return [slice(i, i + BLOCK) for i in range(0, size - size % BLOCK if lose_tail else size, BLOCK)]


def added_in(dtype: Any, terms: Any) -> Any:
    """The sum over the first axis, in an accumulator of ``dtype``."""
    total = torch.zeros_like(terms[0], dtype=dtype)
    for term in terms:
        total = (total + term).to(dtype)
    return wide(total)


def half(x: Any) -> Any:
    return x.dtype if x.element_size() == 2 else torch.float16


class Attention(torch.autograd.Function):
    """Causal attention with an online softmax. Backward recomputes the weights from their log-sum-exp."""

    @staticmethod
    def scores(q: Any, k: Any, shift: int) -> Any:
        hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1 + shift)
        return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(hidden, -1e30)

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, bug: str) -> Any:
        scores = Attention.scores(wide(q), wide(k), bug == "mask off by one")
        top = scores[..., :1]
        total, y = torch.zeros_like(top), torch.zeros_like(wide(q))
        for keys in blocks(k.shape[-2], bug == "last keys lost"):
            before, top = top, torch.maximum(top, scores[..., keys].amax(-1, keepdim=True))
            rescale, weights = (before - top).exp(), (scores[..., keys] - top).exp()
            total = total * (1 if bug == "sum not rescaled" else rescale) + weights.sum(-1, keepdim=True)
            y = y * (1 if bug == "output not rescaled" else rescale) + weights @ wide(v[..., keys, :])
        y = (y / total).to(q.dtype)
        ctx.bug = bug
        ctx.save_for_backward(q, k, v, y, top + total.log())
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        q, k, v, y, log_total, dy = map(wide, (*ctx.saved_tensors, dy))
        weights = (Attention.scores(q, k, -(ctx.bug == "backward's mask off by one")) - log_total).exp()
        pull = 0 if ctx.bug == "softmax's sum forgotten in backward" else (dy * y).sum(-1, keepdim=True)
        dscores, scale = weights * (dy @ v.mT - pull), q.shape[-1] ** -0.5
        dk = dscores.mT @ q * (1 if ctx.bug == "dk not scaled" else scale)
        return dscores @ k * scale, dk, weights.mT @ dy, None


class Norm(torch.autograd.Function):
    """Layer norm over the last axis of a matrix or, with no bias, RMS norm."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, bug: str) -> Any:
        size, centred = x.shape[-1], wide(x) if bias is None else wide(x) - wide(x).mean(-1, keepdim=True)
        squares = centred[:, : size - size % BLOCK if bug == "tail lost from the variance" else size] ** 2
        total = (
            added_in(half(x), squares.T) if bug == "variance summed in half precision" else squares.sum(-1)
        )
        variance = total[:, None] / (size - (bug == "variance over n - 1"))
        r = (
            1 / (variance.sqrt() + EPSILON)
            if bug == "epsilon outside the root"
            else (variance + EPSILON).rsqrt()
        )
        ctx.bug, ctx.centres = bug, bias is not None
        ctx.save_for_backward(centred * r, r, weight)
        return (centred * r * weight + (0 if bias is None else bias)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        (u, r, weight), bug = ctx.saved_tensors, ctx.bug
        du = wide(dy) * (1 if bug == "weight forgotten in dx" else weight)
        pull = (du * u).sum(-1, keepdim=True) / (1 if bug == "sum in place of mean" else u.shape[-1])
        dx = du - (0 if bug == "path through the variance forgotten" else u * pull)
        if ctx.centres and bug != "path through the mean forgotten":
            dx = dx - du.mean(-1, keepdim=True)
        shares = (dy * u)[: -1 if bug == "last row lost from dweight" else None]
        dweight = added_in(half(dy), shares) if bug == "dweight summed in half precision" else shares.sum(0)
        return r * dx, dweight, wide(dy).sum(0) if ctx.centres else None, None


class CrossEntropy(torch.autograd.Function):
    """The mean loss over the labels that are not -100, with an online log-sum-exp over the classes."""

    @staticmethod
    def forward(ctx: Any, logits: Any, labels: Any, bug: str) -> Any:
        x, counted = wide(logits), labels != -100
        top, total = x[:, 0], torch.zeros_like(x[:, 0])
        for classes in blocks(x.shape[1], bug == "last classes lost"):
            before, top = top, torch.maximum(top, x[:, classes].amax(1))
            rescale = (top - before if bug == "rescaled the wrong way" else before - top).exp()
            total = total * rescale + (x[:, classes] - top[:, None]).exp().sum(1)
        if bug == "exponentials summed in half precision":
            total = added_in(half(logits), (x - top[:, None]).exp().T)
        shares = counted.to(x.dtype) / (len(x) if bug == "ignored labels counted" else counted.sum())
        log_total, labels = top + total.log(), labels.clamp(min=0)
        ctx.bug = bug
        ctx.save_for_backward(x, labels, log_total, shares)
        return ((log_total - x.gather(1, labels[:, None])[:, 0]) @ shares).to(logits.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        x, labels, log_total, shares = ctx.saved_tensors
        probabilities = (x - log_total[:, None]).exp()
        if ctx.bug == "last classes lost in backward":
            probabilities[:, x.shape[1] - x.shape[1] % BLOCK :] = 0
        dx = (probabilities - F.one_hot(labels, x.shape[1])) * shares[:, None]
        return dx * (1 if ctx.bug == "upstream gradient ignored" else dy), None, None


def attention(q: Any, k: Any, v: Any) -> Any:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPSILON)


def rms_norm(x: Any, weight: Any) -> Any:
    return F.rms_norm(x, x.shape[-1:], weight, EPSILON)


def cross_entropy(logits: Any, labels: Any) -> Any:
    return F.cross_entropy(logits, labels)


@dataclass(frozen=True)
class Workload:
    """PyTorch's own kernel, which in float64 is the reference, and inputs for it."""

    function: Callable[..., Any]
    shape: tuple[int, ...]
    #: The size of the first input's entries.
    scale: float = 1.0

    def draw(self, dtype: Any, seed: int = 0) -> list[Any]:
        generator = torch.Generator().manual_seed(seed)
        normal = partial(torch.randn, generator=generator)
        x = (self.scale * normal(self.shape)).to(dtype).requires_grad_()
        if self.function is cross_entropy:
            labels = torch.randint(self.shape[1], self.shape[:1], generator=generator)
            return [x, labels.index_fill(0, torch.arange(1, len(labels), 4), -100)]
        if self.function is attention:
            others = [normal(self.shape), normal(self.shape)]
        else:
            others = [1 + normal(self.shape[1]) / 2, normal(self.shape[1])][
                : 1 + (self.function is layer_norm)
            ]
        return [x, *[other.to(dtype).requires_grad_() for other in others]]

    def fused(self, bug: str = "") -> Callable[..., Any]:
        kind: Any = {attention: Attention, cross_entropy: CrossEntropy}.get(self.function, Norm)

        def fused(*inputs: Any) -> Any:
            return kind.apply(*inputs, *[None] * (self.function is rms_norm), bug)

        return fused


ATTENTION = Workload(attention, (1, 2, 70, 16))
LAYER_NORM = Workload(layer_norm, (12, 40))
RMS_NORM = Workload(rms_norm, (12, 40))
CROSS_ENTROPY = Workload(cross_entropy, (12, 75))

#: Each mistake, with inputs that can show it. An accumulator needs a long sum, and epsilon a small variance.
BUGS: dict[str, Workload] = {
    "output not rescaled": ATTENTION,
    "sum not rescaled": ATTENTION,
    "mask off by one": ATTENTION,
    "last keys lost": ATTENTION,
    "backward's mask off by one": ATTENTION,
    "softmax's sum forgotten in backward": ATTENTION,
    "dk not scaled": ATTENTION,
    "variance over n - 1": Workload(layer_norm, (12, 8)),
    "epsilon outside the root": Workload(layer_norm, (12, 40), 0.003),
    "path through the mean forgotten": LAYER_NORM,
    "last row lost from dweight": LAYER_NORM,
    "dweight summed in half precision": Workload(layer_norm, (16384, 24)),
    "tail lost from the variance": RMS_NORM,
    "variance summed in half precision": Workload(rms_norm, (4, 4096)),
    "weight forgotten in dx": RMS_NORM,
    "path through the variance forgotten": RMS_NORM,
    "sum in place of mean": RMS_NORM,
    "rescaled the wrong way": CROSS_ENTROPY,
    "last classes lost": CROSS_ENTROPY,
    "last classes lost in backward": CROSS_ENTROPY,
    "ignored labels counted": CROSS_ENTROPY,
    "upstream gradient ignored": CROSS_ENTROPY,
    "exponentials summed in half precision": Workload(cross_entropy, (4, 8192)),
}
