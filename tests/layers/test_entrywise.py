"""Entrywise layers, as users write them."""

import pickle

import numpy as np
import pytest

import lbref as lb

EXPRESSIONS = [
    *["h + g", "h - 1", "1 - h", "2 * h", "h * g", "1 / h", "h / g", "-h", "h ** 2", "2 ** h", "abs(h)"],
    *["h // 0.3", "h % g", "h > 0", "0.5 >= h", "h < g", "(h > 0) & (g <= 0)", "~(h > 0) | (g > 0)"],
    *[
        "np.float32(2) * h",
        "np.arange(3) - h",
        "h / np.array([[1.0], [4.0]])",
        "np.array(3) + h",
        "sum([h, h])",
    ],
]


def predict(layer, data, **options):
    (y,) = lb.Model(layer, **{"backend": "reference", **options}).predict(data).values()
    return y


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_operators_mean_what_they_do_in_numpy(expression, rng):
    h, g = rng.standard_normal((4, 2, 3)), rng.standard_normal((4, 3))
    layer = eval(expression, {"np": np, "h": lb.Input((2, 3), name="h"), "g": lb.Input(3, name="g")})
    data = {"h": h, "g": g} if "g" in expression.replace("arange", "") else h
    expected = eval(expression, {"np": np, "h": h, "g": g[:, None]})
    np.testing.assert_allclose(
        predict(pickle.loads(pickle.dumps(layer)), data, dtype="float64"), expected, 1e-14
    )


def test_layers_are_equal_only_to_themselves():
    a, b = lb.Input(3), lb.Input(3)
    assert a != b and len({a, b, a}) == 2


def test_a_number_takes_no_tensor():
    h = lb.Input((None, 3))
    layer = lb.Select(h > 0, 1 - h, -np.inf) * 2 + lb.Constant(1, 3)
    nodes = lb.Model(layer, backend="reference").schedule(np.ones((2, 5, 3))).lowered.nodes
    assert [type(node.op).__name__ for node in nodes] == ["Composite"] * 3 + ["Scale", "Composite"]


def test_a_constant_may_give_the_output_its_dims():
    y = predict(lb.Input(3) * lb.Constant(2, (2, 1)), np.ones((1, 3)))
    assert y.tolist() == [[[2] * 3] * 2]


def test_an_array_is_not_trained_and_is_not_shared():
    gains = np.array([1.0, 2.0])
    h = lb.FullyConnected(lb.Input(2, name="x"), 2, name="f") * gains
    gains[:] = 0
    model = lb.Model(h, loss=lb.Reduction(h), backend="reference")
    model.train_step({"x": np.ones((3, 2))}, lb.SGD(0.1))
    assert model.weights["weights_layer1.values"].tolist() == [1, 2]


def test_integer_arithmetic_is_exact_and_feeds_an_index():
    ids = lb.Input(2, dtype="int64")
    assert predict(ids * 3 - 1, [[2**60 + 1, 0]]).tolist() == [[3 * 2**60 + 2, -1]]
    table = lb.Embedding((ids + 1) % 3, 3, 1, weights={"embeddings": np.arange(3.0)[:, None]})
    assert predict(table, [[1, 2]]).tolist() == [[[2], [0]]]
    with pytest.raises(ValueError, match="between 0 and 2, got 3"):
        predict(lb.Embedding(ids + 1, 3, 1), [[1, 2]])
    chosen = lb.Select(lb.Input(2) > 0, -100, 2**60 + 1)
    assert predict(chosen, [[0.5, -0.5]]).tolist() == [[-100, 2**60 + 1]]
    assert not any(
        layer.integer for layer in (ids / 2, ids + 1.0, ids * 0.5, lb.Exp(ids), lb.Clamp(ids, 0.5))
    )


def test_an_integer_mask_becomes_real():
    y = predict((1 - lb.Input(2, dtype="int64")) * -1e9, [[1, 0]])
    assert y.tolist() == [[0, -1e9]] and y.dtype == np.float32


def test_cast():
    x, data = lb.Input(3), [[-1.7, 0.0, 0.2]]
    assert predict(lb.Cast(x, "int32"), data).tolist() == [[-1, 0, 0]]
    assert predict(lb.Cast(x, bool), data).tolist() == [[1, 0, 1]]
    assert predict(lb.Cast(lb.Cast(x, int), "float64"), data).dtype == np.float32


def test_select_takes_nothing_from_the_other_side():
    a, b = lb.Input(2, name="a"), lb.Input(2, name="b")
    y = lb.Select(a > 0, a, b)
    run = lb.Model(y, loss=lb.Reduction(y), backend="reference").forward(
        {"a": [[2, np.nan]], "b": [[np.inf, 3]]}
    )
    assert run.loss == 5 and [dx.tolist() for dx in run.backward().inputs.values()] == [[[1, 0]], [[0, 1]]]


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda h: h + lb.Input(4), r"Add: dims \(None, 3\) and \(4,\) do not broadcast"),
        (lambda h: lb.Divide(h, np.ones((2, 3)), name="d"), r"d: dims \(None, 3\) and \(2, 3\) do not"),
        (lambda h: h * [1, 2, 3], "Multiply: a parent must be a layer, got list"),
        (lambda h: h - None, "Subtract: each parent must be a layer or a number"),
        (lambda h: h + 1j, "Add: a parent must be a layer, got complex"),
        (lambda h: h + 2**70, "Add: .*int64"),
        (lambda h: lb.Clamp(h), "Clamp: give min, max or both"),
        (lambda h: lb.Cast(h, "complex64"), "Cast: to must be a floating-point or integer type"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(lb.Input((None, 3)))
