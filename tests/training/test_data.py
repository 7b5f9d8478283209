"""Data on disk, loaders and augmentation, in one process."""

import threading

import h5py
import numpy as np
import pytest
import zarr

import lbref as lb
from lbref.training import batches
from tests.networks import Recorded, assert_same, classifier, images

QUIET = {"progress": False}
DATA = images(11)


@pytest.fixture(autouse=True)
def every_batch_is_read_ahead(monkeypatch):
    monkeypatch.setattr(batches, "QUICK", -1)


def model_of():
    return lb.Model(*classifier(dropout=True), dtype="float64", backend="reference")


def cut(data, size=4):
    return [{name: x[i : i + size] for name, x in data.items()} for i in range(0, len(data["label"]), size)]


def trained(data, epochs=2, **keywords):
    model = model_of()
    history = model.fit(data, lb.SGD(0.05, 0.9), epochs, 4, **keywords, **QUIET)
    return dict(model.weights) | {name: np.array(values) for name, values in history.items()}


@pytest.fixture(params=["h5py", "zarr", "memmap"])
def store(request, tmp_path):
    def put(name, x):
        if request.param == "h5py":
            return file.create_dataset(name, data=x.astype(x.dtype.newbyteorder(">")))
        if request.param == "zarr":
            return zarr.create_array(tmp_path / name, data=x, chunks=(3, *x.shape[1:]))
        np.save(tmp_path / name, x)
        return np.load(tmp_path / f"{name}.npy", "r")

    with h5py.File(tmp_path / "data.h5", "w") as file:
        yield put


def test_a_file_gives_what_memory_gives(store):
    stored = {name: store(name, x) for name, x in DATA.items()}
    assert_same(trained(stored, validation=stored), trained(DATA, validation=DATA))
    assert_same(model_of().predict(stored["image"], batch_size=4), model_of().predict(DATA, batch_size=4))
    assert model_of().train_step(stored, lb.SGD()) == model_of().train_step(DATA, lb.SGD())


def test_a_file_whose_batch_axis_is_not_the_first(store):
    y = lb.Tanh(lb.Input((3, 2), name="x"), name="y")
    model, x = lb.Model(y, backend="reference"), np.random.default_rng(0).normal(size=(3, 2, 7))
    model.inputs["x"].batch_axis = 2
    assert_same(model.predict(store("x", x), batch_size=3), model.predict(x))


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_sample_is_read_once_an_epoch_and_a_batch_at_a_time(shuffle):
    stored = {name: Recorded(x) for name, x in DATA.items()}
    assert_same(trained(stored, shuffle=shuffle), trained(DATA, shuffle=shuffle))
    model_of().evaluate(stored, batch_size=4)
    for x in stored.values():
        assert (x.reads == 3).all() and x.most_samples <= 4


@pytest.mark.parametrize("form", [dict, tuple, list])
def test_a_loader_equals_its_batches(form):
    loader = [batch if form is dict else form(batch.values()) for batch in cut(DATA)]
    given = {"metrics": "accuracy", "shuffle": False}
    assert_same(trained(loader, validation=loader, **given), trained(DATA, validation=DATA, **given))
    assert_same(model_of().predict(iter(loader)), model_of().predict(DATA, batch_size=4))
    assert_same(model_of().predict([x["image"] for x in cut(DATA)]), model_of().predict(DATA, batch_size=4))


def test_lists_of_samples_and_tuples_of_arrays_are_data_sets():
    assert_same(trained(tuple(DATA.values())), trained(DATA))
    for samples in list(DATA["image"]), DATA["image"].tolist(), (DATA["image"],), list(DATA.values()):
        assert_same(model_of().predict(samples), model_of().predict(DATA))
    thirds = tuple(np.split(DATA["image"], [4, 8]))
    assert_same(model_of().predict(thirds), model_of().predict(DATA, batch_size=4))
    with pytest.raises(ValueError, match=r"\['image', 'label'\] in order, got 3 items"):
        trained([(*DATA.values(), DATA["label"])])


def test_a_pytorch_loader_with_tensors_that_require_a_gradient(torch, capsys):
    image, label = torch.tensor(DATA["image"], requires_grad=True), torch.tensor(DATA["label"])
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(image, label), batch_size=4)
    assert_same(trained(loader), trained(DATA, shuffle=False))
    assert_same(trained({"image": image, "label": label}), trained(DATA))
    assert_same(model_of().predict(image.bfloat16()), model_of().predict(image.bfloat16().double()))
    model_of().fit(loader, lb.SGD(), 2)
    assert "6/6" in capsys.readouterr().err


class Loader:
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


def test_a_loader_may_reuse_its_arrays_and_call_the_model():
    def run(prefetch):
        model, batch = model_of(), images(4)

        def generate():
            for seed in range(5):
                batch["image"][...] = images(4, seed)["image"]
                batch["label"][...] = model.predict(batch)["scores"].argmin(axis=1)
                yield batch

        model.fit(Loader(generate), lb.SGD(0.5), prefetch=prefetch, **QUIET)
        return model.weights

    assert_same(run(True), run(False))


@pytest.mark.parametrize("source", ["loader", "file"])
def test_the_next_batch_is_read_during_the_step(source):
    second = threading.Event()

    class Waits(lb.SGD):
        def prepare(self, *arguments):
            assert second.wait(30)
            return super().prepare(*arguments)

    class File(Recorded):
        def __getitem__(self, index):
            self.most_samples and second.set()
            return super().__getitem__(index)

    def generate():
        yield DATA
        second.set()

    data = generate() if source == "loader" else DATA | {"image": File(DATA["image"])}
    model_of().fit(data, Waits(), batch_size=4, shuffle=False, **QUIET)


@pytest.mark.parametrize(("spend", "steps"), [(lambda x: (batch for batch in x), 0), (iter, 3)])
def test_a_spent_iterator_is_an_error(spend, steps):
    model = model_of()
    with pytest.raises(ValueError, match="one pass has spent it"):
        model.fit(spend(cut(DATA)), lb.SGD(), epochs=2, **QUIET)
    assert model.engine.step_count == steps


@pytest.mark.parametrize("fault", ["label", "shape", "nan", "raises"])
def test_a_fault_in_mid_epoch_loses_no_step_and_no_history(fault):
    good, passes = cut(DATA), []

    def generate():
        passes.append(1)
        yield from good if len(passes) == 1 else good[:2]
        if len(passes) == 2:
            image, label = good[2].values()
            bad = {
                "label": (image, label + 3),
                "shape": (image[:, :1], label),
                "nan": (image * np.nan, label),
            }
            yield bad[fault]

    model, twin, optimizer = model_of(), model_of(), lb.Adam()
    with pytest.raises((ValueError, FloatingPointError, KeyError), match=r"labels|image|raises"):
        model.fit(Loader(generate), optimizer, epochs=3, **QUIET)
    history = twin.fit(good, optimizer, **QUIET)
    for batch in good[:2]:
        twin.train_step(batch, optimizer)
    assert_same(dict(model.weights) | optimizer.state(model), dict(twin.weights) | optimizer.state(twin))
    assert model.history == history


def test_after_a_bad_batch_a_generator_goes_on_with_the_one_that_was_read_ahead():
    good, model = cut(DATA), model_of()
    stream = (batch for batch in [good[0], good[0] | {"label": np.full(4, 9)}, *good[1:]])
    with pytest.raises(ValueError, match="labels must be"):
        model.fit(stream, lb.SGD(), **QUIET)
    model.fit(stream, lb.SGD(), **QUIET)
    twin = model_of()
    twin.fit(good, lb.SGD(), **QUIET)
    assert_same(model.weights, twin.weights)


def crop(sample, rng):
    sample["image"] += rng.normal()  # in place, which must not reach the user's array
    top = rng.integers(3)
    return {"image": sample["image"][:, top : top + 6]}


def test_augmentation_is_the_same_from_any_source_and_after_a_resume(tmp_path):
    data = DATA | {"image": np.concatenate([DATA["image"], DATA["image"][:, :, :2]], axis=2)}
    before, given = data["image"].copy(), {"augment": crop, "shuffle": False}
    expected = trained(data, **given)
    assert_same(trained(cut(data), **given), expected)
    assert_same(trained({name: Recorded(x) for name, x in data.items()}, prefetch=False, **given), expected)
    model, optimizer = model_of(), lb.SGD(0.05, 0.9)
    model.fit(data, optimizer, 1, 4, **given, **QUIET)
    model.save(tmp_path / "half", optimizer)
    resumed = lb.load(tmp_path / "half", backend="reference")
    resumed.fit(data, batch_size=4, **given, **QUIET)
    assert_same(resumed.weights, {key: expected[key] for key in model.weights})
    assert np.array_equal(data["image"], before)


def test_each_sample_of_each_epoch_has_its_own_draws_and_validation_has_none():
    draws = []
    trained(DATA, augment=lambda sample, rng: draws.append(rng.random()) or {}, validation=DATA)
    assert len(set(draws)) == len(draws) == 22


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda sample, rng: sample["image"], "augment must return a dict"),
        (lambda sample, rng: {"images": 0}, r"some of the keys \['image', 'label'\]"),
        (lambda sample, rng: {"image": sample["image"][: rng.integers(3)]}, "image: augment must give"),
        (lambda sample, rng: {"label": 0.5}, "label: expected integers"),
    ],
)
def test_a_bad_hook(hook, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained(DATA, augment=hook)
