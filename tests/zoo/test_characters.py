from collections import Counter

import numpy as np
import pytest

import lbref as lb
from lbref import zoo

DOCUMENTS = ["a first one, which is the longest\n", "b", "", "a third\n", "and a fourth"]


def test_the_topics_are_real_text_in_the_alphabet():
    training, held_out = zoo.python_topics()
    text = "".join(training + held_out)
    assert len(text) > 200_000 and "statement" in text
    assert zoo.decode(zoo.encode(text)) == text
    assert not set(training) & set(held_out)


def test_other_characters_need_another_alphabet():
    with pytest.raises(ValueError, match="lacks 'é'"):
        zoo.encode("café")
    assert list(zoo.encode("café", "\nacfé")) == [2, 1, 3, 4]


def test_windows_cover_every_document_once():
    read, rows = [], [None, None]
    for batch, continues in zoo.windows(DOCUMENTS, batch_size=2, steps=5):
        for i, length in enumerate(batch["lengths"]):
            if not continues[i]:
                rows[i] = ["\n"]
                read.append(rows[i])
            following = zoo.decode(batch["next"][i, :length])
            assert zoo.decode(batch["text"][i, :length]) == (rows[i][-1] + following)[:-1]
            rows[i] += following
    assert ["".join(row[1:]) for row in read if row[1:]] == list(filter(None, DOCUMENTS))


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_carried_state_gives_the_loss_of_whole_documents(cell):
    model = zoo.char_rnn(cell, 8, num_layers=2).model(backend="reference", dtype="float64")
    whole = zoo.read_text(model, DOCUMENTS, batch_size=5, steps=40)
    assert zoo.read_text(model, DOCUMENTS, batch_size=2, steps=3) == pytest.approx(whole, rel=1e-12)


def test_sampling_step_by_step_follows_one_pass_over_its_text():
    model = zoo.char_rnn("lstm", 16).model(backend="reference", dtype="float64")
    text = zoo.sample_text(model, "The ", 20, temperature=0)
    batch = {"text": [zoo.encode("\n" + text[:-1])], "lengths": [24], **zoo.zero_state(model, 1)}
    assert text == "The " + zoo.decode(model.predict(batch)["scores"][0, 4:].argmax(axis=1))


def test_samples_follow_the_softmax_at_their_temperature():
    model = zoo.char_rnn("gru", 2, alphabet="\nab").model(backend="reference")
    model.weights["scores.matrix"], model.weights["scores.bias"] = np.zeros((3, 2)), np.log([1e-9, 1, 2])
    text = zoo.sample_text(model, length=1000, temperature=0.5, alphabet="\nab")
    assert text.count("b") == pytest.approx(800, abs=40)


def test_an_lstm_learns_more_than_the_letters_frequencies():
    training, held_out = zoo.python_topics()
    model = zoo.char_rnn("lstm", 32).model()
    zoo.read_text(model, training[:400], lb.Adam(0.02), batch_size=16, steps=32)
    counts = np.array(list(Counter("".join(held_out[:50])).values()))
    entropy = -np.average(np.log(counts / counts.sum()), weights=counts)
    assert zoo.read_text(model, held_out[:50]) < 0.8 * entropy


@pytest.mark.parametrize(
    ("documents", "streaming", "message"),
    [("one string", True, "list of strings"), ([""], True, "no text"), (["a"], False, "streaming=True")],
)
def test_mistakes_are_explained(documents, streaming, message):
    model = zoo.char_rnn("gru", 4, streaming=streaming).model(backend="reference")
    with pytest.raises(ValueError, match=message):
        zoo.read_text(model, documents)
