"""The zoo's transformers: learning, sampling, and GPT-2's checkpoints against the transformers library."""

import json

import numpy as np
import pytest

import lbref as lb
from lbref import zoo

close = np.testing.assert_allclose


def test_a_gpt_learns_a_cycle_and_continues_it_past_its_length():
    model = zoo.gpt(7, 16, 1, 2, 8).model(backend="reference")
    model.fit(zoo.token_windows(np.arange(500) % 7, 8), lb.Adam(0.02), epochs=6, batch_size=8, progress=False)
    assert zoo.generate(model, [3], 20, temperature=0).tolist() == [(3 + i) % 7 for i in range(21)]
    assert zoo.generate(model, [3], 20, temperature=0, stop=6).tolist() == [3, 4, 5, 6]


def test_generating_pads_to_a_few_lengths_and_draws_what_no_padding_would(monkeypatch):
    model, lengths = zoo.gpt(50, 4, 1, 1, 100).model(backend="reference"), set()
    model.weights["positions.embeddings"] = np.random.default_rng(0).standard_normal((100, 4))
    predict = model.predict
    with monkeypatch.context() as patch:
        patch.setattr(model, "predict", lambda x, **k: lengths.add(x["text"].shape[1]) or predict(x, **k))
        tokens = zoo.generate(model, [1, 2], 110, temperature=0)
    assert lengths == {16, 32, 64, 100} and len(set(tokens)) > 5
    assert np.array_equal(
        predict({"text": tokens[None, :100]})["scores"][0, 1:].argmax(axis=1), tokens[2:101]
    )
    first, again, other = (zoo.generate(model, [1], 9, seed=seed).tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_mistakes_are_named():
    model = zoo.gpt(7, 4, 1, 1, 8).model(backend="reference")
    with pytest.raises(ValueError, match="positions: indices must be between 0 and 7, got 8"):
        model.predict({"text": np.zeros((1, 9), int)})
    for prompt in [], "some text":
        with pytest.raises(ValueError, match="prompt must be a sequence of one or more tokens"):
            zoo.generate(model, prompt)
    with pytest.raises(ValueError, match="more than 8 integers"):
        zoo.token_windows(range(8), 8)
    with pytest.raises(ValueError, match="patch_size=3 must divide"):
        zoo.vit((1, 8, 8), 3)


def test_a_vit_learns_the_digits():
    train, test = zoo.digits()
    model = zoo.vit((1, 8, 8), 4, 32, 1, 2).model(backend="reference")
    model.fit(train, lb.Adam(0.003), epochs=8, batch_size=32, progress=False)
    assert (model.predict(test)["scores"].argmax(axis=1) == test["label"]).mean() > 0.85


@pytest.fixture(scope="module")
def library():
    pytest.importorskip("tests.vision")
    return pytest.importorskip("torch"), pytest.importorskip("transformers")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_folder_that_transformers_wrote(library, tmp_path, dtype):
    torch, transformers = library
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=13, n_positions=9, n_embd=12, n_layer=2, n_head=3)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    for parameter in theirs.parameters():
        parameter.data.normal_(0, 0.5)
    theirs.to(getattr(torch, dtype)).save_pretrained(tmp_path)
    text = np.arange(14).reshape(2, 7) % 13
    model = zoo.pretrained_gpt(str(tmp_path), backend="reference", dtype="float64")
    close(
        model.predict({"text": text})["scores"], theirs.double()(torch.tensor(text)).logits.detach(), 0, 1e-9
    )


def test_other_architectures_and_missing_files_are_refused(tmp_path):
    with pytest.raises(ValueError, match="has no config.json"):
        zoo.pretrained_gpt(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"activation_function": "relu", "n_inner": 5}))
    with pytest.raises(NotImplementedError, match="activation_function='relu', n_inner=5"):
        zoo.pretrained_gpt(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    pytest.importorskip("safetensors.numpy").save_file({"x": np.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="model.safetensors has no 'wte.weight'"):
        zoo.pretrained_gpt(tmp_path)


@pytest.mark.slow
def test_distilgpt2_matches_continues_and_fine_tunes(library):
    torch, transformers = library
    name = "distilbert/distilgpt2"
    model, tokenizer = zoo.pretrained_gpt(name), zoo.pretrained_tokenizer(name)
    theirs = transformers.GPT2LMHeadModel.from_pretrained(name).eval()
    prompt = tokenizer.encode("The gradient of a convolution is another convolution, and").ids
    with torch.no_grad():
        close(model.predict({"text": [prompt]})["scores"], theirs(torch.tensor([prompt])).logits, 0, 1e-3)
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    assert zoo.generate(model, prompt, 12, temperature=0).tolist() == expected[0].tolist()

    batch = zoo.token_windows(tokenizer.encode("".join(zoo.python_topics()[0][:30])).ids[:65], 32)
    optimizer, their_optimizer = lb.Adam(1e-4), torch.optim.Adam(theirs.parameters(), 1e-4)
    losses = []
    for _ in range(3):
        logits = theirs(torch.tensor(batch["text"])).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(batch["next"]).flatten())
        their_optimizer.zero_grad()
        loss.backward()
        their_optimizer.step()
        losses.append(model.train_step(batch, optimizer))
        assert losses[-1] == pytest.approx(loss.item(), abs=2e-3)
    assert losses[-1] < losses[0] - 0.5
