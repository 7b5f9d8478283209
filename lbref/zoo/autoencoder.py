"""A variational autoencoder for strings, shaped like ATOM's for molecules: a GRU reads, and a GRU writes."""

import re
from collections.abc import Sequence
from itertools import chain

import numpy as np

from .. import layers as L
from ..layers import Layer
from ..model import Model
from ..ops import Array
from ..ops.base import require
from .blueprint import Blueprint, Data
from .characters import decode, encode, python_topics

#: The first character starts and ends every string.
LETTERS = "\nabcdefghijklmnopqrstuvwxyz"


def vae(
    alphabet: str = LETTERS,
    latent: int = 16,
    encoder_size: int = 64,
    decoder_size: int = 128,
    decoder_layers: int = 1,
    embedding_dim: int = 16,
    kl_weight: float = 0.1,
) -> Blueprint:
    """It takes the "text", "next" and "lengths" of ``strings``, and gives "scores" and the code's "mean".

    The loss is "reconstruction", in nats for a string, plus ``kl_weight`` times "divergence", that of the
    code's distribution from the standard normal. ATOM's sizes are 128, 256, 512 and 3.
    """
    text, following = (L.Input((None,), dtype="int64", name=name) for name in ("text", "next"))
    lengths = L.Input((), dtype="int64", name="lengths")
    x = L.Embedding(text, len(alphabet), embedding_dim, name="embedding")
    summary = L.GRU(x, encoder_size, lengths=lengths, name="encoder").final_hidden
    mean, log_variance = (L.FullyConnected(summary, latent, name=name) for name in ("mean", "log_variance"))
    # The noise comes from outside the weights, so the gradient reaches both through the sample.
    code = mean + L.Exp(0.5 * log_variance) * L.Gaussian(dims=latent, name="noise")
    scores = _decoder(x, code, lengths, len(alphabet), decoder_size, decoder_layers)

    reconstruction = L.SoftmaxCrossEntropy(
        scores, following, axis=-1, lengths=lengths, reduction="sum", name="reconstruction"
    )
    divergence = L.Reduction(0.5 * (L.Exp(log_variance) + mean**2 - 1 - log_variance), name="divergence")
    loss = L.Add(reconstruction, kl_weight * divergence, name="loss")
    accuracy = L.Accuracy(scores, following, axis=-1, lengths=lengths, name="accuracy")
    return Blueprint((scores, mean), loss, (reconstruction, divergence, accuracy))


def _decoder(x: Layer, code: Layer, lengths: Layer | None, classes: int, size: int, layers: int) -> Layer:
    """The code is the first state of each layer, and is beside each character too."""
    first = L.Tessellate(L.FullyConnected(code, size, name="first_state"), (layers, size))
    both = L.Concatenation(x, L.Tessellate(code, (None, *code.dims), like=x), axis=-1)
    rnn = L.GRU(both, size, layers, initial_hidden=first, lengths=lengths, name="decoder")
    return L.ChannelwiseFullyConnected(rnn, classes, name="scores")


def python_words(seed: int = 0) -> tuple[list[str], list[str]]:
    """The distinct words of 3 to 12 letters in ``python_topics``, shuffled, with a tenth held out."""
    distinct = sorted(set(re.findall(r"\b[a-z]{3,12}\b", "".join(chain(*python_topics())).lower())))
    words = [distinct[i] for i in np.random.default_rng(seed).permutation(len(distinct))]
    return words[len(words) // 10 :], words[: len(words) // 10]


def strings(words: Sequence[str], alphabet: str = LETTERS) -> Data:
    """A data set for ``vae``. Each row is padded to the longest."""
    require(not isinstance(words, str), "words must be a list of strings, not one string")
    codes = np.zeros((len(words), 2 + max(map(len, words), default=0)), np.int64)
    for row, word in zip(codes, words):
        row[1 : len(word) + 1] = encode(word, alphabet)
    lengths = np.array([len(word) + 1 for word in words], np.int64)
    return {"text": codes[:, :-1], "next": codes[:, 1:], "lengths": lengths}


def decode_latent(model: Model, codes: Array, longest: int = 16, alphabet: str = LETTERS) -> list[str]:
    """The string that a ``vae`` writes for each code, taking the likeliest character each time."""
    trained, weights = model.network.layers, model.gather_weights()
    require({"decoder", "first_state"} <= trained.keys(), "this needs a model from vae()")
    (classes, width), rnn = weights["embedding.embeddings"].shape, trained["decoder"]
    x = L.Embedding(L.Input((None,), dtype="int64", name="text"), classes, width, name="embedding")
    code = L.Input(trained["mean"].dims, name="code")
    scores = _decoder(x, code, None, classes, rnn.hidden_size, rnn.num_layers)  # type: ignore[attr-defined]
    writer = Model(scores, backend=model.backend, dtype=model.dtype)
    writer.weights.update({key: weights[key] for key in writer.weights})
    text = np.zeros((len(codes), longest + 1), np.int64)
    for step in range(longest):
        text[:, step + 1] = writer.predict({"text": text, "code": codes})["scores"][:, step].argmax(-1)
    return [decode(row[1:], alphabet).partition(alphabet[0])[0] for row in text]
