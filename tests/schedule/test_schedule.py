import gc
import weakref
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

import lbref as lb
from tests.conftest import available
from tests.networks import assert_same, classifier, images


def random_network(rng):
    """A graph with fan-outs, repeated parents, layout changes and ops that can run in place."""
    x = lb.Input((3, 4, 4), name="x")
    makers = [
        lambda a, b: lb.Relu(a),
        lambda a, b: lb.Tanh(a),
        lambda a, b: lb.Identity(a),
        lambda a, b: lb.Scale(a, 0.5),
        lambda a, b: lb.Sum(a, b),
        lambda a, b: lb.Sum(a, b, a),
        lambda a, b: lb.Multiply(a, lb.Sigmoid(b)),
        lambda a, b: lb.Dropout(a, 0.7),
        lambda a, b: lb.EntrywiseScaleBias(a),
        lambda a, b: lb.Relu(lb.Sum(lb.BatchNormalization(a), b)),
        lambda a, b: lb.Convolution(a, 3, 3, padding=1),
        lambda a, b: lb.Transpose(a, (0, 2, 1)),
        lambda a, b: lb.Reshape(lb.Reshape(a, (6, 8)), (3, 4, 4)),
        lambda a, b: lb.Slice(lb.Concatenation(a, b), 0, 2, 5),
        lambda a, b: lb.Sum(a, lb.StopGradient(b)),
    ]
    layers = [lb.Convolution(x, 3, 1)]
    for _ in range(10):
        layers.append(
            rng.choice(makers)(layers[-rng.integers(1, min(len(layers), 2) + 1)], rng.choice(layers))
        )
    return layers[-1], lb.MeanSquaredError(lb.Sum(*layers[-3:]), x)


@pytest.mark.parametrize("seed", range(25))
def test_the_memory_plan_never_changes_a_result(seed, backend):
    rng = np.random.default_rng(seed)
    network, x = random_network(rng), rng.normal(size=(5, 3, 4, 4))
    planned, plain = (lb.Model(*network, backend=backend, reuse_memory=reuse) for reuse in (True, False))
    exact = planned.copy(backend="reference", dtype="float64")
    before = dict(exact.weights)
    assert planned.train_step(x, lb.SGD(1)) == plain.train_step(x, lb.SGD(1))
    assert_same(planned.weights, plain.weights)
    assert_same(planned.predict(x), plain.predict(x))

    # A run for study keeps every tensor and fuses nothing, so it is a second opinion on the gradients.
    gradients = exact.forward(x).backward().weights
    scale = max(1, *[np.abs(gradient).max() for gradient in gradients.values()])
    for key, gradient in gradients.items():
        np.testing.assert_allclose(
            before[key] - planned.weights[key], gradient, atol=2e-5 * scale, err_msg=key
        )


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_are_alive_together_do_not_overlap(seed, backend):
    plan = lb.Model(*random_network(np.random.default_rng(seed)), backend=backend).memory_plan()
    for step in range(plan.length):
        spans = sorted((b.offset, b.offset + b.nbytes) for b in plan.buffers if b.first <= step <= b.last)
        assert all(end <= start for (_, end), (start, _) in zip(spans, [*spans[1:], (plan.nbytes, 0)]))


def test_the_plan_cuts_the_peak_of_resnet18(backend):
    planned = lb.zoo.resnet18().model(backend=backend)
    assert planned.memory_plan().peak <= 0.6 * planned.copy(reuse_memory=False).memory_plan().peak


def test_entrywise_layers_run_in_place(backend):
    h = lb.Input(1000)
    for _ in range(6):
        h = lb.Tanh(lb.Scale(h, 2))
    # The input is never overwritten, and all twelve layers share one more buffer.
    assert lb.Model(h, backend=backend).memory_plan(np.zeros((4, 1000))).peak == 2 * 4 * 1000 * 4


def test_only_needed_gradients_are_computed(backend):
    model = lb.Model(*classifier(), backend=backend)
    assert "d(image)" not in str(model.schedule())
    model.freeze("stem", "norm", "conv")
    layers = {step.layer for step in model.schedule().steps if step.phase == "backward"}
    assert layers == {"", "objective", "loss", "scores"}


def test_fusion_can_be_seen_and_switched_off():
    fused, apart = (
        lb.Model(*classifier(), backend=lb.get_backend(available("numba"), fusion=f)) for f in (True, False)
    )
    assert ("norm", "relu") in [task.layers for task in fused.schedule().tasks]
    assert {len(task.layers) for task in apart.schedule().tasks} == {1}
    for model in (fused, apart):
        model.train_step(images(), lb.SGD(0.1))
    assert_same(fused.weights, apart.weights, 1e-5)
    assert_same(fused.predict(images()), apart.predict(images()), 1e-5)


def test_inference_follows_every_change_of_the_weights(backend):
    model, batch = lb.Model(*classifier(), backend=backend), images()
    changes = [
        lambda: model.train_step(batch, lb.SGD(0.1)),
        lambda: model.apply_gradients(model.forward(batch).backward(), lb.Adam()),
        lambda: model.weights.update({"norm.running_mean": np.ones(4)}),
        lambda: model.weights.__setitem__("conv.kernel", -model.weights["conv.kernel"]),
    ]
    for change in changes:
        model.predict(batch)
        change()
        assert_same(model.predict(batch), model.copy(backend="reference").predict(batch), 1e-5)


@dataclass(frozen=True)
class Floor(lb.ops.Op):
    differentiable = False

    def forward(self, x):
        return np.floor(x).astype(np.int64), None


def test_indices_that_an_op_computes_are_checked_too():
    model = lb.Model(lb.Embedding(lb.Apply(Floor(), lb.Input(2)), 3, 4, name="table"))
    assert np.array_equal(model.predict([[2.5, 0.5]])["table"][0], model.weights["table.embeddings"][[2, 0]])
    with pytest.raises(ValueError, match="table: .* between 0 and 2, got 1000000000"):
        model.predict([[1e9, 0]])


def test_indices_are_followed_through_the_layers_that_move_them(backend):
    model = lb.Model(
        lb.Embedding(lb.Slice(lb.Input(3, dtype=int), 0, 1), 3, 4, name="table"), backend=backend
    )
    assert model.predict([[99, 1, 2]])["table"].shape == (1, 2, 4)
    with pytest.raises(ValueError, match="table: .* got -1"):
        model.predict([[0, 1, -1]])


@pytest.mark.slow
def test_memory_stays_flat_over_changing_shapes(rng, fast):
    x, label = lb.Input((None, 4), name="x"), lb.Input((), dtype=int, name="label")
    scores = lb.FullyConnected(lb.GRU(x, 8).final_hidden, 3)
    model = lb.Model(scores, lb.SoftmaxCrossEntropy(scores, label), backend=fast)
    optimizer, data, resident = lb.Adam(), rng.normal(size=(10, 10, 4)), []
    for _ in range(5):  # 100 shapes, which is more than stay compiled
        for batch, steps in rng.integers(1, 11, (400, 2)):
            model.train_step({"x": data[:batch, :steps], "label": np.zeros(batch, int)}, optimizer)
        resident.append(psutil.Process().memory_info().rss)
    assert resident[-1] - resident[1] < 5e6


def test_a_batch_that_cannot_fit_is_refused_before_it_is_planned():
    net = lb.zoo.lenet5()
    model, one = net.model(), net.random_batch(1)
    with pytest.raises(MemoryError, match=r"image.* GB: use a smaller batch"):
        model.train_step(
            {name: np.broadcast_to(x, (10**11, *x.shape[1:])) for name, x in one.items()}, lb.SGD()
        )
    assert np.isfinite(model.train_step(one, lb.SGD()))


def test_a_model_is_freed_without_the_cycle_collector(backend):
    model = lb.Model(*classifier(), backend=backend)
    model.train_step(images(), lb.Adam())
    model.forward(images()).backward()
    model.predict(images())
    store = weakref.ref(model.engine.state.store)
    gc.disable()
    try:
        del model
        assert store() is None
    finally:
        gc.enable()


def test_a_network_deeper_than_pythons_stack_trains():
    h = x = lb.Input(2)
    for _ in range(1500):
        h = lb.Scale(h, 1)
    head = lb.EntrywiseScaleBias(h, weights={"scale": 2})
    assert (
        lb.Model(head, lb.MeanSquaredError(head, x), backend="reference").train_step([[1, 3]], lb.SGD()) == 5
    )


def test_readers_share_a_transposed_copy_but_steps_show_each_ones_error_signal(fast):
    x, batch = lb.Input((48,), name="x"), np.random.default_rng(0).standard_normal((2, 48))
    image = lb.Reshape(lb.EntrywiseScaleBias(x), (3, 4, 4), name="image")
    y = lb.Sum(*[lb.Convolution(image, 2, 3, name=name) for name in "ab"])
    model = lb.Model(y, lb.MeanSquaredError(y, lb.StopGradient(lb.Relu(y))), backend=fast)
    models = model, model.copy(backend="reference")
    assert [task.kernel.name for task in model.schedule(batch).tasks].count("reorder") == 1
    shown = [
        [f.input_gradients["image"] for f in m.steps(batch) if f.layer in "ab" and f.phase == "backward"]
        for m in models
    ]
    assert len(shown[0]) == 2
    np.testing.assert_allclose(*shown, atol=1e-6)
    for each in models:
        each.train_step(batch, lb.SGD(1.0))
    for key in model.weights:
        np.testing.assert_allclose(*[each.weights[key] for each in models], atol=1e-6)
