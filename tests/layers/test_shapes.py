"""The layers that reduce, index, pad and resize: against PyTorch and NumPy, and under splits."""

import itertools

import numpy as np
import pytest

import lbref as lb
from lbref import ParallelStrategy as Strategy
from lbref.parallel import Layout, Redistribute, distribute
from tests.formats.samples import SAMPLES, batch_for
from tests.parallel.test_distribute import EXACT, assert_serial


def output(layer, keywords=EXACT, **arrays):
    (y,) = lb.Model(layer, **keywords).predict(arrays).values()
    return y


def integers(*dims, name="i"):
    return lb.Input(dims, dtype="int64", name=name)


def assert_like_torch(torch, ours, theirs, x, free=0):
    """Outputs and gradients. The last ``free`` dims of the input are left free."""
    dims = (*x.shape[1 : x.ndim - free], *[None] * free)
    run = lb.Model(lb.Identity(ours(lb.Input(dims, name="x")), name="y"), **EXACT).forward({"x": x})
    y = theirs(leaf := torch.tensor(x, requires_grad=True))
    y.backward(dy := torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0)))
    np.testing.assert_allclose(run.outputs["y"], y.detach().numpy(), 1e-12, 1e-12, strict=True)
    np.testing.assert_allclose(run.backward({"y": dy.numpy()}).inputs["x"], leaf.grad, 1e-12, 1e-12)


@pytest.mark.parametrize("mode, name", [("sum", "sum"), ("mean", "mean"), ("max", "amax"), ("min", "amin")])
def test_reductions_share_a_gradient_between_ties(torch, rng, mode, name):
    x = rng.integers(3, size=(2, 3, 4, 5)).astype(float)
    for axes, keepdims in itertools.product([(0,), (0, 2), (0, 1, 2)], (False, True)):
        dims = [axis + 1 for axis in axes]
        assert_like_torch(
            torch,
            lambda h: lb.Reduction(h, mode, axes, keepdims),  # noqa: B023
            lambda t: getattr(t, name)(dims, keepdims),  # noqa: B023
            x,
            free=2,
        )


def test_products_with_zeros_and_running_sums(torch, rng):
    x = rng.integers(-1, 4, size=(6, 4, 3)).astype(float)
    assert_like_torch(torch, lambda h: lb.Reduction(h, "product", 0), lambda t: t.prod(1), x)
    assert_like_torch(torch, lb.CumulativeSum, lambda t: t.cumsum(1), x, free=2)
    assert_like_torch(
        torch, lambda h: lb.CumulativeSum(h, 1, True, True), lambda t: t.sum(2, True) - t.cumsum(2), x
    )


@pytest.mark.parametrize(
    "ours, theirs", [("constant",) * 2, ("reflect",) * 2, ("edge", "replicate"), ("wrap", "circular")]
)
def test_padding(torch, rng, ours, theirs):
    value = {"value": 1.5} if ours == "constant" else {}
    assert_like_torch(
        torch,
        lambda h: lb.Pad(h, [(2, 0), (-1, 3)], ours, **value),
        lambda t: torch.nn.functional.pad(t, (-1, 3, 2, 0), theirs, **value),
        rng.normal(size=(2, 3, 4, 6)),
        free=2,
    )


@pytest.mark.parametrize(
    "mode, rank",
    [
        ("nearest", 1),
        ("nearest", 3),
        ("linear", 1),
        ("bilinear", 2),
        ("trilinear", 3),
        ("bicubic", 2),
        ("area", 2),
    ],
)
def test_resizing(torch, rng, mode, rank):
    x = rng.normal(size=(2, 2, *(5, 4, 7)[:rank]))
    targets = [
        {"size": (8, 3, 1)[:rank]},
        {"size": 2},
        {"scale_factor": 3},
        {"scale_factor": (1.5, 0.5, 2.25)[:rank]},
    ]
    for target, corners in itertools.product(
        targets, [{}] + [{"align_corners": True}] * (mode not in ("nearest", "area"))
    ):
        settings = {"mode": mode, **target, **corners}
        assert_like_torch(
            torch,
            lambda h: lb.Resize(h, **settings),  # noqa: B023
            lambda t: torch.nn.functional.interpolate(t, **settings),  # noqa: B023
            x,
        )


def test_unpooling(torch, rng):
    def theirs(t):
        y, where = torch.nn.functional.max_pool2d(t, (2, 3), padding=(1, 0), return_indices=True)
        return torch.nn.functional.max_unpool2d(
            y.tanh(), where, (2, 3), padding=(1, 0), output_size=t.shape[2:]
        )

    def ours(h):
        return lb.Unpooling(lb.Tanh(lb.Pooling(h, "max", (2, 3), padding=(1, 0))), h, (2, 3), padding=(1, 0))

    assert_like_torch(torch, ours, theirs, rng.normal(size=(2, 3, 6, 7)) - 2)


S = np.s_
INDICES = [
    S[:, -1],
    S[..., ::2],
    S[:, None],
    S[:, 1:3, 0],
    S[:],
    S[...],
    S[:, ::-1, None, -2],
    S[..., None, 3:0:-2],
    S[:, 0, 0, 0],
]


@pytest.mark.parametrize(
    "index", [*INDICES, S[:, :99, -99:], S[..., 99::-1], S[..., :, :, :, np.int64(1)]], ids=str
)
def test_a_subscript_is_the_arrays(rng, index):
    x = rng.normal(size=(2, 4, 3, 5))
    for dims in [(4, 3, 5), *[(None, None, None)] * (index in INDICES)]:
        np.testing.assert_array_equal(output(lb.Input(dims, name="x")[index], x=x), x[index], strict=True)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda h: h[0], "the first index is the batch's"),
        (lambda h: h[None], "the first index is the batch's"),
        (lambda h: h[..., 0, 0, 0], "the first index is the batch's"),
        (lambda h: h[:, 0, 0, 0], "3 axes with the batch, but got 4"),
        (lambda h: h[:, 4], "index 4 is out of range for a dim of 4"),
        (lambda h: h[:, 2:2], "takes none of 4 entries"),
        (lambda h: h[:, [0, 1]], "lb.Take picks by a list"),
        (lambda h: h[:, h], "lb.Gather by a layer"),
        (lambda h: h[:, 0.5:], "an index is made of integers"),
        (lambda h: h[..., ...], "only one"),
        (list, "not iterable"),
        (lambda h: lb.Pad(h, [1, 1, 1], name="p"), "p: padding=.* too many entries"),
        (lambda h: lb.Pad(h, 1, "circular"), "mode must be one of"),
        (lambda h: lb.Resize(h), "give one of size, scale_factor and like"),
        (lambda h: lb.Upsample(h, 0.1), "cannot resize 6 entries to 0"),
        (lambda h: lb.Take(h, [4]), "indices must be between -4 and 3, got 4"),
        (lambda h: lb.Crop(h, 7), r"cannot crop \(7,\) from dims \(4, 6\)"),
        (lambda h: lb.Reshape(h, (None, None)), "more free axes than"),
        (lambda h: lb.Tessellate(h, 5), "fewer than"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(lb.Input((4, 6)))


def test_free_dims_come_from_the_parent_or_from_another_layer(rng):
    x, image = rng.normal(size=(2, 3, 4, 5)), lb.Input((3, None, None), name="x")
    small = lb.Pooling(image, "average", 2)
    layers = [
        lb.Reshape(image, (1, 3, None, None)),
        lb.Reshape(lb.Reshape(image, (3, -1)), like=image),
        lb.Tessellate(lb.Reduction(image, "max", (1, 2), True), like=image),
        lb.Resize(small, like=image),
        lb.Crop(image, like=small),
        lb.Positions(image, -1, start=2),
    ]
    assert [layer.dims for layer in layers] == [(1, 3, None, None), *[image.dims] * 4, (None,)]
    got = [output(layer, x=x) for layer in layers]
    np.testing.assert_array_equal(got[0], x[:, None])
    np.testing.assert_array_equal(got[1], x)
    np.testing.assert_array_equal(got[2], x.max((2, 3), keepdims=True) + 0 * x)
    np.testing.assert_array_equal(got[3], output(small, x=x)[:, :, [0, 0, 1, 1]][..., [0, 0, 0, 1, 1]])
    np.testing.assert_array_equal(got[4], x[:, :, 1:3, 1:3])
    assert got[5].tolist() == [[2, 3, 4, 5, 6]] * 2


def test_indices(rng):
    x, h = rng.normal(size=(2, 3, 4)), lb.Input((3, 4), name="x")
    i = rng.integers(-4, 4, size=(2, 3, 2))
    np.testing.assert_array_equal(
        output(lb.Gather(h, integers(3, 2), 1), x=x, i=i), [a.take(b, 1) for a, b in zip(x, i)]
    )
    np.testing.assert_array_equal(
        output(lb.Gather(h, integers(3, 2), 1, True), x=x, i=i), np.take_along_axis(x, i, 2)
    )
    np.testing.assert_array_equal(output(lb.OneHot(integers(3, 2), 4), i=i), np.eye(4)[i])
    np.testing.assert_array_equal(output(lb.Take(h, [[0], [-1]], 1), x=x), x.take([[0], [-1]], 2))
    np.testing.assert_array_equal(
        output(lb.Tessellate(h, repeats=(2, 1, 3)), x=x), np.tile(x[:, None], (2, 1, 3))
    )
    np.testing.assert_array_equal(output(lb.TopK(h, 3, -1, largest=False), x=x), x.argsort()[..., :3])
    np.testing.assert_array_equal(output(lb.Argmin(h, None), x=x), x.reshape(2, -1).argmin(1))
    np.testing.assert_array_equal(output(lb.InTopK(h, 2), x=x), x > x.min(1, keepdims=True))
    with pytest.raises(ValueError, match="pick: indices must be between -3 and 2, got 3"):
        output(lb.Gather(h, integers(), name="pick"), x=x, i=[0, 3])


def test_lbanns_indices_are_real_and_may_stand_for_no_entry():
    x, at = lb.Input(4, name="x"), lb.Input(4, name="at")
    arrays = {"x": [[1.0, 2.0, 4.0, 8.0]], "at": [[1.9, -0.5, 1.0, 4.0]]}
    assert output(lb.Gather(x, at, outside="zero"), **arrays).tolist() == [[2, 0, 2, 0]]
    assert output(lb.Scatter(x, at, 3, outside="zero"), **arrays).tolist() == [[0, 5, 0]]
    crop = lb.Crop(x, 2, lb.Input(1, name="at"))
    assert output(crop, x=arrays["x"] * 3, at=[[0.3], [0.4], [1.0]]).tolist() == [[1, 2], [2, 4], [4, 8]]


@pytest.mark.parametrize("mode", ["sum", "max", "min", "product"])
def test_what_is_not_finite_reaches_only_the_results_that_read_it(backend, mode):
    x, h = np.arange(2 * 19 * 6.0).reshape(2, 19, 6) % 3, lb.Input((19, 6), name="x")
    x[0, 3, 0], x[0, 7, 0], x[1, 18, 5] = np.nan, np.nan, np.inf
    layers = [lb.Reduction(h, mode, 0), lb.Reduction(h, mode, 1)]
    layers += [lb.Upsample(h, 2, "linear"), lb.Pad(h, 2), lb.TopK(h, 4)] * (mode == "sum")
    for layer in layers:
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(output(layer, {"backend": backend}, x=x), output(layer, x=x), 1e-6)


def test_sums_over_the_batch_span_all_ranks(rng):
    x, h = rng.normal(size=(5, 3)), lb.Input(3, name="x")
    y = lb.BatchwiseReduceSum(h) / lb.MiniBatchSize() + lb.MiniBatchIndex()
    np.testing.assert_allclose(output(y, x=x), x.mean(0) + np.arange(5)[:, None])
    for size in 2, 7:
        assert_serial(size, y, x)


MESHES = [
    (3, None),
    (6, Strategy(height_groups=2, width_groups=3)),
    (4, Strategy(channel_groups=2, width_groups=2)),
]


@pytest.mark.parametrize("size, strategy", MESHES)
@pytest.mark.parametrize(
    "sample", ["reductions", "picks", "crops", "pads", "tiles", "resizes", "unpooling", "subscripts"]
)
def test_any_split_gives_the_same(sample, size, strategy):
    outputs = SAMPLES[sample]()
    assert_serial(size, outputs, batch_for(lb.Model(outputs, **EXACT)), strategy)


@pytest.mark.parametrize("size, strategy", MESHES)
def test_reshapes_split(size, strategy, rng):
    h = lb.Tanh(lb.Input((6, 4, 10)))
    shapes = [(-1,), (6, -1), (2, 3, 40), (24, 1, 5, -1), (4, 6, 10), (6, 2, 2, 2, 5), (-1, 20)]
    assert_serial(
        size, [lb.Tanh(lb.Reshape(h, dims)) for dims in shapes], rng.normal(size=(2, 6, 4, 10)), strategy
    )


@pytest.mark.parametrize(
    "make, rows",
    [
        (lb.Upsample, 0),
        (lambda h: lb.Upsample(h, 2, "bilinear"), 1),
        (lambda h: lb.Pad(h, 1, "reflect"), 1),
        (lambda h: lb.Reduction(h, "mean", (1, 2), True), 1),
    ],
)
def test_a_spatial_split_sends_only_halos(make, rows):
    model = lb.Model(make(lb.Tanh(lb.Input((3, 64, 10)))), **EXACT)
    graph = distribute(
        model.schedule(np.zeros((1, 3, 64, 10))).lowered,
        Layout(model.network, 4, Strategy(height_groups=4)),
        1,
    )
    assert max(y.shape[2] for node in graph.nodes for y in node.outputs) <= 32
    fetched = [node for node in graph.nodes if isinstance(node.op, Redistribute) and node.op.messages()]
    assert all(node.outputs[0].shape[2] <= 16 + 2 * rows for node in fetched) and (rows or not fetched)
