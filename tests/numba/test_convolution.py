"""Every algorithm for every pass, whether or not it would be chosen, against the float64 reference."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from lbref.backend import Spec
from lbref.ops import convolution as reference
from lbref.ops.window import Axis, slide

pytest.importorskip("numba")
from lbref_numba.gemm import blocking
from lbref_numba.gemm.macrokernel import NO_EPILOGUE, Epilogue
from lbref_numba.jit import LANES
from lbref_numba.ops.convolution import choice, cost, im2col, implicit_gemm
from lbref_numba.ops.convolution.winograd import tiling, toom_cook
from lbref_numba.ops.linear import fully_connected
from tests.numba.passes import ROLES, WHOLE_EPILOGUE, assert_right, geometry, random_geometry, tiled


@pytest.mark.parametrize("r", range(1, 8))
def test_the_derived_matrices_correlate(r, rng):
    for m in range(1, toom_cook.MOST_POINTS + 2 - r):
        butterfly, outputs, inputs, taps = toom_cook.correlation(m, r)
        d, g = rng.standard_normal(m + r - 1), rng.standard_normal(r)
        y = (butterfly @ outputs).T @ (butterfly @ inputs @ d * (butterfly @ taps @ g))
        np.testing.assert_allclose(y, np.correlate(d, g), atol=1e-8)
        assert len(butterfly) == m + r - 1


@pytest.mark.parametrize("adjoint", [False, True])
def test_tiles_cover_any_axis_exactly_once(adjoint, rng):
    for _ in range(200):
        kernel, (stride, dilation) = rng.integers(2, 6), [(1, 1), (2, 1), (1, 3)][rng.integers(3)]
        size = (kernel - 1) * dilation + rng.integers(1, 12)
        window = slide((size,), kernel, stride, [rng.integers(0, 5, 2).tolist()], dilation)
        axis = tiling.tile_axis(window[0], rng.integers(1, 5), adjoint)
        source, taps = rng.standard_normal(axis.source.size), rng.standard_normal(kernel)

        def at_points(side, values):
            return (
                np.where(side.inside, values[side.positions % side.size], 0)
                @ (side.butterfly @ side.matrix).T
            )

        values = (
            at_points(axis.source, source)
            * at_points(axis.kernel, taps)
            @ axis.target.butterfly
            @ axis.target.matrix
        )
        order = np.argsort(axis.target.positions, axis=None)[: axis.target.size]
        assert axis.target.positions.ravel()[order].tolist() == list(range(axis.target.size))
        function = reference.input_gradient if adjoint else reference.convolve
        expected = function(source[None, None], taps[None, None], window, 1)[0, 0]
        np.testing.assert_allclose(values.ravel()[order], expected, atol=1e-8)


@pytest.mark.parametrize("seed", range(48))
def test_direct_passes_on_random_geometries(seed, monkeypatch):
    monkeypatch.setattr(choice, "_tilings", lambda *_: [])
    monkeypatch.setattr(im2col, "SLAB", [100, 2000, im2col.SLAB][seed // 4 % 3])
    shape = random_geometry(np.random.default_rng(seed))
    with threadpool_limits(1 + seed % 3):
        for role in ROLES:
            epilogue = WHOLE_EPILOGUE if seed % 2 and role != "gradient" else NO_EPILOGUE
            assert_right(shape, role, epilogue, training=seed % 4 < 2)


@pytest.mark.parametrize("seed", range(16))
def test_the_vectors_run_along_the_source_when_the_target_has_few_channels(seed, monkeypatch):
    monkeypatch.setattr(implicit_gemm, "has_few_columns", lambda *_: True)
    rng = np.random.default_rng(seed)
    drawn, groups = random_geometry(rng), 1 + seed % 3 // 2
    channels, filters = (int(count) * groups for count in rng.choice([2, 3, 7, 32, 35], 2))
    shape = replace(drawn, channels=channels, filters=filters, groups=groups)
    epilogue = WHOLE_EPILOGUE if seed % 2 else NO_EPILOGUE
    kernel, dilation = zip(*[(axis.kernel, axis.dilation) for axis in drawn.window])
    padding = [(axis.before + axis.kernel, axis.after % 2) for axis in drawn.window]
    unstrided = geometry((2, channels, *[9] * len(kernel)), filters, kernel, 1, padding, dilation, groups)
    with threadpool_limits(1 + seed % 3):
        for role in ROLES[:2]:
            plan = implicit_gemm.CachedProduct(shape, role == "adjoint", epilogue.activation)
            assert "inner products" in assert_right(shape, role, epilogue, plans=[plan])[0]
        assert_right(unstrided, "gradient", plans=[implicit_gemm.CachedGradient(unstrided)])


@pytest.mark.parametrize("seed", range(16))
def test_passes_in_blocks_on_random_geometries(seed, monkeypatch):
    monkeypatch.setattr(blocking, "MC", 24)  # so that small shapes have several blocks each way
    monkeypatch.setattr(blocking, "KC", 48)
    rng = np.random.default_rng(seed)
    channels, filters = map(int, rng.choice([9, 16, 19, 70], 2))
    shape = replace(random_geometry(rng), channels=channels, filters=filters, groups=1)
    epilogue = WHOLE_EPILOGUE if seed % 2 else NO_EPILOGUE
    with threadpool_limits(1 + seed % 5):
        for role in ROLES[:2]:
            plan = implicit_gemm.BlockedProduct(shape, role == "adjoint", epilogue.activation, seed % 4 < 2)
            assert_right(shape, role, epilogue, plans=[plan])
        assert_right(shape, "gradient", plans=[implicit_gemm.BlockedGradient(shape)])


@pytest.mark.parametrize("seed", range(12))
def test_channels_are_repeated_for_their_few_filters(seed):
    rng = np.random.default_rng(seed)
    drawn, channels, times = (
        random_geometry(rng),
        int(rng.choice([8, 11, 16, 35])),
        min(2 + seed % 3, LANES // 2),
    )
    shape = replace(drawn, channels=channels, filters=times * channels, groups=channels)
    unstrided = geometry((3, channels, 21, 19), times * channels, 3, padding=seed % 2, groups=channels)
    with threadpool_limits(1 + seed % 3):
        assert "multiplier" in assert_right(shape, "adjoint")[0]
        for role in ROLES:
            epilogue = WHOLE_EPILOGUE if seed % 2 and role != "gradient" else NO_EPILOGUE
            assert_right(shape, role, epilogue)
            taken = assert_right(unstrided, role, epilogue)[0]
            assert ("multiplier" in taken) == (role != "adjoint" or epilogue == NO_EPILOGUE)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (1, 1, 1),
        (1, 700, 523),
        (2, 9, 70),
        (7, 301, 409),
        (13, 8, 1),
        (24, 410, 130),
        (31, 1, 45),
        (601, 397, 75),
        (3000, 21, 11),
    ],
)
def test_fully_connected_passes_as_convolutions_of_one_tap(rows, inputs, outputs, threads):
    shape = geometry((rows, inputs, 1), outputs, 1)
    sizes = fully_connected.Sizes(rows, Spec((inputs,), np.float32), outputs)
    epilogues = NO_EPILOGUE, WHOLE_EPILOGUE, Epilogue(add=True)
    with threadpool_limits(threads):
        for role, epilogue, training in itertools.product(ROLES[:2], epilogues, [True, False]):
            plan = fully_connected.MatrixProduct(sizes, role == "adjoint", epilogue.activation, training)
            assert_right(shape, role, epilogue, plans=[plan])
        assert_right(shape, "gradient", plans=[fully_connected.MatrixGradient(sizes)])


TILED = {
    "partial tiles and vectors": geometry((3, 19, 9, 14), 35, 3, padding=((0, 3), (2, 1))),
    "one row": geometry((2, 16, 1, 9), 16, 3, padding=((2, 0), (1, 1))),
    "several blocks of channels": geometry((2, 288, 4, 8), 272, 3, padding=1),
    "several runs of tiles": geometry((4, 16, 160, 128), 16, 3, padding=1),
    "groups": geometry((2, 57, 8, 7), 57, 3, padding=1, groups=3),
    "dilated": geometry((2, 16, 11, 13), 32, 3, padding=2, dilation=(2, 3)),
    "strided": geometry((2, 16, 17, 16), 32, 3, stride=2, padding=1),
    "3-d": geometry((1, 16, 5, 9, 6), 16, 3, padding=1),
}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("name", TILED)
def test_winograd_on_any_number_of_threads(name, role):
    epilogue = NO_EPILOGUE if role == "gradient" else WHOLE_EPILOGUE
    for threads, training in (1, True), (3, False), (8, True):
        with threadpool_limits(threads):
            plans = [tiled(TILED[name], role, 4, epilogue.activation, training or role == "gradient")]
        with threadpool_limits(2):  # not as many as it was planned for
            assert_right(TILED[name], role, epilogue, plans=plans)


@pytest.mark.parametrize("role", ROLES)
def test_winograd_with_blocks_for_a_large_cache(role, monkeypatch):
    monkeypatch.setattr(cost, "CACHED", 420_000)
    shape = geometry((20, 80, 8, 8), 144, 3, padding=1)
    assert_right(shape, role, plans=[tiled(shape, role, 4)])


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("x", "kernel"), [((2, 256, 16, 16), 3), ((2, 32, 16, 16), 5), ((1, 32, 12, 12, 12), 3)]
)
def test_the_largest_tiles_keep_to_the_error_bound_on_inputs_with_a_mean(x, kernel, role):
    shape = geometry(x, x[1], kernel, padding=kernel // 2)
    plans = [tiled(shape, role, 4)]
    assert np.prod([axis.error_growth for axis in plans[0].axes]) <= choice.ERROR_GROWTH
    assert_right(shape, role, mean=1, plans=plans)


def test_tiles_that_would_lose_too_much_precision_are_not_offered():
    shape = geometry((1, 64, 16, 16, 16), 64, 5, padding=2)
    assert tiling.tile_axis(Axis(16, 16, 5, 1, 1, 2, 2), 4, False).error_growth ** 3 > choice.ERROR_GROWTH
    assert {axis.points for axes in choice._tilings(shape, "forward") for axis in axes} == {6}


@pytest.mark.parametrize("seed", range(8))
def test_an_image_is_read_with_its_channels_first(seed, monkeypatch):
    monkeypatch.setattr(im2col, "SLAB", [100, im2col.SLAB][seed % 2])
    drawn = random_geometry(np.random.default_rng(seed))
    shape = replace(drawn, channels=2 + seed % 3, filters=32, groups=1, nchw=True)
    with threadpool_limits(1 + seed % 3):
        assert assert_right(shape, "forward", WHOLE_EPILOGUE) == ["implicit gemm from nchw"]
        assert assert_right(shape, "gradient") == ["implicit gemm from nchw"]
