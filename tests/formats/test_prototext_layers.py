"""Each of LBANN's layers and operators, against its definition written out in NumPy."""

import math

import numpy as np
import pytest

from lbref.formats.prototext.families.common import words
from tests.formats.lbann import OPERATOR, after_input, layer, reader

pytestmark = pytest.mark.filterwarnings("ignore:skipped")
read = reader({})
nan, inf = np.nan, np.inf


def model_of(read, body, inputs, *more, **keywords):
    """One layer "y" on inputs "x0", "x1" and so on, which each hold one sample."""
    batch = {f"x{i}": np.array(x, float)[None] for i, x in enumerate(inputs)}
    lines = [*[layer(name, "", "input {}") for name in batch], layer("y", " ".join(batch), body), *more]
    dims = {name: x.shape[1:] for name, x in batch.items()}
    return read(f"model {{ {' '.join(lines)} }}", dims, outputs=["y"], dtype="float64", **keywords), batch


def assert_gives(read, body, inputs, expected, *more):
    model, batch = model_of(read, body, inputs, *more)
    np.testing.assert_allclose(model.predict(batch)["y"][0], expected, atol=1e-12)
    assert (model.layers["y"].dims or (1,)) == (np.shape(expected) or (1,))


P, Q = np.array([0.1, 0.5, 0.5, 0.9]), np.array([0.7, 0.5, 0.2, 0.6])
erf = np.vectorize(math.erf)
OF_ONE = {
    **{x: getattr(np, x.lower()) for x in words("Abs Negative Sign Ceil Floor Reciprocal Square Sqrt")},
    **{x: getattr(np, x.lower()) for x in words("Exp Expm1 Log Log1p Cos Sin Tan Cosh Sinh Tanh")},
    **{x: getattr(np, f"arc{x[1:]}") for x in words("Acos Asin Atan Asinh Atanh")},
    "Rsqrt": lambda x: x**-0.5,
    "Erf": erf,
    "Gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "LogSigmoid": lambda x: -np.log1p(np.exp(-x)),
    "LogSoftmax": lambda x: x - np.log(np.exp(x).sum()),
    "Selu": lambda x: 1.0507009873554805 * x,
    "Softplus": lambda x: np.log1p(np.exp(x)),
    "Softsign": lambda x: x / (1 + x),
}
WITH_CONSTANTS = {
    **{"Add": np.add, "Subtract": np.subtract, "Max": np.maximum, "Min": np.minimum},
    **{"Equal": np.equal, "NotEqual": np.not_equal, "Less": np.less, "LessEqual": np.less_equal},
    **{"Greater": np.greater, "GreaterEqual": np.greater_equal},
}
TRUTHS = [0, 0, 2, -1, nan], [0, 3, 0, 1, 1]
SELECT = "value: 2 epsilon: 0.5"
#: An operator and its fields; its parents; its result.
OPERATORS = [
    *[(name, "", [P], f(P)) for name, f in OF_ONE.items()],
    *[(name, "", [P, Q], f(P, Q)) for name, f in WITH_CONSTANTS.items()],
    *[(f"{name}Constant", "constant: 0.5", [P], f(P, 0.5)) for name, f in WITH_CONSTANTS.items()],
    ("Acosh", "", [np.cosh(P)], P),
    ("ErfInv", "", [erf(P)], P),
    ("Round", "", [[-2.5, 0.5, 1.4]], [-3, 1, 1]),
    ("SafeReciprocal", "", [[0, 4]], [0, 0.25]),
    ("Clamp", "min: 0.2 max: 0.6", [P], [0.2, 0.5, 0.5, 0.6]),
    ("Scale", "constant: 3", [P], 3 * P),
    ("ConstantSubtract", "constant: 3", [P], 3 - P),
    ("Multiply", "", [P.reshape(2, 2), Q], (P * Q).reshape(2, 2)),
    ("Divide", "", [P, Q], P / Q),
    ("SafeDivide", "", [[1, 0, 6], [0, 0, 3]], [0, 0, 2]),
    ("Mod", "", [[-7, 7], [3, -3]], [-1, 1]),
    ("Pow", "", [P, Q], P**Q),
    ("SquaredDifference", "", [P, Q], (P - Q) ** 2),
    ("LogicalNot", "", TRUTHS[:1], [1, 1, 0, 0, 1]),
    ("LogicalAnd", "", TRUTHS, [0, 0, 0, 1, 0]),
    ("LogicalOr", "", TRUTHS, [0, 1, 1, 1, 1]),
    ("LogicalXor", "", TRUTHS, [0, 1, 1, 0, 1]),
    ("Select", SELECT, [[2.4, 2.5], [1, 2], [3, 4]], [1, 4]),
    ("Select", f"{SELECT} constant_if_true: true value_if_true: 9", [[2, 0], [3, 4]], [9, 4]),
    ("Select", f"{SELECT} constant_if_false: true", [[2, 0], [3, 4]], [3, 0]),
    ("BinaryCrossEntropy", "", [[0, 1, 0.25], [0, 1, 0.5]], [0, 0, -np.log(0.25 * 0.75) / 2]),
    ("SigmoidBinaryCrossEntropy", "", [[800, -800, 0], [-3, 7, 0.3]], [800, 800, np.log(2)]),
    ("BooleanAccuracy", "", [P, Q], [0, 1, 0, 1]),
    ("BooleanFalseNegative", "", [P, Q], [1, 0, 0, 0]),
    ("BooleanFalsePositive", "", [P, Q], [0, 0, 1, 0]),
]


@pytest.mark.parametrize(("name", "fields", "inputs", "expected"), OPERATORS, ids=[x[0] for x in OPERATORS])
def test_operator(read, name, fields, inputs, expected):
    assert_gives(read, OPERATOR.format(name, fields), inputs, expected)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


X = np.random.default_rng(0).normal(size=(3, 2, 4))
M = np.arange(6.0).reshape(2, 3)
NEIGHBOURS = np.array([(X[max(c - 1, 0) : c + 2] ** 2).sum(0) for c in range(3)])
LRN = "local_response_normalization { window_width: 3 lrn_alpha: 0.6 lrn_beta: 0.75 lrn_k: 2 }"
LAYERS = [
    ("reduction {}", [X], [X.sum()]),
    ('reduction { mode: "mean" }', [X], [X.mean()]),
    ('multidim_reduction { axes: [0, 2] mode: "mul" }', [X], X.prod((0, 2))),
    ("channelwise_mean {}", [X], X.mean((1, 2))),
    ("l1_norm {}", [X], [abs(X).sum()]),
    ("l2_norm2 {}", [X], [(X**2).sum()]),
    ("variance {}", [X], [X.var(ddof=1)]),
    ("covariance { biased: true }", [P, Q], [np.cov(P, Q, bias=True)[0, 1]]),
    ("mean_absolute_error {}", [P, Q], abs(P - Q).mean()),
    ("argmax {}", [[1, 3, 3]], [1]),
    ("argmin {}", [[1, 0, 0]], [1]),
    ("in_top_k { k: 2 }", [P.reshape(2, 2)], [[0, 1], [0, 1]]),
    ("top_k_categorical_accuracy { k: 2 }", [P, [0, 1, 0, 0]], 1),
    ("top_k_categorical_accuracy { k: 2 }", [P, [0, 0, 1, 0]], 0),
    ("one_hot { size: 3 }", [[1.7]], [0, 1, 0]),
    ("one_hot { size: 3 }", [[-0.5]], [0, 0, 0]),
    ("gather {}", [P, [3.9, -0.5, 4, 0, nan]], [0.9, 0, 0, 0.1, 0]),
    ("gather { axis { value: 1 } }", [M, [2, 2, -1]], [[2, 2, 0], [5, 5, 0]]),
    ("scatter { dims: 2 }", [P, [1, 1.5, -1, 0]], [0.9, 0.6]),
    ("scatter { dims: [3, 3] axis {} }", [M, [2, 2]], [[0, 0, 0], [0, 0, 0], [3, 5, 7]]),
    ("tessellate { dims: [3, 4] }", [M], np.tile(M, (2, 2))[:3, :4]),
    (
        'upsample { upsample_mode: "nearest" num_dims: 2 scale_factors_i: 2 }',
        [X],
        X.repeat(2, 1).repeat(2, 2),
    ),
    ("bilinear_resize { height: 1 width: 4 }", [[[[0, 4]]]], [[[0, 1, 3, 4]]]),
    ("crop { dims: [1, 2] }", [M, [0.9, 0.9]], [[4, 5]]),
    ("channelwise_softmax {}", [X], softmax(X, (1, 2))),
    ("channelwise_softmax { dim: -1 }", [X], softmax(X, (0, 1))),
    ("channelwise_softmax { dim: -1 single_dim_mode: true }", [X], softmax(X, 2)),
    ("channelwise_softmax {}", [M], softmax(M, 1)),
    ("layer_norm {}", [X], standardized(X, (0, 1, 2))),
    ("instance_norm {}", [X], standardized(X, (1, 2))),
    ("instance_norm {}", [M], standardized(M, 1)),
    ("instance_norm {}", [P], 0 * P),
    (LRN, [X], X / (2 + 0.6 * NEIGHBOURS) ** 0.75),
    (f'device_allocation: "GPU" {LRN}', [X], X / (2 + 0.2 * NEIGHBOURS) ** 0.75),
    ("mini_batch_size {}", [], [1]),
    ("mini_batch_index {}", [], [0]),
    ("batchwise_reduce_sum {}", [M], M),
    ("identity_zero {}", [M], M),
    ("gaussian { mean: 3 stdev: 1 neuron_dims: 2 training_only: true }", [], [3, 3]),
    ("uniform { neuron_dims: 2 training_only: true }", [], [0.5, 0.5]),
    ("bernoulli { prob: 1 neuron_dims: 2 }", [], [0, 0]),
    ("selu_dropout { keep_prob: 0.5 }", [M], M),
    ("categorical_random {}", [Q], [1, 0, 0, 0]),
    ("discrete_random { values: [4, 5, 6, 7] dims: 2 }", [P], [7, 7]),
]


@pytest.mark.parametrize(("body", "inputs", "expected"), LAYERS, ids=[x[0].split()[0] for x in LAYERS])
def test_layer_in_inference(read, body, inputs, expected):
    assert_gives(read, body, inputs, expected)


def in_training(read, body, x):
    model = read(after_input(layer("y", "x", body)), {"x": x.shape[1:]}, dtype="float64")
    return model.forward({"x": x}).outputs["y"]


def test_random_layers_in_training(read, rng):
    x, p = rng.normal(size=(4000, 8)), np.tile([0.1, 0, 0.6, 0.3], (4000, 1))
    y = in_training(read, "selu_dropout { keep_prob: 0.75 }", x)
    assert [y.mean(), y.std(), np.unique(y, return_counts=True)[1].max() / y.size] == pytest.approx(
        [0, 1, 0.25], abs=0.02
    )
    np.testing.assert_allclose(in_training(read, "categorical_random {}", p).mean(0), p[0], atol=0.03)
    values = in_training(read, "discrete_random { values: [1, 2, 3, 4] dims: 3 }", p)
    np.testing.assert_allclose([(values == i).mean() for i in (1, 2, 3, 4)], p[0], atol=0.02)


def test_a_frozen_switch_is_off(read):
    assert not in_training(read, "freeze: true identity_zero {}", M).any()


def test_entrywise_batch_norm_uses_the_unbiased_variance(read, rng):
    x = rng.normal(size=(5, 2, 3))
    y = in_training(read, "entrywise_batch_normalization { decay: 0.9 epsilon: 0.5 }", x)
    np.testing.assert_allclose(y, (x - x.mean(0)) / np.sqrt(x.var(0, ddof=1) + 0.5))


def test_unpooling_and_row_norms_find_their_partners(read):
    pool = 'pooling { pool_mode: "max" num_dims: 1 pool_dims_i: 2 pool_strides_i: 2 }'
    text = after_input(
        'weights { name: "w" initializer { value_initializer { values: [3, 0, 4, 0] } } }',
        layer("norms", "", 'weights: "w" rowwise_weights_norms {}'),
        layer("pool", "x", pool),
        layer("back", "pool", 'hint_layer: "pool" unpooling { num_dims: 1 }'),
        layer("dense", "pool", 'weights: "w" fully_connected { num_neurons: 2 }'),
    )
    results = read(text, {"x": (1, 4)}).predict([[[1, 2, 5, 3]]])
    assert (results["back"].tolist(), results["norms"].tolist()) == ([[[0, 2, 5, 0]]], [[5, 0]])


def test_a_comparison_can_be_a_hint(read):
    text = after_input(
        layer("mask", "x", OPERATOR.format("LessConstant", "constant: 2")),
        layer("tiled", "x", 'hint_layer: "mask" tessellate {}'),
        layer("y", "tiled", 'hint_layer: "mask" reshape {}'),
    )
    assert read(text, {"x": (3,)}).predict([[1, 2, 3]])["y"].tolist() == [[1, 2, 3]]


def test_an_embedding_floors_computed_indices_and_gives_zeros_for_the_rest(read):
    text = after_input(
        'weights { name: "e" initializer { value_initializer { values: [1, 2, 3] } } }',
        layer("half", "x", OPERATOR.format("Scale", "constant: 0.5")),
        layer("y", "half", 'weights: "e" embedding { num_embeddings: 3 embedding_dim: 1 }'),
    )
    assert read(text, {"x": (4,)}).predict([[5, -1, 6, 1]])["y"].ravel().tolist() == [3, 0, 0, 1]


@pytest.mark.parametrize("softmax_in_sight", [True, False])
def test_a_language_model_s_loss_skips_padding_and_keeps_its_divisor(read, rng, softmax_in_sight):
    hide = "identity {}" if softmax_in_sight else OPERATOR.format("Abs", "")
    padding = "epsilon: 1e-5 constant_if_true: true value_if_true: 6"
    text = after_input(
        'objective_function { layer_term { layer: "loss" } }',
        layer("tokens", "", "input {}"),
        layer("p", "x", "channelwise_softmax {}"),
        layer("turned", "p", "permute { axes: [1, 0] }"),
        layer("cut", "turned", "slice { axis: 1 slice_points: [0, 3] }"),
        layer("shifted", "cut", hide),
        layer("copy", "tokens", "identity {}"),
        layer("labels", "tokens copy", OPERATOR.format("Select", padding)),
        layer("loss", "shifted labels", "cross_entropy { use_labels: true }"),
    )
    model, x = read(text, {"x": (4, 5), "tokens": (1, 3)}, dtype="float64"), rng.normal(size=(1, 4, 5))
    x[0, 0, 1] = 2000 * softmax_in_sight  # the label's probability underflows
    surprise = np.logaddexp.reduce(x[0], axis=1, keepdims=True) - x[0]
    loss = model.forward({"x": x, "tokens": [[[4, 0, 2]]]}).loss
    assert loss == pytest.approx(surprise[0, 4] + surprise[2, 2])


def test_a_tied_autoencoder_trains_one_matrix(read):
    text = after_input(
        'objective_function { layer_term { layer: "loss" } }',
        'weights { name: "w" initializer { value_initializer { values: [1, 2, 3, 4, 5, 6] } } }',
        layer("code", "x", 'weights: "w" fully_connected { num_neurons: 2 }'),
        layer("y", "code", 'weights: "w" hint_layer: "x" fully_connected { transpose: true has_bias: true }'),
        layer("loss", "x y", "mean_squared_error {}"),
    )
    model, x, w = read(text, {"x": (3,)}), np.array([1.0, 0, -2]), np.array([[1, 3, 5], [2, 4, 6]])
    assert model.predict(x[None])["y"].tolist() == [list(w.T @ w @ x)]
    dy = 2 / 3 * (w.T @ w @ x - x)
    matrix, bias = model.forward(x[None]).backward().weights.values()
    np.testing.assert_allclose(matrix, np.outer(w @ x, dy) + np.outer(w @ dy, x), rtol=1e-6)
    np.testing.assert_allclose(bias, dy, rtol=1e-6)


def test_terms_and_metrics_add_up_their_entries_and_an_idle_input_needs_no_dims(read):
    text = after_input(
        'objective_function { layer_term { layer: "y" } } metric { layer_metric { layer: "x" } }',
        layer("y", "x", OPERATOR.format("Square", "")),
        layer("labels", "", "input {}"),
        layer("unused", "labels", "dummy {}"),
    )
    model = read(text, {"x": (1, 2)})
    assert model.evaluate([[[1, 2]], [[3, 4]]], metrics=model.metrics) == {"loss": 15, "x": 5}


def test_operators_do_not_broadcast(read):
    with pytest.raises(ValueError, match=r"one size, got dims \(2, 3\) and \(3,\)"):
        model_of(read, OPERATOR.format("Add", ""), [M, M[0]])
