import numpy as np
import pytest

import lbref as lb
from lbref.formats.prototext.families.common import words
from lbref.layers.base import fill
from tests.formats.lbann import OPERATOR, after_input, reader
from tests.formats.samples import COMMON, SAMPLES, batch_for, randomized, x
from tests.networks import assert_same, classifier, images

pytestmark = pytest.mark.filterwarnings("ignore:skipped")

MODEL = """\
trainer { mini_batch_size: 4  callback { checkpoint { checkpoint_dir: "}{" } } }
data_reader { reader { name: "synthetic" transforms < scale { by: 2 } > } }
model {
  num_epochs: 2
  objective_function { layer_term { layer: "loss" }  l2_weight_regularization { scale_factor: 0.01 } }
  metric { layer_metric { name: "right" layer: "accuracy" unit: "%" } }
  callback: [{ print { interval: 1 } }, { timer {} }]
  layer { name: "image" input { data_field: "samples" } }
  layer { name: "label" input { data_field: "labels" } }
  layer { name: "entrée" parents: "image" convolution { num_dims: 2 out_channels: 2 kernel_size: 3 } }
  layer { name: "norm" parents: "entrée" children: "scores" batch_normalization {} }
  layer { name: "scores" data_layout: "model_parallel" fully_connected { num_neurons: 3 } }
  layer { name: "prob" parents: "scores" softmax {} }
  layer { name: "loss" parents: ["prob", "label"] cross_entropy {} }
  layer { name: "accuracy" parents: "prob" parents: "label" categorical_accuracy {} }
}
"""
ADAM = "optimizer { adam { learn_rate: 0.1 beta1: 0.9 beta2: 0.99 eps: 1e-3 } }"
DIMS = {"image": (1, 4, 5), "label": (3,)}
read = reader(DIMS)


def test_a_model_has_lbann_s_defaults_and_numerics(read, rng):
    with pytest.warns(UserWarning, match="skipped trainer .*callback timer"):
        model = read(MODEL + ADAM, dtype="float64")
    listed = "trainer", "callback checkpoint", "data_reader", "callback print", "callback timer"
    assert model.skipped == [f"{what} (line {line})" for what, line in zip(listed, (1, 1, 2, 7, 7))]
    w = dict(model.weights)
    assert "entrée.bias" in w and "scores.bias" not in w
    batch = {"image": rng.normal(size=(4, 1, 4, 5)), "label": np.eye(3)[[0, 2, 1, 1]]}
    windows = np.lib.stride_tricks.sliding_window_view(batch["image"][:, 0], (3, 3), (1, 2))
    h = np.einsum("nijab,fab->nfij", windows, w["entrée.kernel"][:, 0])
    h = (h - h.mean((0, 2, 3), keepdims=True)) / np.sqrt(h.var((0, 2, 3), ddof=1, keepdims=True) + 1e-5)
    odds = np.exp(h.reshape(4, -1) @ w["scores.matrix"].T)
    entropy = -(batch["label"] * np.log(odds / odds.sum(1, keepdims=True))).sum() / 4
    run = model.forward(batch)
    assert run.loss == pytest.approx(entropy + 0.005 * sum((v**2).sum() for v in w.values()), rel=1e-12)

    g = run.backward().weights["scores.matrix"]
    model.train_step(batch, model.optimizer)
    step = 0.1 * np.sqrt(0.01) / 0.1 * (0.1 * g) / (np.sqrt(0.01 * g**2) + 1e-3)
    np.testing.assert_allclose(model.weights["scores.matrix"], w["scores.matrix"] - step, rtol=1e-10)

    right = model.predict({"image": batch["image"]})["prob"].argmax(1) == [0, 2, 1, 1]
    assert model.evaluate(batch, model.metrics)["right"] == 100 * right.mean()
    assert model.layers["scores"].parallel_strategy == lb.ParallelStrategy(replications=1)


def test_separate_files(tmp_path):
    paths = tmp_path / "model.prototext", tmp_path / "adam.prototext"
    for path, text in zip(paths, (MODEL, ADAM)):
        path.write_text(text, "utf-8")
    assert lb.import_prototext(paths[1]).beta2 == 0.99
    model = lb.import_prototext(paths, {"samples": (1, 4, 5), "labels": (3,)}, outputs=["accuracy"])
    assert (model.optimizer.beta2, model.network.outputs) == (0.99, (model.layers["accuracy"],))


WINDOWS = MODEL.replace("\n", "\r\n")
SPELLINGS = {
    "utf-8 with a mark": WINDOWS.encode("utf-8-sig"),
    "utf-16": WINDOWS.encode("utf-16"),
    "code page": WINDOWS.encode("cp1252"),
    "escapes": MODEL.replace("é", "\\303\\251"),
    "comments": MODEL.replace("\n", " # it's \"odd { layer <\n"),
    "commas": MODEL.replace('" parents', '", parents').replace("}\n  layer", "};\n\tlayer:"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_does_not_matter(read, spelling):
    model, clean = read(SPELLINGS[spelling]), read(MODEL)
    assert_same(dict(model.weights), dict(clean.weights))
    assert (list(model.layers), model.skipped) == (list(clean.layers), clean.skipped)


FAULTS = {
    "line 13: .*group_norm": ("softmax {}", "group_norm {}"),
    "line 10: .*conv_dims": ("kernel_size", "conv_dims"),
    "line 4: .*mini_batch_size": ("num_epochs", "mini_batch_size"),
    "line 13: .*MishOperator": (
        "softmax {}",
        OPERATOR.format("Mish", ""),
    ),
    "line 14: parents has 'prob label'": ('["prob", "label"]', '"prob label"'),
    "line 14: .*cannot have 1 parents": ('["prob", "label"]', '"prob"'),
    "line 13: the name 'scores' is used twice": ('name: "prob"', 'name: "scores"'),
    "line 13: prob must have one layer type": ("softmax {}", "softmax {} relu {}"),
    "line 1.: .*cycle": ('parents: "image"', 'parents: "prob"'),
    "line 10: num_dims is 3": ("num_dims: 2", "num_dims: 3"),
    "line 5: no layer is called 'lost'": ('layer: "loss"', 'layer: "lost"'),
    "line 12: .*too large": ("num_neurons: 3", "num_neurons: 30000000000"),
    "line 12: .*no weights object": ("fully_connected", 'weights: "w" fully_connected'),
    "line 17: the file ends inside model": ("{} }\n}\n", "{} }\n\n"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_reported_with_their_line(read, message):
    with pytest.raises(ValueError, match=f"m.prototext, {message}"):
        read(MODEL.replace(*FAULTS[message]))


def test_one_refusal_lists_all_that_is_unsupported(read):
    text = after_input(
        'layer { name: "a" parents: "x" sort { descending: true } }',
        'layer { name: "b" parents: "a" sort {} }',
        'layer { name: "c" parents: "b" datatype: FP16 dft_abs {} }',
        'layer { name: "d" parents: "x" batch_normalization { stats_aggregation: "node_local" } }',
        "callback { mixup { alpha: 0.5 } } callback { poly_learning_rate { num_epochs: 3 } }",
    )
    text += "trainer { training_algorithm { parameters { [type.googleapis.com/lbann_data.KFAC] {} } } }"
    text += "optimizer { hypergradient_adam { beta1: 0.9 } }"
    with pytest.raises(NotImplementedError) as refusal:
        read(text, {"x": (3,)})
    listed = [r"layer sort \(.*line 2, and 1 more", "dft_abs .*line 4", "FP16 .*line 4", "node_local.*line 5"]
    listed += ["mixup .*line 6", "needs max_iter.*line 6", "algorithm KFAC", "optimizer hypergradient_adam"]
    assert [refusal.match(pattern) for pattern in listed] == [True] * str(refusal.value).count("\n")
    with pytest.raises(NotImplementedError, match="layer sort"):
        read(text, {})


def test_what_cannot_affect_the_result_is_skipped(read):
    text = after_input(
        'num_batches: 3 metric { python_metric { module: "m" } } weights { name: "v" } weights { name: "w" }',
        'layer { name: "y" parents: "x" weights: ["v", "w"] fully_connected { num_neurons: 2 } }',
        "callback { mixup { alpha: 0.5 } }",
    )
    model = read(text, {"x": (3,)}, skip=["mixup"])
    assert model.skipped == ["python_metric (line 2)", "callback mixup (line 4)", "the spare weights w of y"]


def test_sharded_weights_are_zero_stage_3(read, tmp_path):
    text = after_input(
        'weights { name: "w" sharded: true sharding_strategy: GRID_ROWS }',
        'layer { name: "y" parents: "x" weights: "w" fully_connected { num_neurons: 2 } }',
    )
    lb.export_prototext(read(text, {"x": (3,)}), tmp_path / "again.prototext")
    back = lb.import_prototext(tmp_path / "again.prototext", backend="reference")
    assert back.layers["y"].parallel_strategy == lb.ParallelStrategy(zero_stage=3)


def test_bad_files(read, tmp_path):
    for length in range(0, len(MODEL) - 2, 11):
        with pytest.raises(ValueError, match="m.prototext"):
            read(MODEL[:length])
    with pytest.raises(ValueError, match="input_dims={'label'"):
        read(MODEL, {"image": (1, 4, 5)})
    with pytest.raises(ValueError, match="not a text file"):
        read(bytes(range(256)))
    with (tmp_path / "big").open("wb") as file:
        file.truncate(2**26 + 1)
    with pytest.raises(ValueError, match="too large"):
        lb.import_prototext(tmp_path / "big")


def test_weights_objects(read, tmp_path):
    np.save(tmp_path / "w.npy", np.arange(4.0).reshape(2, 2))
    text = after_input(
        'weights { name: "v" initializer { value_initializer { values: [1, 2, 3, 4, 5, 6] } } }',
        'weights { name: "n" optimizer { no_optimizer {} } '
        'initializer { numpy_initializer { file: "w.npy" } } }',
        'weights { name: "s" initializer { value_initializer { values_d: [1, 2, 3, 4] } } }',
        'weights { name: "blank" }',
        'layer { name: "a" parents: "x" weights: "v" fully_connected { num_neurons: 2 has_bias: true } }',
        'layer { name: "b" parents: "a" weights: "n" fully_connected { num_neurons: 2 transpose: true } }',
        'layer { name: "c" parents: "b" weights: "s" freeze: true entrywise_scale_bias {} }',
        'layer { name: "d" parents: "c" weights: "blank" hint_layer: "x" fully_connected {} }',
        'layer { name: "e" parents: "d" weights: "v" fully_connected { num_neurons: 2 } }',
    )
    model = read(text, {"x": (3,)})
    expected = {"a.matrix": [[1, 3, 5], [2, 4, 6]], "a.bias": [0, 0], "b.matrix": [[0, 2], [1, 3]]}
    expected |= {"c.scale": [1, 2], "c.bias": [3, 4], "d.matrix": [[0, 0]] * 3}
    assert {key: values.tolist() for key, values in model.weights.items()} == expected
    assert model.network.trainable(model.frozen) == ("a.matrix", "a.bias", "d.matrix")

    np.save(tmp_path / "pickled.npy", np.array([print]), allow_pickle=True)
    for file, message in ("../w.npy", "outside the model's folder"), ("pickled.npy", "Python objects"):
        with pytest.raises(ValueError, match=f"weights 'n' .*line 3: .*{message}"):
            read(text.replace("w.npy", file), {"x": (3,)})


def test_slices_go_to_children_in_order_and_an_edge_counts_once(read):
    text = after_input(
        'layer { name: "cut" parents: "x" children: ["first", "second"] slice { slice_points: [0, 2, 4] } }',
        f'layer {{ name: "second" parents: "cut" {OPERATOR.format("Square", "")} }}',
        'layer { name: "first" parents: ["cut", "cut"] sum {} }',
        f'layer {{ name: "less" parents: ["first", "second"] {OPERATOR.format("Subtract", "")} }}',
        'layer { name: "both" parents: ["first", "second", "less"] hadamard {} }',
        'layer { name: "y" parents: ["less", "both"] weighted_sum { scaling_factors: [1, 100] } }',
    )
    assert read(text, {"x": (4,)}).predict([[1, 2, 3, 4]])["y"].tolist() == [[-8 - 7200, -14 - 44800]]


def test_an_embedding_s_padding_starts_at_zero_with_any_initializer(read):
    text = after_input(
        'weights { name: "e" initializer { constant_initializer { value: 3 } } }',
        'layer { name: "y" parents: "x" weights: "e" '
        "embedding { num_embeddings: 3 embedding_dim: 1 padding_idx { value: 1 } } }",
    )
    direct = lb.Embedding(lb.Input(2, "int64"), 3, 1, padding_idx=1, weights={"embeddings": 3}, name="y")
    for model in read(text, {"x": (2,)}), lb.Model(direct, backend="reference"):
        assert model.weights["y.embeddings"].tolist() == [[3], [0], [3]]


def test_layer_norm_has_only_the_weights_that_it_asks_for(read):
    text = after_input(
        "objective_function { l2_weight_regularization { scale_factor: 2 } }",
        'weights { name: "b" initializer { constant_initializer { value: 3 } } }',
        'layer { name: "y" parents: "x" weights: "b" layer_norm { bias: true epsilon { value: 0 } } }',
    )
    model, batch = read(text, {"x": (2, 1)}), [[[0], [4]]]
    assert model.predict(batch)["y"].tolist() == [[[2], [4]]]
    assert (model.network.trainable(), model.forward(batch).loss) == (("y.bias",), 18)


def test_a_file_that_could_not_be_imported_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("lbref.formats.prototext.writer.MAX_INLINE", 0)
    wide = lb.Convolution(x(1, None), 1, 1, stride=2**17)
    with pytest.raises(NotImplementedError, match="cannot express.*too large"):
        lb.export_prototext(lb.Model(wide), tmp_path / "m.prototext")
    assert not list(tmp_path.iterdir())


def test_a_strategy_that_lbann_would_ignore_is_listed(read):
    split = "parallel_strategy { height_groups: 2 }"
    text = after_input(
        f'layer {{ name: "a" parents: "x" {split} relu {{}} }}',
        f'layer {{ name: "b" parents: "a" {split} fully_connected {{ num_neurons: 2 }} }}',
    )
    model = read(text, {"x": (1, 4, 4)})
    assert [model.layers[name].parallel_strategy for name in "ab"] == [
        lb.ParallelStrategy(height_groups=2),
        None,
    ]
    assert model.skipped == ["the parallel_strategy of b"]


#: The samples that LBANN cannot compute.
BEYOND = words(
    """uneven_convolution same_convolution same_deconvolution cropped_deconvolution ceil_pooling same_pooling
    float_indices applied time_major ranks bidirectional_gru textbook_gru lstm plain_lstm projected_lstm
    clipped_lstm rnn"""
)


def assert_comes_back(model, path, **keywords):
    """LBANN has only real numbers, and its scalars have dims (1,)."""
    lb.export_prototext(model, path, **keywords)
    back, batch = lb.import_prototext(path, backend="reference"), batch_for(model)
    got, expected = back.predict({name: batch[name] for name in back.network.inputs}), model.predict(batch)
    assert [y.shape[1:] or (1,) for y in got.values()] == [y.shape[1:] or (1,) for y in expected.values()]
    for name, y in expected.items():
        y = y[: len(got[name])]  # with no input left that is read, there is one sample
        np.testing.assert_allclose(got[name].reshape(y.shape), y, rtol=1e-5, atol=2e-6, err_msg=name)
    trained = [sorted(x.weights[key].size for key in x.network.trainable()) for x in (back, model)]
    assert trained[0] == trained[1]


@pytest.mark.parametrize("name", COMMON)
def test_some_layers_come_back_with_their_free_axes(name, tmp_path):
    assert_comes_back(randomized(COMMON[name]()), tmp_path / "m.prototext")


def fixed_dims(model):
    return {name: fill(layer.dims, 5) for name, layer in model.network.inputs.items()}


@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - COMMON.keys() - set(BEYOND)))
def test_most_others_come_back_with_fixed_dims(name, tmp_path):
    model = randomized(SAMPLES[name]())
    assert_comes_back(model, tmp_path / "m.prototext", input_dims=fixed_dims(model))


@pytest.mark.parametrize("name", BEYOND)
def test_the_rest_are_refused(name, tmp_path):
    model = lb.Model(SAMPLES[name](), backend="reference")
    with pytest.raises(NotImplementedError, match=r"^\w+: LBANN"):
        lb.export_prototext(model, tmp_path / "m.prototext")
    assert not list(tmp_path.iterdir())


def test_a_gpt_trains_on_as_before(tmp_path):
    blueprint = lb.zoo.gpt(vocab_size=7, width=8, depth=2, num_heads=2, length=6, dropout=0)
    model, batch = blueprint.model(backend="reference", dtype="float64"), blueprint.random_batch(3)
    with pytest.raises(NotImplementedError, match="give input_dims"):
        lb.export_prototext(model, tmp_path / "m.prototext")
    lb.export_prototext(model, tmp_path / "m.prototext", lb.SGD(0.5), input_dims=dict.fromkeys(batch, 6))
    back = lb.import_prototext(tmp_path / "m.prototext", backend="reference")
    for _ in range(3):
        assert back.train_step(batch) == pytest.approx(model.train_step(batch, lb.SGD(0.5)), rel=1e-10)


@pytest.mark.parametrize("name", ["tied", "scale_bias", "gru", "convolution"])
def test_large_models_keep_their_values_in_numpy_files(name, tmp_path, monkeypatch):
    monkeypatch.setattr("lbref.formats.prototext.writer.MAX_INLINE", 0)
    model = randomized(COMMON[name]())
    lb.export_prototext(model, tmp_path / "m.prototext")
    assert "value_initializer" not in (tmp_path / "m.prototext").read_text()
    assert_same(dict(lb.import_prototext(tmp_path / "m.prototext").weights), dict(model.weights))


def test_training_goes_on_as_before_after_a_round_trip(tmp_path):
    scores, loss = classifier(dropout=True)
    model = lb.Model(scores, [lb.LayerTerm(loss, 2), lb.L2WeightRegularization(0.1)], dtype="float64")
    model.layers["norm"].variance = "lbann"
    model.freeze("conv")
    optimizer = lb.SGD(0.1, 0.9, nesterov=True)
    lb.export_prototext(model, tmp_path / "m.prototext", optimizer)
    back = lb.import_prototext(tmp_path / "m.prototext")
    for _ in range(3):
        assert back.train_step(images(), back.optimizer) == pytest.approx(
            model.train_step(images(), optimizer)
        )
    assert_same(dict(back.weights), dict(model.weights), 1e-12)


def test_initializers_strategies_and_differences_are_written(tmp_path):
    def export(comm):
        a = lb.Convolution(x(1, 4, 4), 2, 3, name="a", weights={"kernel": lb.GlorotUniformInitializer()})
        model = lb.Model(lb.FullyConnected(a, 2, name="b"), comm=comm, parallel_strategy={"height_groups": 2})
        lb.export_prototext(model, tmp_path / "m.prototext", values=False)
        return dict(model.weights)

    weights = lb.simulate(2, export)[0]
    back = lb.import_prototext(tmp_path / "m.prototext")
    assert "value_initializer" not in (tmp_path / "m.prototext").read_text()
    assert_same(dict(back.weights), weights)
    assert [back.layers[name].parallel_strategy for name in "ab"] == [
        lb.ParallelStrategy(height_groups=2),
        None,
    ]
    with (
        pytest.warns(UserWarning, match="LBANN's Adam"),
        pytest.warns(UserWarning, match="LBANN's batch norm"),
    ):
        lb.export_prototext(lb.Model(*classifier()), tmp_path / "m.prototext", lb.Adam())
