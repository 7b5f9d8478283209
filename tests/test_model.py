import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lbref as lb
from tests.networks import assert_same, classifier, images

GOOD = images()


def test_import_loads_nothing_heavy():
    heavy = {"mpi4py", "ipyparallel", "cupy", "numba", "matplotlib", "onnx", "torch", "sklearn"}
    code = f"import sys, lbref; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_public_name_exists():
    names = {}
    exec("from lbref import *", names)
    assert {
        "Model",
        "Convolution",
        "ops",
        "gradcheck",
        "Cluster",
        "zoo",
    } <= names.keys() and "Any" not in names


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (
            GOOD | {"image": np.ones((8, 2, 6, 5))},
            r"image: expected shape \(N, 2, 6, 6\).* got \(8, 2, 6, 5\)",
        ),
        (GOOD | {"image": np.ones((2, 6, 6))}, "image: expected shape"),
        (GOOD | {"image": GOOD["image"] + 0j}, "image: expected real numbers, got complex128"),
        (GOOD | {"image": None}, "image: expected real numbers"),
        (GOOD | {"image": [[1, 2], [3]]}, "image: its samples must all have one shape"),
        (GOOD | {"label": np.zeros(7, int)}, "as many samples each"),
        (GOOD | {"label": np.zeros((8, 1), int)}, r"label: expected shape \(N,\)"),
        (GOOD | {"label": 1}, "label: expected shape"),
        (GOOD | {"label": np.full(8, 0.5)}, "label: expected integers, got float64"),
        (GOOD | {"label": np.full(8, 3)}, "loss: labels must be between 0 and 2, got 3"),
        (GOOD | {"label": np.full(8, -1)}, "loss: labels must be between 0 and 2, got -1"),
        (GOOD | {"label": np.full(8, 2**63, np.uint64)}, "loss: labels must be between"),
        (GOOD | {"lable": GOOD["label"]}, "no input is called 'lable'; the model has 'image', 'label'"),
        ({"image": GOOD["image"]}, "label: this input is needed"),
        ((*GOOD.values(), GOOD["label"]), "expected a dict"),
    ],
)
def test_bad_batches_are_refused_and_change_nothing(batch, message, backend):
    model, optimizer = lb.Model(*classifier(dropout=True), backend=backend), lb.Adam()
    untouched = model.copy()
    for call in (model.forward, model.evaluate, lambda batch: model.train_step(batch, optimizer)):
        with pytest.raises((ValueError, TypeError), match=message):
            call(batch)
    for each in (model, untouched):
        each.train_step(GOOD, optimizer)
    assert_same(model.weights, untouched.weights)


def test_a_free_axis_that_is_too_short_names_the_layer(backend):
    model = lb.Model(lb.Convolution(lb.Input((1, None)), 2, 5, name="conv"), backend=backend)
    with pytest.raises(ValueError, match="conv: "):
        model.predict(np.ones((1, 1, 3)))


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        read_only,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.repeat(2, axis=-1)[..., ::2],
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.abs(x).astype(np.uint8),
    ],
)
def test_arrays_in_any_form_just_work(form, backend):
    given = {name: form(x) for name, x in GOOD.items()}
    plain = {"image": np.array(given["image"], np.float32, order="C"), "label": np.array(given["label"], int)}
    kept, model = copy.deepcopy(given), lb.Model(*classifier(), backend=backend)
    assert model.copy().train_step(given, lb.SGD()) == model.train_step(plain, lb.SGD())
    assert_same(given, kept)


def test_predict_needs_only_its_inputs_and_returns_arrays_of_the_users_own(backend):
    model = lb.Model(*classifier(dropout=True), backend=backend)
    first = model.predict({"image": GOOD["image"]})
    kept = copy.deepcopy(first)
    model.predict(images(seed=1))
    assert_same(first, kept)
    assert_same(model.predict(GOOD["image"], batch_size=3), first, 1e-5)
    assert model.predict(GOOD, outputs=["pool", "loss"])["pool"].shape == (8, 4, 3, 3)


def test_an_empty_batch_changes_nothing(backend):
    model = lb.Model(*classifier(), backend=backend)
    before = dict(model.weights)
    assert model.train_step(images(0), lb.SGD(weight_decay=1)) == 0
    assert model.predict(images(0))["scores"].shape == (0, 3)
    assert_same(model.weights, before)


def test_train_step_returns_outputs_from_before_its_update(backend):
    model = lb.Model(*classifier(), backend=backend)
    run = model.forward(GOOD)
    loss, arrays = model.train_step(GOOD, lb.SGD(1), outputs=["stem", "scores"])
    assert loss == pytest.approx(run.loss)
    assert_same(arrays, {"stem": run.activation("stem"), "scores": run.outputs["scores"]}, 1e-5)


def test_weights_are_snapshots_and_are_set_whole_or_not_at_all(backend):
    model = lb.Model(*classifier(), backend=backend)
    bias = model.weights["conv.bias"]
    with pytest.raises(ValueError, match="read-only"):
        bias[0] = 1
    model.weights["conv.bias"] = [1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"scores.bias: expected shape \(3,\), got \(4,\)"):
        model.weights.update({"conv.bias": np.zeros(4), "scores.bias": np.zeros(4)})
    with pytest.raises(KeyError, match="no weight is called 'conv.kernal'.*'conv.kernel'"):
        model.weights["conv.kernal"] = 0
    assert (bias.tolist(), model.weights["conv.bias"].tolist()) == ([0, 0, 0, 0], [1, 2, 3, 4])


def test_a_new_head_on_old_layers_keeps_their_weights():
    model = lb.Model(*classifier())
    model.train_step(GOOD, lb.SGD(0.1))
    new = lb.Model(lb.FullyConnected(model.layers["pool"], 7, name="scores"), weights=model.weights, seed=1)
    shared = [key for key in model.weights if not key.startswith("scores")]
    assert_same({key: new.weights[key] for key in shared}, {key: model.weights[key] for key in shared})
    assert new.weights["scores.matrix"].shape == (7, 36)
    assert_same(lb.Model(classifier()[0], weights=model.weights, seed=1).weights, model.weights)
    with pytest.raises(ValueError, match="in common"):
        lb.Model(lb.FullyConnected(lb.Input(3), 2), weights=model.weights)


def test_a_frozen_batch_norm_uses_its_running_statistics_and_leaves_them(backend):
    model = lb.Model(*classifier(), backend=backend)
    model.train_step(GOOD, lb.SGD(0.1))
    model.freeze("norm")
    before = dict(model.weights)
    assert_same(model.forward(GOOD).outputs, model.predict(GOOD), 1e-5)
    model.train_step(GOOD, lb.SGD(0.1, weight_decay=0.1))
    assert all(np.array_equal(model.weights[key], x) == key.startswith("norm") for key, x in before.items())


@pytest.mark.parametrize("duplicate", [lb.Model.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_alike_and_apart(duplicate, backend):
    model = lb.Model(*classifier(dropout=True), backend=backend)
    model.freeze(["stem"])
    model.train_step(GOOD, lb.SGD(0.1))
    other, before = duplicate(model), dict(model.weights)
    loss = other.train_step(GOOD, lb.SGD(0.1))
    assert_same(model.weights, before)
    assert model.train_step(GOOD, lb.SGD(0.1)) == loss
    assert_same(model.weights, other.weights)


def test_dropout_masks_change_with_the_step_and_not_with_the_backend(backend):
    x = lb.Input(50)
    y = lb.Dropout(lb.EntrywiseScaleBias(x), name="y")
    model, ones = lb.Model(y, lb.MeanSquaredError(y, x), backend=backend), np.ones((4, 50))
    expected = model.copy(backend="reference", dtype="float64").forward(ones).outputs["y"]
    first, second = (model.train_step(ones, lb.SGD(0), outputs=["y"])[1]["y"] for _ in range(2))
    assert np.array_equal(first, expected) and not np.array_equal(first, second)


def test_threads_can_share_a_model(backend):
    model, batches = lb.Model(*classifier(), backend=backend), [images(1 + i % 5, i) for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.predict, batches))
    for batch, result in zip(batches, results):
        assert_same(result, model.predict(batch), 1e-6)


def test_parents_and_children():
    model = lb.Model(*classifier())
    assert [layer.name for layer in model.layers["sum"].parents] == ["conv", "relu"]
    assert [layer.name for layer in model.children("relu")] == ["conv", "sum"]


def test_describe_names_the_kernels_and_keeps_names_as_text(backend):
    layer = lb.Convolution(lb.Input((2, 6, 6)), 3, 3, name="<b>&")
    table = lb.Model(layer, backend=backend).describe()
    assert table.rows[1][:5] == ("<b>&", "Convolution", "input1", "3x4x4", 57)
    assert f"{backend}:" in table
    assert "&lt;b&gt;&amp;" in table._repr_html_() and "<b>" not in table._repr_html_()


def test_auto_shows_where_it_fell_back():
    assert "reference:numpy" in lb.Model(lb.Convolution(lb.Input((1, 3, 3, 3, 3)), 2, 2)).describe()


def test_profile_times_each_layer_and_leaves_the_model_alone():
    model = lb.Model(*classifier(), backend="reference")
    before = dict(model.weights)
    rows = {row[0]: row[2:] for row in model.profile(GOOD, lb.Adam(), repeats=1).rows}
    assert min(rows["conv"]) > 0 and rows["pool"][2] == 0
    assert_same(model.weights, before)
