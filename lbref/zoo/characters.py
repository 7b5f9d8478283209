"""A character-level language model: the network, ragged batches that carry its state, and sampling."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .. import layers as L
from ..layers.base import fill
from ..model import Model
from ..ops import Array
from ..ops.base import require, require_count
from ..training import Optimizer
from .blueprint import Blueprint, Data

#: The newline and printable ASCII. A character's code is its place here.
ALPHABET = "\n" + "".join(map(chr, range(32, 127)))
#: Each input that holds a state, and the output that gives its next value.
STATES = {"hidden": "rnn.final_hidden", "cell": "rnn.final_cell"}


def char_rnn(
    cell: str = "lstm",
    hidden_size: int = 128,
    num_layers: int = 1,
    embedding_dim: int = 32,
    alphabet: str = ALPHABET,
    steps: int | None = None,
    streaming: bool = True,
) -> Blueprint:
    """A "gru" or "lstm" that gives "scores" for the "next" character after each one of "text".

    A streaming model also takes "lengths" and its first states, and returns its last states (``STATES``).
    ``steps`` fixes the length of the time axis, which is otherwise free.
    """
    require(cell in ("gru", "lstm"), f'cell must be "gru" or "lstm", got {cell!r}')
    text, following = (L.Input((steps,), dtype="int64", name=name) for name in ("text", "next"))
    lengths = L.Input((), dtype="int64", name="lengths") if streaming else None
    states = ["hidden", "cell"][: 1 + (cell == "lstm")] if streaming else []
    initial: Any = {f"initial_{name}": L.Input((num_layers, hidden_size), name=name) for name in states}
    x = L.Embedding(text, len(alphabet), embedding_dim, name="embedding")
    kind = L.LSTM if cell == "lstm" else L.GRU
    rnn = kind(x, hidden_size, num_layers, lengths=lengths, name="rnn", **initial)
    scores = L.ChannelwiseFullyConnected(rnn, len(alphabet), name="scores")
    loss = L.SoftmaxCrossEntropy(scores, following, axis=-1, lengths=lengths, name="loss")
    accuracy = L.Accuracy(scores, following, axis=-1, lengths=lengths, name="accuracy")
    return Blueprint((scores, *[rnn.parts[f"final_{name}"] for name in states]), loss, (accuracy,))


def encode(text: str, alphabet: str = ALPHABET) -> Array:
    codes = {character: code for code, character in enumerate(alphabet)}
    unknown = "".join(sorted(set(text) - set(codes)))
    require(
        not unknown, f"the alphabet lacks {unknown[:20]!r}; pass one that has all of the text's characters"
    )
    return np.array([codes[character] for character in text], np.int64)


def decode(codes: Iterable[int], alphabet: str = ALPHABET) -> str:
    return "".join(alphabet[code] for code in codes)


def python_topics(seed: int = 0) -> tuple[list[str], list[str]]:
    """The distinct paragraphs of Python's ``help()`` topics in ASCII, shuffled, with a tenth held out."""
    from pydoc_data.topics import topics

    text = "\n\n".join(topics.values()).translate(str.maketrans("‘’“”–—\t", "''\"\"-- "))
    text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    # Topics repeat each other's paragraphs, and none may be on both sides of the split.
    distinct = sorted({part.strip("\n") + "\n" for part in text.split("\n\n") if part.strip()})
    paragraphs = [distinct[i] for i in np.random.default_rng(seed).permutation(len(distinct))]
    held_out = len(paragraphs) // 10
    return paragraphs[held_out:], paragraphs[:held_out]


def windows(
    documents: Sequence[str], batch_size: int = 32, steps: int = 64, alphabet: str = ALPHABET
) -> Iterator[tuple[Data, Array]]:
    """Ragged batches, each with a mask of the rows that continue their document from the batch before.

    A row reads its document ``steps`` characters at a time, then takes the next unread one. Every document
    is read after a newline, so that its first character is predicted too.
    """
    require(not isinstance(documents, str), "documents must be a list of strings, not one string")
    unread = (encode("\n" + document, alphabet) for document in documents if document)
    nothing = np.zeros(1, np.int64)
    rows = [nothing] * require_count("batch_size", batch_size)
    while True:
        continues = np.array([len(row) > 1 for row in rows])
        rows = [row if len(row) > 1 else next(unread, nothing) for row in rows]
        lengths = np.minimum([len(row) - 1 for row in rows], require_count("steps", steps))
        if not lengths.any():
            return
        codes = np.zeros((batch_size, steps + 1), np.int64)
        for padded, row, length in zip(codes, rows, lengths):
            padded[: length + 1] = row[: length + 1]
        yield {"text": codes[:, :-1], "next": codes[:, 1:], "lengths": lengths}, continues
        rows = [row[length:] for row, length in zip(rows, lengths)]


def zero_state(model: Model, batch_size: int) -> Data:
    inputs = model.network.inputs
    require("hidden" in inputs, "this needs a model from char_rnn(streaming=True)")
    shape = (batch_size, *fill(inputs["hidden"].dims, 0))
    return {name: np.zeros(shape, np.float32) for name in STATES if name in inputs}


def carried(state: Data, outputs: Mapping[str, Array]) -> Data:
    return {name: outputs[STATES[name]] for name in state}


def read_text(
    model: Model,
    documents: Sequence[str],
    optimizer: Optimizer | None = None,
    batch_size: int = 32,
    steps: int = 64,
    alphabet: str = ALPHABET,
) -> float:
    """One pass over ``documents``, learning if given an optimizer. Returns the loss in nats per character."""
    state, total, count = zero_state(model, batch_size), 0.0, 0
    wanted = ["loss", *[STATES[name] for name in state]]
    for batch, continues in windows(documents, batch_size, steps, alphabet):
        batch |= {name: np.where(continues[:, None, None], value, 0) for name, value in state.items()}
        if optimizer is None:
            outputs = model.predict(batch, outputs=wanted)
        else:
            _, outputs = model.train_step(batch, optimizer, outputs=wanted)
        state = carried(state, outputs)
        total, count = total + outputs["loss"] @ batch["lengths"], count + batch["lengths"].sum()
    require(count, "the documents hold no text")
    return float(total / count)


def sample_text(
    model: Model,
    prompt: str = "",
    length: int = 200,
    temperature: float = 0.7,
    seed: int = 0,
    alphabet: str = ALPHABET,
) -> str:
    """``prompt`` and ``length`` more characters, drawn step by step. Temperature 0 takes the likeliest."""
    require(temperature >= 0, f"temperature must not be negative, got {temperature}")
    rng, state, drawn = np.random.default_rng(seed), zero_state(model, 1), list[int]()
    codes = list(encode("\n" + prompt, alphabet))
    while len(drawn) < length:
        outputs = model.predict({"text": [[codes.pop(0)]], "lengths": [1], **state})
        state = carried(state, outputs)
        if not codes:
            # The largest score after Gumbel noise is a draw from softmax(scores / temperature).
            scores = outputs["scores"][0, 0]
            codes.append(np.argmax(scores + temperature * rng.gumbel(size=len(scores))))
            drawn += codes
    return prompt + decode(drawn, alphabet)
