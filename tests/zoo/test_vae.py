import numpy as np
import pytest

import lbref as lb
from lbref import zoo


def test_strings():
    data = zoo.strings(["ab", "", "c"])
    assert data["text"].tolist() == [[0, 1, 2], [0, 0, 0], [0, 3, 0]]
    assert data["next"].tolist() == [[1, 2, 0], [0, 0, 0], [3, 0, 0]]
    assert data["lengths"].tolist() == [3, 1, 2]


def test_the_divergence_is_pytorch_s_and_the_gradients_are_right(torch):
    net = zoo.vae(latent=3, encoder_size=4, decoder_size=5, decoder_layers=2, embedding_dim=2)
    model, batch = net.model(backend="reference", dtype="float64"), net.random_batch(3, steps=4)
    y = {
        k: torch.tensor(v)
        for k, v in model.predict(batch, outputs=["mean", "log_variance", "divergence"]).items()
    }
    normal = torch.distributions.Normal
    exact = torch.distributions.kl_divergence(normal(y["mean"], (y["log_variance"] / 2).exp()), normal(0, 1))
    np.testing.assert_allclose(y["divergence"], exact.sum(1), 1e-12)
    assert lb.gradcheck(model, batch).passed


def test_it_learns_to_spell_words_that_it_has_not_seen():
    words, unseen = zoo.python_words()
    assert len(words) > 1500 and not set(words) & set(unseen)
    net, held_out = zoo.vae(), zoo.strings(unseen)
    model = net.model()
    model.fit(zoo.strings(words), lb.Adam(0.005), epochs=12, batch_size=32, progress=False)
    written = zoo.decode_latent(model, model.predict(held_out)["mean"])
    # A decoder that ignored its code would write one word for all.
    assert np.mean([a[:2] == b[:2] for a, b in zip(written, unseen)]) > 0.6
    assert len(set(zoo.decode_latent(model, np.random.default_rng(0).normal(size=(20, 16))))) > 15


def test_another_model_is_refused():
    with pytest.raises(ValueError, match="needs a model from vae"):
        zoo.decode_latent(zoo.digits_gru().model(backend="reference"), np.zeros((1, 16)))
