"""On ranks: each reads its own box, or brings its own samples, and the result is the serial one."""

import numpy as np
import pytest

import lbref as lb
from lbref import zoo
from lbref.parallel import MismatchError
from lbref.training import dealer
from tests.networks import Recorded, assert_same, classifier, images

EXACT, QUIET, Strategy = (
    {"dtype": "float64", "backend": "reference"},
    {"progress": False},
    lb.ParallelStrategy,
)
DATA = images(10)
SPLITS = {
    "samples": {},
    "height": {"parallel_strategy": Strategy(height_groups=3)},
    "filters": {"parallel_strategy": Strategy(filter_groups=3)},
    "zero": {"parallel_strategy": Strategy(zero_stage=3)},
    "micro-batches": {"micro_batches": 2, "micro_batch_statistics": True},
}


def model_of(comm, split="samples"):
    keywords = {k: x for k, x in SPLITS[split].items() if comm or k != "parallel_strategy"}
    return lb.Model(*classifier(dropout=True), comm=comm, **keywords, **EXACT)


def part(start, stop):
    return {name: x[start:stop] for name, x in DATA.items()}


def outcome(model, history):
    return model.gather_weights() | {name: np.array(values) for name, values in history.items()}


def all_equal_serial(run, ranks=3):
    expected = run(None)
    for got in lb.simulate(ranks, run):
        assert_same(got, expected, 1e-10)


@pytest.mark.parametrize("few", [dealer.FEW, 0])
def test_a_rank_reads_only_its_slab_of_each_volume(monkeypatch, few):
    monkeypatch.setattr(dealer, "FEW", few)
    net = zoo.unet((1, 6, 4, 4), width=2, levels=1)
    data = net.random_batch(5)

    def run(comm):
        model = net.model(comm=comm, parallel_strategy=comm and Strategy(depth_groups=3), **EXACT)
        stored = {name: Recorded(x) for name, x in data.items()}
        history = model.fit(stored, lb.SGD(0.1), batch_size=2, validation=stored, metrics="accuracy", **QUIET)
        for x in stored.values() if comm else ():
            slab = np.zeros(x.shape, int)
            slab[..., 2 * comm.rank : 2 * comm.rank + 2, :, :] = 2  # once to train and once to validate
            assert np.array_equal(x.reads, slab)
        return outcome(model, history) | model.predict(stored, batch_size=2)

    all_equal_serial(run)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("augment", [None, lambda x, rng: {"image": x["image"][:, ::-1] * rng.random()}])
def test_the_ranks_together_read_each_entry_once(split, augment):
    def run(comm):
        model, image = model_of(comm, split), Recorded(DATA["image"])
        history = model.fit(DATA | {"image": image}, lb.Adam(eps=1e-3), 2, 4, augment=augment, **QUIET)
        return outcome(model, history) | {"reads": comm.allreduce(image.reads) if comm else image.reads}

    all_equal_serial(run)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("cuts", [(0, 3, 3, 10), (0, 0, 1, 1), (0, 0, 0, 0)])
def test_local_batches_of_any_sizes(split, cuts):
    def run(comm):
        model = model_of(comm, split)
        batch = lb.local_batch(part(*cuts[comm.rank : comm.rank + 2]) if comm else part(0, cuts[-1]))
        loss, outputs = model.train_step(batch, lb.SGD(0.1), outputs=["pool"])
        scores = model.evaluate(batch, "accuracy", batch_size=4) if cuts[-1] else {}
        figures = scores | {"step": loss, "forward": model.forward(batch).loss}
        return outcome(model, figures) | outputs | model.predict(batch, batch_size=4)

    all_equal_serial(run)


@pytest.mark.parametrize("split", ["samples", "height"])
def test_fit_on_local_loaders_of_different_lengths_and_on_local_data_sets(split):
    def noise(sample, rng):
        return {"image": sample["image"] + rng.normal()}

    def run(comm):
        own = (
            [[(0, 2), (5, 6), (8, 10)], [(2, 2)], [(2, 5), (6, 8)]][comm.rank]
            if comm
            else [(0, 5), (5, 8), (8, 10)]
        )
        loader = [lb.local_batch(tuple(part(*cut).values())) for cut in own]
        model = model_of(comm, split)
        history = model.fit(loader, lb.SGD(0.1), 2, validation=loader, augment=noise, **QUIET)
        shard = part(*[(0, 7), (7, 7), (7, 10)][comm.rank]) if comm else DATA
        model.fit(
            lb.local_batch({name: Recorded(x) for name, x in shard.items()}), lb.SGD(0.1), 1, 4, **QUIET
        )
        return outcome(model, history) | model.predict(loader)

    all_equal_serial(run)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("label", ValueError, "labels must be between"),
        ("one of many labels", ValueError, "labels must be between"),
        ("nan", FloatingPointError, "image: this input holds a NaN"),
        ("raises", OSError, "disk"),
        ("shape", MismatchError, "must have one shape"),
        ("count", ValueError, "as many samples each"),
        ("not local", MismatchError, "local_batch on every rank"),
    ],
)
def test_one_ranks_fault_is_raised_on_all_and_training_goes_on(monkeypatch, fault, error, message):
    monkeypatch.setattr(dealer, "FEW", 0 if fault == "one of many labels" else 100)

    def run(comm):
        model = model_of(comm, "micro-batches")
        good = lb.local_batch(part(3 * comm.rank, 3 * comm.rank + 3) if comm else part(0, 6))

        def loader():
            yield good
            if comm.rank == 0:
                yield good
            elif fault == "raises":
                raise OSError("disk")
            else:
                image, label = good.samples.values()
                bad = {
                    "nan": (image * np.nan, label),
                    "shape": (image[:, :1], label),
                    "count": (image[1:], label),
                }
                yield (
                    good.samples
                    if fault == "not local"
                    else lb.local_batch(bad.get(fault, (image, label + 3)))
                )

        if comm:
            with pytest.raises(error, match=message):
                model.fit(loader(), lb.SGD(0.1), **QUIET)
        else:
            model.train_step(good, lb.SGD(0.1))
        model.train_step(good, lb.SGD(0.1))
        return model.gather_weights()

    all_equal_serial(run, ranks=2)


def test_copies_of_a_file_pass_and_shards_do_not(tmp_path):
    np.save(tmp_path / "image", DATA["image"])

    def run(comm):
        model, mapped = model_of(comm), np.load(tmp_path / "image.npy", "r")
        model.predict(Recorded(DATA["image"], name=f"copy {comm.rank}"))
        for shard in mapped[comm.rank :: 2], Recorded(DATA["image"] + comm.rank, name=f"shard {comm.rank}"):
            with pytest.raises(MismatchError, match="about the batch"):
                model.predict(shard)

    lb.simulate(2, run)


@pytest.mark.parametrize("field", ["sequence_groups", "tensor_groups", "pipeline_groups"])
def test_a_transformer_from_a_file_and_from_local_batches(field):
    net = zoo.gpt(11, width=8, depth=2, num_heads=2, length=4)
    data = net.random_batch(5)

    def run(comm):
        model = net.model(
            comm=comm, parallel_strategy=comm and Strategy(**{field: 2}), micro_batches=2, **EXACT
        )
        history = model.fit({name: Recorded(x) for name, x in data.items()}, lb.SGD(0.1), 1, 3, **QUIET)
        own = {name: np.split(x, [1])[comm.rank] if comm else x for name, x in data.items()}
        model.train_step(lb.local_batch(own), lb.SGD(0.1))
        return outcome(model, history) | model.predict(lb.local_batch(own))

    for got in lb.simulate(2, run):
        for key, expected in run(None).items():
            np.testing.assert_allclose(got[key], expected, rtol=1e-9, atol=1e-12, err_msg=key)
