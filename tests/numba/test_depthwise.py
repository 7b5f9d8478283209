"""The sliding depthwise passes, and bands of them, against the reference."""

from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import lbref as lb

pytest.importorskip("numba")
from lbref_numba.gemm.macrokernel import NO_EPILOGUE
from lbref_numba.ops.convolution import bands, choice
from tests.numba.passes import (
    ROLES,
    WHOLE_EPILOGUE,
    assert_right,
    draw,
    exact,
    geometry,
    random_geometry,
    run,
)


def first_choices(shape, epilogue=NO_EPILOGUE):
    names = set()
    for role in ROLES:
        own = NO_EPILOGUE if role == "gradient" else epilogue
        plan = next(choice._candidates(shape, role, own, True, False))
        names.update(assert_right(shape, role, own, plans=[plan]))
    return names


@pytest.mark.parametrize("seed", range(10))
def test_random_geometries(seed):
    rng = np.random.default_rng(seed)
    channels = int(rng.choice([1, 5, 16, 35]))
    shape = replace(random_geometry(rng), channels=channels, filters=channels, groups=channels)
    with threadpool_limits(1 + seed % 3):
        assert first_choices(shape, WHOLE_EPILOGUE if seed % 2 else NO_EPILOGUE) == {"depthwise"}


@pytest.mark.parametrize(
    ("x", "kernel", "stride"),
    [((3, 24, 9, 67), 3, 1), ((2, 16, 6, 131), 5, 2), ((1, 200, 7, 7), 7, 1)],
    ids=["tiles alike in the middle", "the same with a stride", "threads share the channels"],
)
def test_long_lines_and_few_lines(x, kernel, stride):
    with threadpool_limits(3):
        shape = geometry(x, x[1], kernel, stride, kernel // 2, groups=x[1])
        assert first_choices(shape, WHOLE_EPILOGUE) == {"depthwise"}


def test_a_long_kernel_is_multiplied_as_a_matrix():
    shape = geometry((2, 20, 50), 20, 31, padding=15, groups=20)
    assert first_choices(shape) == {"implicit gemm across groups"}


@pytest.mark.parametrize("role", ROLES)
def test_a_nan_that_meets_only_padding_is_not_lost(role):
    shape = geometry((1, 3, 4, 5), 3, 3, padding=1, groups=3)
    a, b, *_ = draw(shape, role)
    b[0, 0, 0, 0] = np.nan  # a corner of the kernel, or of dy
    got = run(next(choice._candidates(shape, role, NO_EPILOGUE, True, False)), shape, role, a, b)
    np.testing.assert_allclose(got, exact(shape, role, a, b), atol=1e-5)


def block(rng):
    """Up to three random convolutions around a depthwise one, and a batch for them."""
    rank, channels = int(rng.choice([2, 2, 3])), int(rng.choice([5, 16, 35]))
    sizes = rng.integers(*{2: (26, 34), 3: (12, 15)}[rank], rank).tolist()
    ends = [(True, True), (True, False), (False, True)][rng.integers(3)]
    y = x = lb.Input((3 if ends[0] else channels, *sizes), name="x")
    if ends[0]:
        kernel = int(rng.choice([1, 3]))
        y = lb.Convolution(y, channels, kernel, stride=kernel // 2 + 1, padding=kernel // 2)
        y = lb.Tanh(lb.BatchNormalization(y))
    kernel, stride, dilation = (rng.choice(c, rank).tolist() for c in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2]))
    y = lb.Convolution(
        y, channels, kernel, stride, rng.integers(0, 4, (rank, 2)).tolist(), dilation, channels
    )
    batch = {"x": rng.standard_normal((rng.integers(1, 4), *x.dims), np.float32)}
    if ends[1]:
        y = lb.Convolution(lb.Relu(y), channels, 1)
        batch["skip"] = rng.standard_normal((len(batch["x"]), *y.dims), np.float32)
        y = lb.Sum(y, lb.Input(y.dims, name="skip"))
    return y, batch


@pytest.mark.parametrize("seed", range(12))
def test_bands_give_what_the_layers_give_one_by_one(seed, monkeypatch):
    monkeypatch.setattr(bands, "BAND", [1, 3000, bands.BAND][seed % 3])
    y, batch = block(np.random.default_rng(seed))
    with threadpool_limits(1 + seed % 4):
        model = lb.Model(y, backend=lb.get_backend("numba", winograd=False))
        assert sum("bands of" in task.kernel.name for task in model.schedule(batch, False).tasks) == 1
        for _ in range(2):
            (got,), (expected,) = (
                m.predict(batch).values() for m in (model, model.copy(backend="reference"))
            )
            np.testing.assert_allclose(got, expected, atol=1e-5)
            model.weights = {key: 0.5 * value + 0.01 for key, value in model.weights.items()}
