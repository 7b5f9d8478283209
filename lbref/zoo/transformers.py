"""Transformers: GPT-2's decoder, its data and its sampling, and the vision transformer."""

from collections.abc import Sequence
from math import sqrt
from typing import Any

import numpy as np

from .. import layers as L
from ..layers import Layer
from ..model import Model
from ..ops import Array
from ..ops.base import require, require_count
from .blueprint import Blueprint, Data
from .characters import ALPHABET
from .classifiers import classifier

#: How GPT-2 draws its first weights.
SMALL = L.NormalInitializer(0, 0.02)
#: ``generate`` pads its input to this many tokens, or to that times a power of two.
SHORTEST = 16


def gpt(
    vocab_size: int = len(ALPHABET),
    width: int = 128,
    depth: int = 4,
    num_heads: int = 4,
    length: int = 128,
    dropout: float = 0,
) -> Blueprint:
    """GPT-2, which gives "scores" for the "next" token after each of up to ``length`` tokens of "text"."""
    text, following = (L.Input((None,), dtype="int64", name=name) for name in ("text", "next"))
    tokens = L.Embedding(text, vocab_size, width, weights={"embeddings": SMALL}, name="tokens")
    steps = L.Positions(text, name="steps")
    positions = L.Embedding(steps, length, width, weights={"embeddings": SMALL}, name="positions")
    h = blocks(L.Sum(tokens, positions, name="embedded"), depth, num_heads, dropout, decoder=True)
    tied = {"matrix": tokens.weights["embeddings"]}
    h = L.LayerNorm(h, name="norm")
    scores = L.ChannelwiseFullyConnected(h, vocab_size, has_bias=False, weights=tied, name="scores")
    loss = L.SoftmaxCrossEntropy(scores, following, axis=-1, name="loss")
    return Blueprint((scores,), loss, (L.Accuracy(scores, following, axis=-1, name="accuracy"),), length)


def vit(
    dims: Sequence[int] = (3, 32, 32),
    patch_size: int = 4,
    width: int = 128,
    depth: int = 4,
    num_heads: int = 4,
    num_classes: int = 10,
    dropout: float = 0,
) -> Blueprint:
    """A vision transformer, which classifies an image from a token that it puts before the patches."""
    image, patch_size = L.Input(dims, name="image"), require_count("patch_size", patch_size)
    whole = not any(size % patch_size for size in dims[1:])
    require(whole, f"patch_size={patch_size} must divide the image's sides, {tuple(dims[1:])}")
    h: Layer = L.Convolution(image, width, patch_size, patch_size, weights={"kernel": SMALL}, name="patches")
    h = L.Reshape(L.Transpose(h, (*range(1, len(dims)), 0)), (-1, width))
    h = L.Concatenation(L.WeightsLayer((1, width), weights={"values": SMALL}, name="class_token"), h)
    h = L.Sum(h, L.WeightsLayer(h.dims, weights={"values": SMALL}, name="positions"), name="embedded")
    h = L.LayerNorm(blocks(h, depth, num_heads, dropout, decoder=False)[:, 0], name="norm")
    return classifier(L.FullyConnected(h, num_classes, weights={"matrix": SMALL}, name="scores"))


def blocks(h: Layer, depth: int, num_heads: int, dropout: float, decoder: bool) -> Layer:
    """``depth`` times: h + attention(norm(h)), and then h + perceptron(norm(h))."""
    width: Any = h.dims[1]
    # 2 * depth branches add to h, so their last matrices start smaller by the square root of that.
    last = L.NormalInitializer(0, 0.02 / sqrt(2 * require_count("depth", depth)))
    matrices = {"query_matrix": SMALL, "key_matrix": SMALL, "value_matrix": SMALL, "output_matrix": last}

    def dropped(x: Layer) -> Layer:
        return L.Dropout(x, 1 - dropout, name=f"{x.name}_dropout") if dropout else x

    h = dropped(h)
    for name in (f"block{i}" for i in range(depth)):
        x: Layer = L.LayerNorm(h, name=f"{name}_norm1")
        x = L.MultiHeadAttention(
            x, num_heads, causal=decoder, dropout=dropout, weights=matrices, name=f"{name}_attention"
        )
        h = L.Sum(h, dropped(x), name=f"{name}_sum1")
        x = L.LayerNorm(h, name=f"{name}_norm2")
        x = L.ChannelwiseFullyConnected(x, 4 * width, weights={"matrix": SMALL}, name=f"{name}_expand")
        x = L.Gelu(x, approximate=decoder, name=f"{name}_gelu")
        x = L.ChannelwiseFullyConnected(x, width, weights={"matrix": last}, name=f"{name}_project")
        h = L.Sum(h, dropped(x), name=f"{name}_sum2")
    return h


def token_windows(tokens: Any, length: int = 128) -> Data:
    """A data set for ``gpt``: as many whole rows of ``length`` tokens as fit, and the token after each."""
    tokens = np.asarray(tokens)
    enough = tokens.ndim == 1 and len(tokens) > require_count("length", length)
    require(enough, f"tokens must be one sequence of more than {length} integers, got shape {tokens.shape}")
    used = (len(tokens) - 1) // length * length
    return {"text": tokens[:used].reshape(-1, length), "next": tokens[1 : used + 1].reshape(-1, length)}


def generate(
    model: Model,
    prompt: Any,
    count: int = 100,
    temperature: float = 0.7,
    seed: int = 0,
    stop: int | None = None,
) -> Array:
    """The tokens of ``prompt``, and ``count`` more from a ``gpt``, or fewer if the token ``stop`` comes.

    Temperature 0 takes the likeliest. Each token is drawn given as many before it as the model has positions.
    """
    require(temperature >= 0, f"temperature must not be negative, got {temperature}")
    require(
        np.ndim(prompt) == 1 and len(prompt),
        f"prompt must be a sequence of one or more tokens, got {prompt!r}",
    )
    require("positions.embeddings" in model.network.weights, "this needs a model from gpt()")
    longest = model.network.weights["positions.embeddings"].shape[0]
    rng, tokens = np.random.default_rng(seed), list(prompt)
    for _ in range(require_count("count", count, least=0)):
        # No token sees those after it, so padding changes nothing, and a few compiled lengths serve for all.
        context = tokens[-longest:]
        padded = min(SHORTEST << ((len(context) - 1) // SHORTEST).bit_length(), longest)
        text = np.pad(context, (0, padded - len(context)), "edge")
        scores = model.predict({"text": text[None]}, outputs=["scores"])["scores"][0, len(context) - 1]
        # The largest score after Gumbel noise is a draw from softmax(scores / temperature).
        tokens.append(np.argmax(scores + temperature * rng.gumbel(size=len(scores))))
        if tokens[-1] == stop:
            break
    return np.array(tokens)
