"""The twins of the ops without a matrix product, beyond the cases that every backend is held to."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import lbref as lb
from lbref import ops
from lbref.backend import Buffers, Spec, Twin
from lbref.backend.movement import MOVERS
from lbref.ops import Chain
from lbref.verify import select
from tests.conftest import available
from tests.networks import assert_same, classifier, images


@pytest.fixture
def backend():
    return lb.get_backend(available("numba"))


@pytest.fixture
def fenced(backend):
    """The backend, with a fence after every buffer that must still stand when the test ends."""
    fences, allocate = [], backend.allocate

    def allocate_with_fence(nbytes):
        memory = allocate(nbytes + 128)
        memory[nbytes:] = 0xA5
        fences.append(memory[nbytes:])
        return memory[:nbytes]

    backend.allocate = allocate_with_fence
    yield backend
    assert fences and all((fence == 0xA5).all() for fence in fences)


def results(op, backend, inputs):
    twin = Twin(op, backend)
    y, saved = twin.forward(*inputs)
    outputs = ops.base.as_tuple(y)
    dys = [np.random.default_rng(1).standard_normal(y.shape) for y in outputs]
    dxs = twin.backward(saved, *dys) if saved.kernel.problem.training else ()
    return {i: x for i, x in enumerate([*outputs, *dxs]) if x is not None}


def test_every_op_has_a_twin_or_a_mover(backend):
    kinds = [kind for kind in map(vars(ops).get, ops.__all__) if isinstance(kind, type)]
    concrete = [kind for kind in kinds if hasattr(kind, "forward") and kind not in (Chain, ops.Recurrent)]
    assert len(concrete) > 40
    assert [k for k in concrete if k not in MOVERS and not any(backend.twins.matching((k,)))] == []


@pytest.mark.parametrize("seed", range(30))
def test_pooling_of_random_geometry(fenced, seed):
    rng = np.random.default_rng(seed)
    ndim, mode = rng.integers(1, 4), ops.pooling.MODES[seed % 3]
    kernel, stride = rng.integers(1, 4, (2, ndim)).tolist()
    padding = [tuple(rng.integers(0, size, 2).tolist()) for size in kernel]
    op = ops.Pooling(mode, kernel, stride, padding, ceil_mode=bool(rng.integers(2)))
    x = rng.standard_normal((rng.integers(1, 4), rng.integers(1, 40), *rng.integers(3, 12, ndim)), np.float32)
    report = lb.compare(Chain.of(ops.Relu(), op) if seed % 6 == 0 else op, x, backend=fenced)
    assert report.passed, report


@pytest.mark.parametrize("channels", [1, 2, 3, 7, 8, 17, 33, 65, 2049, 4100])
def test_any_number_of_channels(fenced, channels):
    rng = np.random.default_rng(channels)
    x = rng.standard_normal((3, channels, max(5000 // channels, 2) + 1), np.float32)
    vector = rng.uniform(0.5, 2, channels).astype(np.float32)
    for op, *inputs in [
        (ops.BatchNormalization(), x, vector, vector),
        (ops.ChannelwiseScaleBias(), x, vector, vector),
        (ops.SoftmaxCrossEntropy(), x, rng.integers(channels, size=x.shape[::2])),
    ]:
        report = lb.compare(op, *inputs, backend=fenced)
        assert report.passed, report


@pytest.mark.parametrize("seed", range(40))
def test_copies_and_additions_between_any_views(backend, seed):
    rng = np.random.default_rng(seed)
    shape = np.array([*rng.integers(1, 5, seed % 4), rng.choice([3, 16, 37, 9000])])

    def view():
        """A box in a larger array, with some axes reversed."""
        before, after = rng.choice([0, 0, 0, 1], (2, len(shape)))
        whole = rng.standard_normal(before + shape + after, np.float32)
        box = whole[tuple(map(slice, before, before + shape))]
        return whole, np.flip(box, tuple(np.flatnonzero(rng.random(len(shape)) < 0.1)))

    (whole, target), (_, source) = view(), view()
    for method, result in (backend.add, target + source), (backend.copy, source):
        before, old = whole.copy(), target.copy()
        with threadpool_limits(3, "openmp"):
            backend.replay(method(target, source))()
        np.testing.assert_array_equal(target, result)
        target[...] = old
        np.testing.assert_array_equal(whole, before)


@pytest.mark.parametrize("seed", range(20))
def test_transposing_copies_fill_their_box_and_no_more(backend, seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([*rng.integers(1, 4, seed % 3), *rng.choice([4, 13, 16, 17, 47, 64, 300], 2)])
    inner, outer = rng.permutation(np.argsort(shape)[-2:])

    def view(last):
        order = [*rng.permutation([axis for axis in range(len(shape)) if axis != last]), last]
        whole = rng.standard_normal(shape[order] + 2, np.float32)
        return whole, whole[(slice(1, -1),) * len(shape)].transpose(np.argsort(order))

    (whole, target), (_, source) = view(inner), view(outer)
    before, old = whole.copy(), target.copy()
    with threadpool_limits(1 + seed % 3, "openmp"):
        (call,) = backend.copy(target, source)
    call()
    assert hasattr(call, "owners"), "it was left to NumPy"
    np.testing.assert_array_equal(target, source)
    target[...] = old
    np.testing.assert_array_equal(whole, before)


def test_large_arrays_go_in_and_out_unchanged(backend, rng):
    x = rng.standard_normal((4, 300, 400), np.float32)
    buffer = backend.empty(Spec(x.shape, x.dtype))
    for source in x, x[::-1], np.broadcast_to(x[0], x.shape), np.asfortranarray(x), x.astype(">f4"), x > 0:
        backend.upload(buffer, source)
        result = backend.download(buffer)
        assert np.array_equal(result, source) and not np.may_share_memory(result, buffer)


@pytest.mark.parametrize(
    "op",
    [
        ops.Relu(),
        ops.Elu(),
        ops.Softmax(),
        ops.Pooling("max", 2),
        Chain.of(ops.Relu(), ops.Pooling("max", 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_reaches_the_outputs_it_should_and_no_others(backend, rng, op, value):
    x = rng.standard_normal((2, 3, 4, 6), np.float32)
    x[0, 1, 2:, 2:4] = x[1, 0, 0, 1] = value
    np.testing.assert_allclose(Twin(op, backend).forward(x)[0], op.forward(x)[0], rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(("op", "states"), [(ops.SGDUpdate(0.9), 1), (ops.AdamUpdate(), 2)])
def test_an_optimizers_state_decays_to_zero_and_not_to_a_subnormal_number(backend, op, states):
    zeros, state = np.zeros(3, np.float32), np.array([1e-40, 1e-30, np.nan], np.float32)
    (_, *after), _ = Twin(op, backend).forward(zeros, np.ones(4, np.float32), zeros, *[state] * states)
    for value in after:
        assert value[0] == 0 and 0.8e-30 < value[1] < 1e-30 and np.isnan(value[2])


def test_results_are_the_same_bits_on_any_number_of_threads(backend):
    records = (
        "Moments Normalize+Sum+Relu *ScaleBias SoftmaxCrossEntropy MeanSquaredError Embedding Relu+Pooling"
    )
    cases = [max(select(name), key=lambda case: case.draw()[0].size) for name in records.split()]
    for case in cases:
        runs = []
        for threads in 1, 2, 3:
            with threadpool_limits(threads, "openmp"):
                runs.append(results(case.op, backend, case.draw("float32")))
        assert_same(runs[1], runs[0])
        assert_same(runs[2], runs[0])


def test_threads_can_each_train_a_model_of_their_own(backend):
    def train(seed):
        with threadpool_limits(2, "openmp"):
            model, sgd = lb.Model(*classifier(dropout=True), backend="numba", seed=seed), lb.SGD(0.1, 0.9)
            for _ in range(5):
                model.train_step(images(256, seed), sgd)
        return dict(model.weights)

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(train, range(3)))
    for seed, weights in enumerate(together):
        assert_same(weights, train(seed))


def test_batch_norm_takes_in_the_sum_and_relu_after_it(backend):
    x = lb.Input((4, 3, 3), name="x")
    y = lb.Relu(lb.Sum(lb.BatchNormalization(x), x))
    schedule = lb.Model(y, lb.MeanSquaredError(y, x), backend=backend).schedule({"x": np.ones((2, 4, 3, 3))})
    assert "normalize+sum+relu" in [task.kernel.name.partition(" ")[2] for task in schedule.tasks]


@pytest.mark.parametrize("layer", [lb.BatchNormalization, lb.ChannelwiseScaleBias])
def test_a_layer_on_the_users_images_adds_no_transposes(backend, layer):
    def kernels(y, training):
        model = lb.Model(y, lb.SoftmaxCrossEntropy(lb.FullyConnected(y, 2), label), backend=backend)
        steps = model.schedule({"x": np.ones((2, 6, 7, 7)), "label": [0, 1]}, training).steps
        return [step.label for step in steps if step.layer in ("first", "second")]

    first, label = layer(lb.Input((6, 7, 7), name="x"), name="first"), lb.Input((), "int64", name="label")
    assert kernels(first, training=False) == ["numba:nchw loop"]
    for training in True, False:  # a convolution of over four channels needs one transpose on any CPU
        assert kernels(lb.Convolution(first, 4, 3, name="second"), training).count("numba:reorder") == 1


@pytest.mark.parametrize("channels", [1, 2, 17, 33])
def test_a_maximum_writes_no_winner_past_its_last(backend, rng, channels):
    """Another thread's winners come next."""
    x = rng.random((1, channels, 7, 7), np.float32)
    kernel = Twin(ops.Pooling("max", 3, 2), lb.get_backend("numba")).plan(x)
    (source, y), memory = (
        map(kernel.backend.empty, (*kernel.inputs, *kernel.outputs)),
        np.full(400, 255, np.uint8),
    )
    source[...] = x
    for call in kernel.forward(Buffers(kernel.backend, [source], [y], {"winners": memory[: y.size]}, {}, {})):
        call()
    assert memory[: y.size].max() < 9 and memory[y.size :].min() == 255
