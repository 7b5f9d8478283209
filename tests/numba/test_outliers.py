"""Winograd's algorithm leaves right the results that do not depend on an outlier, an infinity or a NaN."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lbref as lb

pytest.importorskip("numba")
from lbref_numba.gemm.macrokernel import NO_EPILOGUE
from lbref_numba.jit import LANES, has
from lbref_numba.ops.convolution import choice
from lbref_numba.ops.convolution.winograd import guard
from tests.numba.passes import ROLES, WHOLE_EPILOGUE, draw, exact, geometry, run, tiled

SHAPES = {
    "1-d": geometry((2, 16, 45), 16, 5, padding=2),
    "2-d": geometry((2, 19, 14, 15), 35, 3, padding=1),
    "unpadded": geometry((2, 16, 11, 12), 16, 3),
    "groups": geometry((2, 57, 8, 7), 57, 3, padding=1, groups=3),
    "dilated": geometry((2, 16, 11, 13), 32, 3, padding=2, dilation=(2, 3)),
    "strided": geometry((2, 16, 17, 16), 32, 3, stride=2, padding=1),
    "blocks of channels": geometry((1, 288, 6, 8), 272, 3, padding=1),
    "3-d": geometry((1, 16, 5, 9, 6), 16, 3, padding=1),
}


def wide_fields(ordinary, rng):
    """Tensors like this one, but with a wide range."""
    for value in 1e4, -1e20, 1e35, np.inf, np.nan:
        for corner in None, 0, 1, -2, -1:
            field = ordinary.copy()
            sample, channel, *position = rng.integers(field.shape)
            field[sample, channel, *(position if corner is None else [corner] * len(position))] = value
            yield field
    alone = np.zeros_like(ordinary)
    alone[tuple(rng.integers(alone.shape))] = 1e6
    yield alone
    grid = np.indices(ordinary.shape[2:])
    yield ordinary * np.float32(1e12 * 10.0 ** (-24 * grid[-1] / grid[-1].max()))  # a smooth decay
    yield ordinary * np.float32(np.where(grid[-1] % 5, 1, 1e6))  # both edges of a tile at once
    yield ordinary * np.float32(10 ** rng.uniform(-8, 8, grid[0].shape))


def assert_each_entry_right(plan, shape, role, a, b, bias, addend, relu=None, unit=1):
    """Each entry is judged by the terms of its own sum: by their norm, which is how large it usually is.

    Factor number ``unit`` is standard normal, or zero.
    """
    result, expected = (
        run(plan, shape, role, a, b, bias, addend),
        exact(shape, role, a, b, bias, addend, relu),
    )
    finite = np.isfinite(exact(shape, role, a, b))
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    sizes = [x if x is None else np.nan_to_num(abs(x), posinf=0).astype(float) for x in (a, b, bias, addend)]
    sizes[unit] = 1.0 * (
        sizes[unit] > 0
    )  # a weight that happens to be small does not make its term count less
    scale = np.sqrt(exact(shape, role, *[x if x is None else x**2 for x in sizes]))
    assert (abs(result[finite] - expected[finite]) / (scale[finite] + 1e-300)).max() < 2e-4


@pytest.mark.parametrize("role", ROLES[:2])
@pytest.mark.parametrize("name", SHAPES)
def test_a_wide_range_spoils_no_output(name, role, rng):
    shape = SHAPES[name]
    for epilogue, training in (NO_EPILOGUE, True), (WHOLE_EPILOGUE, False):
        plan = tiled(shape, role, 4, epilogue.activation, training)
        source, *others = draw(shape, role, epilogue)
        for field in wide_fields(source, rng):
            assert_each_entry_right(plan, shape, role, field, *others, epilogue.activation)


@pytest.mark.parametrize("name", SHAPES)
def test_a_wide_range_spoils_no_tap_of_the_kernels_gradient(name, rng):
    shape = SHAPES[name]
    plan, (x, dy, *_) = tiled(shape, "gradient", 4), draw(shape, "gradient")
    for field in wide_fields(x, rng):
        assert_each_entry_right(plan, shape, "gradient", field, dy, None, None)
    for field in wide_fields(dy, rng):
        assert_each_entry_right(plan, shape, "gradient", x, field, None, None, unit=0)


@pytest.mark.parametrize("sizes", [(2, 5), (4, 7), (3, 3, 2)], ids=str)
def test_taps_that_meet_little_but_padding_get_the_right_gradient(sizes):
    size, taps, dilation = (*sizes, 1)[:3]
    shape = geometry((64, 64, size), 64, taps, padding=[(3, 2)], dilation=dilation)
    for plan in choice._candidates(shape, "gradient", NO_EPILOGUE, True, winograd=True):
        for position in range(size):
            x, dy, *_ = draw(shape, "gradient")
            x[0, 0, position] = 1e8
            assert_each_entry_right(plan, shape, "gradient", x, dy, None, None)


def test_a_nan_in_the_kernel_reaches_windows_of_zeros_too():
    shape = SHAPES["2-d"]
    x, kernel, *_ = draw(shape, "forward")
    x[:, :, :6], kernel[7, 2, 1, 0] = 0, np.nan
    assert_each_entry_right(tiled(shape, "forward", 4), shape, "forward", x, kernel, None, None)


def test_an_outlier_that_the_loss_masks_out_leaves_the_kernels_gradient_right():
    shape = SHAPES["2-d"]
    for i in range(4, 8):  # each place in a tile
        x, dy, *_ = draw(shape, "gradient")
        x[0, 3, i, i], dy[0, :, i - 1 : i + 2, i - 1 : i + 2] = 1e8, 0
        assert_each_entry_right(tiled(shape, "gradient", 4), shape, "gradient", x, dy, None, None)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("size", [13, 14, 15, 16])
def test_ordinary_data_raises_no_alarm(role, size, rng, monkeypatch):
    alarms = []
    monkeypatch.setattr(guard, "on_alarm", lambda alarm, _: lambda: alarms.append(bool(alarm[0])))
    shape = geometry((4, 64, size, size), 64, 3, padding=size % 3 % 2)
    plan, (a, b, *_) = tiled(shape, role, 4), draw(shape, role)
    cases = [(np.maximum(a, 0), b), (a * (rng.random(a.shape) < 0.25), b), (0 * a, b), (1e-20 * a, b)]
    if role == "gradient":
        cases += [(a, b * (rng.random((4, 1, *b.shape[2:])) < 0.05))]  # a few labelled pixels
    for operands in [*cases, (np.where(a == a.max(), 1e6, a), b)]:
        run(plan, shape, role, *operands)
    assert alarms == [False] * len(cases) + [True]


@pytest.mark.slow
@pytest.mark.skipif(not has("avx2"), reason="it needs an x86 CPU")
@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {LANES}))
def test_the_guard_holds_with_the_vectors_of_other_cpus(lanes):
    """Naming AVX-512 selects its tiles. Taking it back has LLVM split each vector in two."""
    features = {4: "+sse2", 8: "+avx2,+fma", 16: "+avx2,+fma,+avx512f,-avx512f"}[lanes]
    program = f"""
from tests.numba.test_outliers import *
assert LANES == {lanes}
shape = geometry((2, 19, 11), 19, 3, padding=1)
for role in ROLES[::2]:
    a, *others = draw(shape, role)
    for field in wide_fields(a, np.random.default_rng(0)):
        assert_each_entry_right(tiled(shape, role, 4), shape, role, field, *others)
"""
    variables = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", program], env=variables, cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("layer", [lb.Convolution, lb.Deconvolution])
def test_a_model_keeps_an_outlier_to_the_outputs_that_it_reaches(layer, rng):
    y = layer(lb.Input((64, 18, 18), name="x"), 64, 3, padding=1, name="y")
    model, reference = lb.Model(y, backend="numba"), lb.Model(y, dtype="float64", backend="reference")
    assert "winograd" in str(model.describe())
    ordinary, outside = rng.standard_normal((4, 64, 18, 18), np.float32), np.ones((18, 18), bool)
    outside[8:11, 8:11] = False
    before = model.predict(ordinary)["y"]
    for outlier in 1e2, 1e4, 1e20:
        x = ordinary.copy()
        x[:, 5, 9, 9] = outlier
        assert abs(model.predict(x)["y"] - reference.predict(x)["y"])[..., outside].max() < 3e-5
    assert np.array_equal(model.predict(ordinary)["y"], before)
