"""A mean is taken before a 1 x 1 convolution wherever that gives the same result."""

import pytest

import lbref as lb
from tests.schedule.test_views import assert_like_reference, labels


def transition(convolution, pooling, also=None):
    h = lb.Relu(lb.BatchNormalization(lb.Convolution(lb.Input((3, 7, 6), name="x"), 6, 1), name="norm"))
    h = lb.Convolution(h, 4, **{"kernel_size": 1} | convolution, weights={"bias": 0.5}, name="conv")
    y = lb.FullyConnected(lb.Pooling(h, **{"mode": "average", "kernel_size": 2} | pooling, name="pool"), 3)
    return y + also(h, 3) if also else y


def pools_first(model, batch, training):
    order = [task.layers[0] for task in model.schedule(batch, training).tasks]
    return order.index("pool") < order.index("conv")


@pytest.mark.parametrize(
    ("convolution", "pooling", "first"),
    [
        ({}, {}, True),
        ({"groups": 2}, {"kernel_size": 3, "stride": 2, "ceil_mode": True}, True),
        ({}, {"mode": "average_no_pad", "kernel_size": (7, 6)}, True),
        ({}, {"mode": "max"}, False),
        ({}, {"padding": 1}, False),
        ({"kernel_size": 2}, {}, False),
        ({"stride": 2}, {}, False),
        ({"padding": 1}, {}, False),
    ],
)
def test_only_what_commutes_changes_places(rng, convolution, pooling, first):
    batch = rng.normal(size=(4, 3, 7, 6))
    model = assert_like_reference(transition(convolution, pooling), batch, backend="numba")
    assert pools_first(model, batch, True) == pools_first(model, batch, False) == first
    assert labels(model, batch, True, "norm")[0][-1].endswith("+relu")


def test_a_convolution_that_is_read_twice_stays(rng):
    batch = rng.normal(size=(4, 3, 7, 6))
    model = assert_like_reference(transition({}, {}, lb.FullyConnected), batch, backend="numba")
    assert not pools_first(model, batch, True)


def test_it_holds_with_recomputation(rng):
    batch = rng.normal(size=(4, 3, 7, 6))
    model = assert_like_reference(transition({}, {}), batch, backend="numba", recompute=True)
    assert pools_first(model, batch, True)
