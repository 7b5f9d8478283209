"""Every algorithm for every pass, whether or not it would be chosen, against the float64 reference."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import lbref as lb
from lbref import ops
from lbref.backend import Spec, Twin
from lbref.ops import convolution as reference
from lbref.ops.window import Axis, slide
from tests.conftest import available

pytest.importorskip("numba")
from lbref_onednn import blocked, dense
from lbref_onednn.affine import Affine
from lbref_onednn.convolution import choice, cost, large, tiles, toom_cook, winograd
from lbref_onednn.convolution.cropped import Crop
from lbref_onednn.convolution.geometry import Geometry
from lbref_onednn.machine_code import cpu_features
from lbref_onednn.passes import BARE, Epilogue
from lbref_onednn.primitive import Primitive

ROLES = "forward", "adjoint", "gradient"


@pytest.fixture(autouse=True)
def needs_onednn():
    available("onednn")


def geometry(x, filters, kernel, stride=1, padding=0, dilation=1, groups=1):
    window = slide(x[2:], kernel, stride, padding, dilation)
    return Geometry(x[0], x[1], filters, groups, window, np.dtype(np.float32))


def guarded(spec, value=np.nan):
    """A buffer, and a check that nothing was written on either side of it."""
    memory = lb.get_backend("reference").allocate(spec.nbytes + 1024)
    memory.fill(0xFF)  # NaN, so a read out of bounds shows too
    array = spec.view(memory, 512)
    if spec.dtype == np.float32:
        array[...] = value
    return array, lambda: (memory[:512] == 0xFF).all() and (memory[-512:] == 0xFF).all()


def errors(shape, role, epilogue=BARE, training=True, mean=0, plans=None):
    """(name, error as a share of the largest entry) of each algorithm."""
    rng, checks = np.random.default_rng(0), []

    def buffer(spec, random=True):
        array, check = guarded(spec, mean + rng.standard_normal(spec.shape) if random else np.nan)
        checks.append(check)
        return array

    x, kernel, dy = map(buffer, (shape.x, shape.kernel, shape.y))
    kernel -= mean
    function, operands, spec = {
        "forward": (reference.convolve, (x, kernel), shape.y),
        "adjoint": (reference.input_gradient, (dy, kernel), shape.x),
        "gradient": (reference.kernel_gradient, (x, dy), shape.kernel),
    }[role]
    expected = function(*[a.astype(np.float64) for a in operands], shape.window, shape.groups)
    bias = buffer(Spec(spec.shape[1:2], np.float32)) if epilogue.bias else None
    addend = buffer(spec) if epilogue.add else None
    expected += (bias.reshape(-1, *[1] * len(shape.window)) if epilogue.bias else 0) + (
        addend if epilogue.add else 0
    )
    expected = np.maximum(expected, 0) if epilogue.relu else expected
    found = []
    for plan in plans or choice._candidates(shape, role, epilogue, training, winograd=True):
        result, scratch = buffer(spec, False), buffer(plan.scratch, False)
        if role == "gradient":
            calls = plan.bind(x, dy, result, None, scratch)
        else:
            weights = buffer(plan.packed, False) if plan.packed else kernel
            calls = plan.pack(weights, kernel) if plan.packed else []
            calls += plan.bind(operands[0], weights, result, bias, addend, scratch)
        for call in calls:
            call()
        found.append((plan.name, abs(result - expected).max() / (abs(expected).max() or 1)))
    assert all(check() for check in checks), "something was written out of bounds"
    return found


def assert_right(shape, role, *arguments, **options):
    found = errors(shape, role, *arguments, **options)
    assert found
    for name, error in found:
        assert error < (winograd.ERROR_BOUND if "winograd" in name else 2e-6), (name, shape, role)
    return [name for name, _ in found]


def random_geometry(rng, channels=(1, 3, 16, 19)):
    """Like the convolutions of a rank: thin inputs, and padding that is lopsided or wider than they are."""
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 16])
    kernel, stride, dilation = (
        rng.choice(c, rank).tolist() for c in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2])
    )
    padding = rng.integers(0, 4, (rank, 2))
    sizes = [
        max((k - 1) * d + 1 - sum(p), 1) + rng.integers(24 // rank**2)
        for k, d, p in zip(kernel, dilation, padding)
    ]
    c, f = (rng.choice(channels, 2) if groups < 16 else np.ones(2, int)) * groups
    x = tuple(map(int, (rng.integers(1, 4), c, *sizes)))
    return geometry(x, int(f), kernel, stride, padding.tolist(), dilation, int(groups))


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
        cut = tiles.cut(window[0], rng.integers(1, 5), adjoint)
        source, taps = rng.standard_normal(cut.source.size), rng.standard_normal(kernel)

        def spread(side, values):
            return (
                np.where(side.inside, values[side.positions % side.size], 0)
                @ (side.butterfly @ side.matrix).T
            )

        values = (
            spread(cut.source, source) * spread(cut.kernel, taps) @ cut.target.butterfly @ cut.target.matrix
        )
        order = np.argsort(cut.target.positions, axis=None)[: cut.target.size]
        assert cut.target.positions.ravel()[order].tolist() == list(range(cut.target.size))
        function = reference.input_gradient if adjoint else reference.convolve
        expected = function(source[None, None], taps[None, None], window, 1)[0, 0]
        np.testing.assert_allclose(values.ravel()[order], expected, atol=1e-8)


@pytest.mark.parametrize("seed", range(24))
def test_direct_and_unfolded_passes_on_random_geometries(seed, monkeypatch):
    monkeypatch.setattr(choice, "_tilings", lambda *_: [])
    shape = random_geometry(np.random.default_rng(seed))
    with threadpool_limits(1 + seed % 3):
        for role in ROLES:
            epilogue = Epilogue(True, True, True) if seed % 2 and role != "gradient" else BARE
            assert any("unfolded" in name for name in assert_right(shape, role, epilogue))


@pytest.mark.parametrize("seed", range(12))
def test_vectors_run_across_when_the_target_has_few_channels(seed, monkeypatch):
    monkeypatch.setattr(choice, "_tilings", lambda *_: [])
    rng = np.random.default_rng(seed)
    drawn, few, many = random_geometry(rng), int(rng.integers(1, 3)), int(rng.choice([64, 67]))
    groups, epilogue = min(drawn.groups, 2), Epilogue(True, True, True) if seed % 2 else BARE
    narrowing = replace(drawn, channels=many * groups, filters=few * groups, groups=groups)
    widening = replace(narrowing, channels=few * groups, filters=many * groups)
    with threadpool_limits(1 + seed % 3):
        assert "unfolded across" in " ".join(assert_right(narrowing, "forward", epilogue))
        assert "unfolded across" in " ".join(assert_right(widening, "adjoint", epilogue))
        kernel, dilation = zip(*[(axis.kernel, axis.dilation) for axis in drawn.window])
        x = 2, many * groups, *[12] * len(kernel)
        padding = [(axis.before + axis.kernel, axis.after % 2) for axis in drawn.window]
        unstrided = geometry(x, few * groups, kernel, 1, padding, dilation, groups)
        assert "unfolded across" in " ".join(assert_right(unstrided, "gradient"))


@pytest.mark.parametrize("seed", range(16))
def test_passes_in_blocks_on_random_geometries(seed, monkeypatch):
    monkeypatch.setattr(blocked, "ROWS", 24)  # so that small shapes have several blocks each way
    monkeypatch.setattr(blocked, "DEPTH", 48)
    rng = np.random.default_rng(seed)
    channels, filters = map(int, rng.choice([9, 16, 19, 70], 2))
    shape = replace(random_geometry(rng), channels=channels, filters=filters, groups=1)
    epilogue = Epilogue(True, True, True) if seed % 2 else BARE
    with threadpool_limits(1 + seed % 5):
        for role in ROLES[:2]:
            assert_right(
                shape, role, epilogue, plans=[large.LargeProduct(shape, epilogue, role == "adjoint")]
            )
        assert_right(shape, "gradient", plans=[large.LargeGradient(shape)])


@pytest.mark.parametrize("seed", range(12))
def test_channels_are_repeated_for_their_few_filters(seed):
    rng = np.random.default_rng(seed)
    drawn, channels, times = random_geometry(rng), int(rng.choice([8, 11, 16, 35])), 2 + seed % 3
    shape = replace(drawn, channels=channels, filters=times * channels, groups=channels)
    unstrided = geometry((3, channels, 21, 19), times * channels, 3, padding=seed % 2, groups=channels)
    with threadpool_limits(1 + seed % 3):
        assert "repeated" in assert_right(shape, "adjoint")[0]
        for role in ROLES:
            epilogue = Epilogue(True, True, True) if seed % 2 and role != "gradient" else BARE
            assert_right(shape, role, epilogue)
            taken = assert_right(unstrided, role, epilogue)[0]
            assert ("repeated" in taken) == (role != "adjoint" or epilogue == BARE)


def test_a_crop_keeps_every_tap_that_meets_the_input():
    for size, kernel, stride, dilation, before, after in itertools.product(
        *[range(1, 5)] * 4, *[range(7)] * 2
    ):
        if (kernel - 1) * dilation < size + before + after:
            shape = geometry((1, 1, size), 1, kernel, stride, [(before, after)], dilation)
            crop, positions = Crop(shape), shape.window[0].positions()
            (axis,), (taps,) = crop.shape.window, crop.taps
            assert (axis,) == slide((size,), axis.kernel, stride, [(axis.before, axis.after)], dilation)
            assert np.array_equal(axis.positions(), positions[:, taps])
            assert not np.isin(np.delete(positions, taps, axis=1), range(size)).any()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "shape",
    [
        geometry((20, 70, 1, 1), 66, 3, padding=1),
        geometry((3, 16, 2, 2), 24, 3, stride=2, padding=1),
        geometry((9, 32, 1, 8), 32, 3, padding=1),
        geometry((2, 16, 3, 3), 16, 3, padding=4, dilation=4, groups=16),
    ],
)
def test_taps_that_meet_only_padding_are_left_out(shape, training):
    for role in ROLES:
        epilogue = BARE if role == "gradient" or training else Epilogue(True, True, True)
        assert all(name.startswith("cropped") for name in assert_right(shape, role, epilogue, training))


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
def test_dense_passes_as_convolutions_of_one_tap(rows, inputs, outputs, threads, monkeypatch):
    monkeypatch.setattr(Primitive, "general", True)  # so that ours are taken on any CPU
    shape, names = geometry((rows, inputs, 1), outputs, 1), set()
    sizes = dense.Sizes(rows, Spec((inputs,), np.float32), outputs, shape.dtype)
    epilogues = BARE, Epilogue(True, True, True), Epilogue(add=True)
    with threadpool_limits(threads):
        for role, epilogue, training in itertools.product(ROLES[:2], epilogues, [True, False]):
            plan = dense.product(sizes, epilogue, role == "adjoint", training)
            names.update(assert_right(shape, role, epilogue, plans=[plan]))
        assert assert_right(shape, "gradient", plans=[dense.gradient(sizes)]) == ["blocked"]
    assert {"panels", "thin" if rows <= 12 else "blocked"} <= names


def tiled(shape, role, m, epilogue=BARE, training=True):
    cuts = [tiles.cut(axis, m, role == "adjoint") for axis in shape.window]
    work = cost.Work.of(shape, cuts, role, training)
    if role == "gradient":
        return [winograd.WinogradGradient(shape, cuts, work)]
    return [winograd.WinogradProduct(shape, cuts, work, epilogue, role == "adjoint")]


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
    epilogue = BARE if role == "gradient" else Epilogue(True, True, True)
    for threads, training in (1, True), (3, False), (8, True):
        with threadpool_limits(threads):
            plans = tiled(TILED[name], role, 4, epilogue, training or role == "gradient")
        with threadpool_limits(2):  # not as many as it was planned for
            assert_right(TILED[name], role, epilogue, plans=plans)


@pytest.mark.parametrize("role", ROLES)
def test_winograd_with_blocks_for_a_large_cache(role, monkeypatch):
    monkeypatch.setattr(cost, "CACHED", 420_000)
    shape = geometry((20, 80, 8, 8), 144, 3, padding=1)
    assert_right(shape, role, plans=tiled(shape, role, 4))


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("x", "kernel"), [((2, 256, 16, 16), 3), ((2, 32, 16, 16), 5), ((1, 32, 12, 12, 12), 3)]
)
def test_the_largest_tiles_keep_to_the_error_bound_on_inputs_with_a_mean(x, kernel, role):
    shape = geometry(x, x[1], kernel, padding=kernel // 2)
    plans = tiled(shape, role, 4)
    assert np.prod([cut.error_growth for cut in plans[0].cuts]) <= choice.ERROR_GROWTH
    assert_right(shape, role, mean=1, plans=plans)


def test_tiles_that_would_lose_too_much_precision_are_not_offered():
    shape = geometry((1, 64, 16, 16, 16), 64, 5, padding=2)
    assert tiles.cut(Axis(16, 16, 5, 1, 1, 2, 2), 4, False).error_growth ** 3 > choice.ERROR_GROWTH
    assert {cut.points for cuts in choice._tilings(shape, False) for cut in cuts} == {6}


def label(x, filters, training=True, **options):
    kernel = np.zeros((filters, x[1], *[3] * len(x[2:])), np.float32)
    twin = Twin(ops.Convolution(padding=1), lb.get_backend("onednn", **options), training)
    return twin.plan(np.zeros(x, np.float32), kernel).label


def test_the_choice_shows_in_the_label_and_can_be_switched_off():
    assert label((8, 64, 16, 16), 64) == "onednn:winograd 4x4"
    assert label((1, 32, 16, 16, 16), 32) == "onednn:winograd 4x4x4"
    assert "winograd" not in label((8, 64, 16, 16), 64, winograd=False)
    assert label((8, 1, 16, 16), 8, training=False) == "onednn:unfolded"


@pytest.mark.parametrize("training", [True, False])
def test_linear_primitives_switches_off_every_compiled_product(training, rng):
    hidden = lb.Input((3, 16, 16), name="image")
    for filters, kernel, stride in (64, 3, 1), (64, 3, 1), (96, 1, 1), (64, 5, 3), (4, 3, 8), (8, 3, 1):
        hidden = lb.Relu(lb.Convolution(hidden, filters, kernel, stride, kernel // 2))
    scores = lb.FullyConnected(lb.Deconvolution(hidden, 8, 2, 2), 70)
    batch = {"image": rng.standard_normal((32, 3, 16, 16), np.float32), "label": np.arange(32)}
    loss = lb.SoftmaxCrossEntropy(scores, lb.Input((), dtype="int64", name="label"))

    def passes(**options):
        model = lb.Model(scores, loss, backend=lb.get_backend("onednn", **options))
        assert lb.compare(model, batch, training=training).passed
        kernels = [task.kernel for task in model.schedule(batch, training).tasks]
        return {name for k in kernels if isinstance(k, Affine) for name in k.name.split("+")[0].split("/")}

    assert len(passes() - {"direct", "matmul"}) >= 4
    assert passes(linear_primitives=True, autotune=True) == {"direct", "matmul"}


@pytest.mark.parametrize("seed", range(8))
def test_linear_primitives_on_random_geometries(seed):
    shape = random_geometry(np.random.default_rng(seed + 100))
    backend = lb.get_backend("onednn", linear_primitives=True)
    for role in ROLES:
        epilogue = Epilogue(True, True, True) if seed % 2 and role != "gradient" else BARE
        assert_right(shape, role, epilogue, plans=[choice.choose(shape, role, epilogue, True, backend)])


def test_the_tile_does_not_depend_on_the_threads():
    labels = set()
    for threads in 1, 2, 7:
        with threadpool_limits(threads):
            labels.add(label((1, 128, 8, 8), 128, training=False))
    assert len(labels) == 1


def test_autotune_takes_the_algorithm_that_it_timed_as_the_fastest(monkeypatch, rng):
    seconds, timed = choice._seconds, []

    def rigged(plan, *arguments):
        timed.append(seconds(plan, *arguments))
        return plan.name != "unfolded"

    monkeypatch.setattr(choice, "_seconds", rigged)
    choice._fastest.cache_clear()
    inputs = [rng.standard_normal(shape, np.float32) for shape in [(2, 32, 8, 8), (32, 32, 3, 3), (32,)]]
    report = lb.compare(ops.Convolution(padding=1), *inputs, backend=lb.get_backend("onednn", autotune=True))
    assert report.passed and report.kernel == "onednn:unfolded"
    count = len(timed)
    label((2, 32, 8, 8), 32, autotune=True)
    label((2, 32, 8, 8), 32, autotune=True)
    assert 6 < count <= len(timed) < 2 * count and min(timed) > 0
    choice._fastest.cache_clear()


def test_a_nan_stays_in_its_own_sample(rng):
    x, kernel = (
        rng.standard_normal((3, 32, 8, 8), np.float32),
        rng.standard_normal((32, 32, 3, 3), np.float32),
    )
    x[1, 5, 7, 7] = np.nan
    for options in {}, {"winograd": False}:
        y, _ = Twin(ops.Convolution(padding=1), lb.get_backend("onednn", **options)).forward(x, kernel)
        assert np.isnan(y).any(axis=(1, 2, 3)).tolist() == [False, True, False]


def test_a_network_learns_the_same_with_winograd_as_without():
    image = lb.Input((1, 8, 8), name="image")
    hidden = image
    for _ in range(2):
        hidden = lb.Relu(lb.Convolution(hidden, 32, 3, padding=1))
    net, (train, test) = lb.zoo.classifier(lb.FullyConnected(hidden, 10, name="scores")), lb.zoo.digits()
    accuracies = []
    for enabled in True, False:
        model = net.model(backend=lb.get_backend("onednn", winograd=enabled))
        model.fit(train, lb.SGD(0.03, momentum=0.9), epochs=5, batch_size=32, progress=False)
        assert ("winograd" in str(model.describe())) == enabled
        accuracies.append(np.mean(model.predict(test)["scores"].argmax(1) == test["label"]))
    assert min(accuracies) > 0.95 and abs(accuracies[0] - accuracies[1]) < 0.01


@pytest.mark.skipif("+avx2" not in cpu_features(), reason="the wide vectors are emulated on x86")
def test_the_tiles_of_avx512_are_right_on_any_x86():
    """The last mention of a feature wins in LLVM, which then splits each vector of 16 in two."""
    program = """
import lbref as lb, lbref_onednn.multiply
assert lbref_onednn.multiply.PANEL == 64
cases = ["Convolution/3x3 odd channels", "Convolution/3x3 64 channels", "*onvolution/few filters"]
cases += ["Deconvolution/depthwise 3-d", "FullyConnected/large", "FullyConnected/*sample*"]
cases += ["FullyConnected/several blocks", "*onvolution/large kernel", "*onvolution/depthwise, two*"]
table = lb.verify.verify("onednn", cases, ["float32"])
assert table.passed, table
"""
    variables = os.environ | {"NUMBA_CPU_FEATURES": f"{cpu_features()},+avx512f,-avx512f"}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)
