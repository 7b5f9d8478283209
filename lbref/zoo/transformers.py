"""Transformers: GPT-2's decoder, and the vision transformer."""

from math import sqrt

from .. import layers as L
from ..ops.base import require_count
from .blueprint import Blueprint
from .characters import ALPHABET

#: How GPT-2 draws its first weights.
SMALL = L.NormalInitializer(0, 0.02)


def gpt(
    vocab_size: int = len(ALPHABET),
    width: int = 128,
    depth: int = 4,
    num_heads: int = 4,
    length: int = 128,
    dropout: float = 0,
) -> Blueprint:
    """GPT-2, which gives "scores" for the "next" token after each of the ``length`` tokens of "text"."""
    text, following = (L.Input((length,), dtype="int64", name=name) for name in ("text", "next"))
    tokens = L.Embedding(text, vocab_size, width, weights={"embeddings": SMALL}, name="tokens")
    positions = L.WeightsLayer((length, width), weights={"values": SMALL}, name="positions")
    h = dropped(L.Sum(tokens, positions, name="embedded"), dropout)
    for i in range(require_count("depth", depth)):
        h = block(h, f"block{i}", depth, num_heads, dropout, causal=True)
    tied = {"matrix": tokens.weights["embeddings"]}
    scores = L.ChannelwiseFullyConnected(
        L.LayerNorm(h, name="norm"), vocab_size, False, weights=tied, name="scores"
    )
    loss = L.SoftmaxCrossEntropy(scores, following, axis=-1, name="loss")
    return Blueprint((scores,), loss, (L.Accuracy(scores, following, axis=-1, name="accuracy"),))


def block(h: L.Layer, name: str, depth: int, num_heads: int, dropout: float, causal: bool) -> L.Layer:
    """h + attention(norm(h)), and then h + perceptron(norm(h))."""
    width = h.dims[1] or 0
    # 2 * depth branches add to h, so their last matrices start smaller by the square root of that.
    last = L.NormalInitializer(0, 0.02 / sqrt(2 * depth))
    matrices = {"query_matrix": SMALL, "key_matrix": SMALL, "value_matrix": SMALL, "output_matrix": last}
    x: L.Layer = L.LayerNorm(h, name=f"{name}_norm1")
    x = L.MultiHeadAttention(
        x, num_heads, causal=causal, dropout=dropout, weights=matrices, name=f"{name}_attention"
    )
    h = L.Sum(h, dropped(x, dropout), name=f"{name}_sum1")
    x = L.LayerNorm(h, name=f"{name}_norm2")
    x = L.ChannelwiseFullyConnected(x, 4 * width, weights={"matrix": SMALL}, name=f"{name}_expand")
    x = L.Gelu(x, approximate=causal, name=f"{name}_gelu")
    x = L.ChannelwiseFullyConnected(x, width, weights={"matrix": last}, name=f"{name}_project")
    return L.Sum(h, dropped(x, dropout), name=f"{name}_sum2")


def dropped(x: L.Layer, share: float) -> L.Layer:
    return L.Dropout(x, 1 - share, name=f"{x.name}_dropout") if share else x
