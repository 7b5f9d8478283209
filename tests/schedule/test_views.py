"""Slices, transposes, reshapes and concatenations as views: the same results, and no copies."""

import numpy as np
import pytest

import lbref as lb
from lbref import ops
from lbref.backend import Spec, View


def dense_block(nested=False):
    h = lb.Convolution(lb.Input((3, 6, 5), name="x"), 20, 1)
    features = [h]
    for i in range(3):
        normalized = lb.Relu(lb.BatchNormalization(h, name=f"norm{i}"))
        features.append(lb.Convolution(normalized, 4, 3, padding=1))
        h = lb.Concatenation([h, features[-1]] if nested else features, name=f"join{i}")
    return lb.FullyConnected(lb.BatchNormalization(h, name="norm3"), 3)


def trained(scores, batch, **keywords):
    """The scores, and the weights after some steps."""
    model = lb.Model(scores, loss=lb.Reduction(lb.Tanh(scores), "mean"), **keywords)
    for _ in range(2):
        model.train_step(batch, lb.SGD(0.1))
    return model, model.predict(batch) | dict(model.weights)


def assert_like_reference(scores, batch, **keywords):
    (model, got), (_, expected) = (
        trained(scores, batch, **keywords),
        trained(scores, batch, backend="reference"),
    )
    for key, values in expected.items():
        np.testing.assert_allclose(got[key], values, 1e-4, 1e-5, err_msg=key)
    return model


def labels(model, batch, training, *layers):
    return [
        [t.kernel.name for t in model.schedule(batch, training).tasks if name in t.layers] for name in layers
    ]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_dense_block_copies_each_feature_once(rng, nested, training):
    batch = rng.normal(size=(4, 3, 6, 5))
    model = assert_like_reference(dense_block(nested), batch, backend="numba")
    assert labels(model, batch, training, "join0", "join1", "join2") == [
        ["copy", "copy", "view"],
        *[["copy", "view"]] * 2,
    ]
    tasks = model.schedule(batch, training).tasks
    assert all(task.input_views[0] for task in tasks if task.layers[:1] == ("norm2",) and task.saved)
    assert [task.node.inputs[0].shape[1] for task in tasks if task.node.op == ops.Moments()] == [
        20,
        4,
        4,
        4,
    ] * training
    assert "numba:view" in str(model.describe(batch))


@pytest.mark.parametrize("keywords", [{"recompute": True}, {"reuse_memory": False}, {}])
def test_a_dense_block_with_other_options(rng, fast, keywords):
    assert_like_reference(dense_block(), rng.normal(size=(4, 3, 6, 5)), backend=fast, **keywords)


def test_branches_write_straight_into_their_concatenation(rng):
    x = lb.Input((3, 6, 5), name="x")
    joined = lb.Concatenation(
        [lb.Relu(lb.BatchNormalization(lb.Convolution(x, n, 1))) for n in (5, 18)], name="join"
    )
    model = assert_like_reference(
        lb.Convolution(joined, 2, 3), batch := rng.normal(size=(4, 3, 6, 5)), backend="numba"
    )
    assert labels(model, batch, True, "join") == [["view"]]


def test_heads_are_split_without_a_copy(rng):
    packed = lb.ChannelwiseFullyConnected(lb.Input((5, 8), name="x"), 24)
    q, k, v = (lb.Transpose(lb.Reshape(packed, (5, 3, 2, 4)), (1, 2, 0, 3))[:, i] for i in range(3))
    scores = lb.Softmax(q @ lb.Transpose(k, (0, 2, 1)), -1) @ v
    model = assert_like_reference(scores, batch := rng.normal(size=(3, 5, 8)), backend="numba")
    assert {"copy", "reorder"}.isdisjoint(task.kernel.name for task in model.schedule(batch, False).tasks)


def moved(rng, pool):
    """One of some layers after a random op."""
    h = pool[rng.integers(len(pool))]
    axis, dims = int(rng.integers(len(h.dims))), h.dims
    alike = [
        g
        for g in pool
        if len(g.dims) == len(dims) and np.array_equal(*[np.delete(d, axis) for d in (g.dims, dims)])
    ]
    start = int(rng.integers(dims[axis]))
    choices = [
        lambda: lb.Slice(h, axis, start, int(rng.integers(start, dims[axis])) + 1),
        lambda: lb.Transpose(h, rng.permutation(len(dims)).tolist()),
        lambda: lb.Reshape(h, [*dims[:axis], -1]),
        lambda: lb.Reshape(
            h, [*dims[:axis], 2 - dims[axis] % 2, -1, *dims[axis + 1 :]][:4] if len(dims) < 4 else dims
        ),
        *[lambda: lb.Concatenation([alike[i] for i in rng.permutation(len(alike))[:3]], axis=axis)] * 2,
        lambda: lb.Concatenation(h, lb.Tanh(h), axis=axis),
        lambda: lb.BatchNormalization(h, epsilon=1.0),
        lambda: lb.Sum(h, lb.Identity(h), lb.StopGradient(h)),
        lambda: lb.Tanh(h),
    ]
    return choices[rng.integers(len(choices))]()


@pytest.mark.parametrize("seed", range(30))
def test_any_tangle_of_views_trains_as_the_reference_does(seed):
    rng, x = np.random.default_rng(seed), lb.Input((4, 4, 16), name="x")
    pool = [x, lb.Convolution(x, 4, 1), lb.EntrywiseScaleBias(x)]
    for _ in range(14):
        pool.append(moved(rng, pool[-4:]))
    scores = lb.Sum([lb.FullyConnected(h, 2, has_bias=False) * 0.1 for h in pool[-1::-3]])
    assert_like_reference(scores, rng.normal(size=(1 + seed % 2 * 2, 4, 4, 16)) + 1, backend="numba")


def test_a_view_has_the_strides_that_numpy_gives():
    base = Spec((2, 6, 4, 5), "float32").channels_last()
    memory = np.arange(base.size, dtype="float32").view(np.uint8)
    view = View.of(base).sliced(np.s_[:, 2:6]).reshaped(ops.Reshape((2, 2, 20))).transposed((0, 3, 1, 2))
    array = view.on(memory)
    assert np.shares_memory(array, memory) and array.flat[0] == view.offset == 2
    assert array.strides == tuple(4 * stride for stride in view.strides)
    assert View.of(base).reshaped(ops.Reshape((24, 5))) is None
