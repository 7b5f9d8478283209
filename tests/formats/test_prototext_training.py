"""LBANN's optimizers and callbacks, on models whose gradients are constants."""

import numpy as np
import pytest

import lbref as lb
from tests.formats.lbann import after_input, layer, reader

pytestmark = pytest.mark.filterwarnings("ignore:skipped")
read = reader({"x": (1,)})
SGD = "optimizer { sgd { learn_rate: 1 } }"
BATCH = {"x": np.ones((2, 1))}


def linear(*lines, a="", b="", optimizer=SGD):
    """The loss is 3 a + 4 b, and both weights start at 0. Each term has a switch."""
    parts = [f'weights {{ name: "wa" {a} }} weights {{ name: "wb" {b} }}']
    for name in "ab":
        parts += [layer(name, "x", f'weights: "w{name}" fully_connected {{ num_neurons: 1 }}')]
        parts += [layer(f"{name}_on", name, "identity_zero {}")]
    terms = 'layer_term { layer: "a_on" scale_factor: 3 } layer_term { layer: "b_on" scale_factor: 4 }'
    return after_input(f"objective_function {{ {terms} }}", *parts, *lines) + optimizer


def values(model):
    return np.array([x.item() for x in model.gather_weights().values()])


def moves(model, count, epochs=False):
    """How far down each weight goes in each step, or in each epoch of two steps."""
    history = [values(model)]
    for _ in range(count):
        model.fit(BATCH, batch_size=1, progress=False) if epochs else model.train_step(BATCH)
        history.append(values(model))
    return -np.diff(history, axis=0)


def callbacks(*bodies):
    return " ".join(f"callback {{ {body} }}" for body in bodies)


DROPS = "drop_fixed_learning_rate { drop_epoch: [1, 4] amt: 0.5 }"
GROWTH = "linear_growth_learning_rate { target: 5 num_epochs: 2 delay: 1 }"
COSINE = "lr_max: 4 lr_min: 2 decay_steps: 2 initial_warmup_learning_rate: 1 warmup_steps: 2"
#: The callbacks, whether they count epochs, and the rates.
SCHEDULES = [
    (["step_learning_rate { step: 2 amt: 0.5 }"], True, [1, 1, 0.5, 0.5, 0.25]),
    (["set_learning_rate { step: 2 val: 7 }"], True, [1, 1, 7, 7]),
    ([DROPS], True, [1, 0.5, 0.5, 0.5, 0.25]),
    ([DROPS, GROWTH], True, [1, 1, 3, 5, 2.5]),
    (["poly_learning_rate { power: 2 max_iter: 2 end_lr: 0.2 }"], False, [1, 0.4, 0.2, 0.2]),
    ([f"cosine_decay_learning_rate {{ {COSINE} }}"], False, [1, 2.5, 4, 3, 2, 2]),
]


@pytest.mark.parametrize(("bodies", "epochs", "rates"), SCHEDULES)
def test_schedules_hold_across_a_checkpoint_and_an_export(read, tmp_path, bodies, epochs, rates):
    lb.export_prototext(read(linear(callbacks(*bodies))), tmp_path / "again.prototext")
    model = lb.import_prototext(tmp_path / "again.prototext", backend="reference")
    first = moves(model, 2, epochs)
    model.save(tmp_path / "m.safetensors")
    rest = moves(lb.load(tmp_path / "m.safetensors", backend="reference"), len(rates) - 2, epochs)
    np.testing.assert_allclose([*first, *rest], np.outer(rates, [3, 4]) * (1 + epochs), rtol=1e-5)


RMSPROP = "optimizer { rmsprop { learn_rate: 1 decay_rate: 0.75 eps: 0.5 } }"
#: The file, and how far its first step moves the weights.
FIRST_STEPS = {
    "own optimizers": (linear(a=RMSPROP, b="optimizer { adagrad { learn_rate: 2 eps: 1 } }"), [1.5, 1.6]),
    "one of its own": (linear(b="optimizer { sgd { learn_rate: 0.25 } }"), [3, 1]),
    "joint norm": (linear(callbacks("clip_gradient_norm { global_norm: true value: 2.5 }")), [1.5, 2]),
    "joint norm of two": (
        linear(
            callbacks("clip_gradient_norm { global_norm: true value: 2.5 }"),
            b="optimizer { sgd { learn_rate: 2 } }",
        ),
        [1.5, 4],
    ),
    "some clipped": (
        linear(callbacks('clip_gradient_norm { weights: "wa" global_norm: true value: 1 }')),
        [1, 4],
    ),
    "some scheduled": (linear(callbacks('cosine_decay_learning_rate { weights: "wb" lr_min: 2 }')), [3, 8]),
    "each apart": (linear(callbacks("clip_gradient_norm { value: 3.5 }")), [3, 3.5]),
}


@pytest.mark.parametrize("name", FIRST_STEPS)
def test_optimizers_and_clipping(read, tmp_path, name):
    text, expected = FIRST_STEPS[name]
    lb.export_prototext(read(text), tmp_path / "again.prototext")
    for model in read(text), lb.import_prototext(tmp_path / "again.prototext", backend="reference"):
        np.testing.assert_allclose(moves(model, 1), [expected], rtol=1e-5)


def test_alternate_updates_switch_weights_and_losses(read, tmp_path):
    model = read(
        linear(callbacks('alternate_updates { layers_1: "a a_on" layers_2: "b b_on" iters_1: 2 iters_2: 1 }'))
    )
    assert moves(model, 4).tolist() == [[3, 0], [3, 0], [0, 4], [3, 0]]
    model.save(tmp_path / "m.safetensors")
    model = lb.load(tmp_path / "m.safetensors", backend="reference")
    assert [model.train_step(BATCH) for _ in range(2)] == [3 * -9, 4 * -4]


REPLACE = 'replace_weights { source_layers: "a" destination_layers: "b" batch_interval: 2 }'


@pytest.mark.parametrize("ranks", [1, 2])
def test_replace_weights_copies_after_every_so_many_steps(tmp_path, ranks):
    text = linear(callbacks(REPLACE), a="sharded: true", b="optimizer { no_optimizer {} }")
    (path := tmp_path / "m.prototext").write_text(text)
    for seen in lb.simulate(ranks, lambda comm: moves(lb.import_prototext(path, {"x": 1}, comm=comm), 4)):
        assert seen.tolist() == [[3, 0], [3, 6], [3, 0], [3, 6]]


def test_a_sharded_table_is_read_at_computed_indices(tmp_path):
    (path := tmp_path / "m.prototext").write_text(
        after_input(
            'objective_function { layer_term { layer: "y" } } weights { name: "e" sharded: true }',
            layer("row", "x", "relu {}"),
            layer("y", "row", 'weights: "e" embedding { num_embeddings: 4 embedding_dim: 1 }'),
        )
        + SGD
    )

    def train(comm):
        model = lb.import_prototext(path, {"x": 1}, comm=comm, backend="reference")
        model.train_step({"x": [[1.5], [3.0]]})
        return model.layers["y"].parallel_strategy.zero_stage, *model.gather_weights()["y.embeddings"].ravel()

    assert lb.simulate(2, train) == [(3, 0, -0.5, 0, -0.5)] * 2


def test_replace_weights_copies_the_new_running_statistics(read):
    text = after_input(
        'objective_function { layer_term { layer: "a" } layer_term { layer: "b" } }',
        layer("a", "x", "batch_normalization {}"),
        layer("b", "a", "batch_normalization {}"),
        callbacks(REPLACE.replace("2", "1")),
    )
    model = read(text + SGD)
    model.train_step({"x": [[8.0], [12.0]]})
    assert model.weights["b.running_mean"] == model.weights["a.running_mean"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (linear(callbacks(DROPS), optimizer=""), "give that file too"),
        (linear(a=RMSPROP, optimizer=""), "others none"),
        (linear(callbacks(DROPS), a="optimizer { sgd { learn_rate: 2 } }"), "start from several"),
        (linear(callbacks(DROPS, 'step_learning_rate { weights: "wa" }')), "name the same weights"),
        (
            linear(callbacks("early_stopping { patience: 2 }", "tomorrows_idea {}")),
            "early_stopping.*\n.*tomorrows",
        ),
        (linear() + f"trainer {{ {callbacks(DROPS)} }}", "callback drop_fixed_learning_rate"),
    ],
)
def test_what_is_not_honoured_is_refused(read, text, message):
    with pytest.raises(NotImplementedError, match=message):
        read(text)
