"""ZeRO: the serial result, the bytes and memory of the closed forms, and the faults that others have had."""

import numpy as np
import pytest

import lbref as lb

STAGES = (1, 2, 3)
WIDTH, DEPTH = 32, 6
#: The bytes of the weights, in float64.
PSI = 8 * DEPTH * WIDTH * WIDTH


def perceptron(sizes, comm=None, strategy=None, has_bias=True, **options):
    x = lb.Input((sizes[0],), name="x")
    for i, size in enumerate(sizes[1:]):
        x = lb.Tanh(lb.FullyConnected(x, size, has_bias, name=f"fc{i}"))
    loss = lb.MeanSquaredError(x, lb.Input((sizes[-1],), name="y"))
    return lb.Model(
        x, loss, backend="reference", dtype="float64", comm=comm, parallel_strategy=strategy, **options
    )


def data(sizes, samples):
    rng = np.random.default_rng(0)
    return {"x": rng.normal(size=(samples, sizes[0])), "y": rng.normal(size=(samples, sizes[-1]))}


def assert_close(got, expected):
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(got[key], value, rtol=0, atol=1e-12, err_msg=key)


def zero(stage, **more):
    return lb.ParallelStrategy(zero_stage=stage, **more)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("size", "samples"), [(2, 4), (2, 1), (5, 3)])
def test_sharded_gradients_are_neither_too_large_nor_missing(stage, size, samples):
    """SGD shows a factor that Adam would hide. Some ranks have no sample, and some no shard of a bias."""
    sizes = 4, 3, 3, 2

    def trained(comm=None, strategy=None):
        model, optimizer = perceptron(sizes, comm, strategy), lb.SGD(0.5, momentum=0.9, clip_norm=0.2)
        for _ in range(3):
            model.train_step(data(sizes, samples), optimizer)
        return model.gather_weights() | optimizer.state(model) | model.predict(data(sizes, 3)["x"])

    for got in lb.simulate(size, trained, zero(stage)):
        assert_close(got, trained())


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("stage", [0, *STAGES])
def test_bytes_and_memory_are_the_closed_forms(stage, micro_batches):
    n, m, sizes = 4, micro_batches, [WIDTH] * (DEPTH + 1)

    def step(comm):
        model = perceptron(sizes, comm, zero(stage), False, micro_batches=m)
        model.train_step(data(sizes, 12), optimizer := lb.Adam())
        store, (moments,) = model.engine.state.store, model.engine.state.optimizers.known.values()
        held = sum(block.memory.nbytes for block in (store.values, store.gradients, *moments.blocks.values()))
        return comm.traffic.bytes, held, model.trace(data(sizes, 12), optimizer, repeats=1)

    for rank, (sent, held, trace) in enumerate(lb.simulate(n, step)):
        assert sent == trace.traffic[rank].sum() == (2, 2, m + 1, 3 * m)[stage] * PSI * (n - 1) // n
        assert held == sum(trace.memory[rank][:3]) == PSI * (4, 2 + 2 / n, 1 + 3 / n, 4 / n)[stage]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("stage", "layers"), [(1, 0), (2, 2), (3, 4)])
def test_only_a_few_layers_weights_are_whole_at_once(stage, layers, recompute):
    """The gradients of this layer and the last; in stage 3 also this layer's weights and the next's."""
    sizes = [WIDTH] * 13

    def whole(comm):
        plan = perceptron(sizes, comm, zero(stage), False, recompute=recompute).memory_plan(data(sizes, 2))
        matrices = [b for b in plan.buffers if b.nbytes == 8 * WIDTH * WIDTH]
        return max(sum(b.first <= i <= b.last for b in matrices) for i in range(plan.length))

    most = lb.simulate(2, whole)[0]
    assert most == layers or (recompute and stage == 3 and most <= 7)  # a segment's stay until its backward


def test_the_next_layers_weights_travel_while_a_layer_computes():
    def steps(comm):
        schedule = perceptron((4, 3, 3, 2), comm, zero(3)).schedule(data((4, 2), 2))
        names = {"start": "start", "wait": "wait", "numpy": "compute"}
        own = [step for step in schedule.steps if step.task and step.task.node.layer.startswith("fc")]
        return [f"{names[x.task.kernel.name]} {x.task.node.layer[2:]}" for x in own if x.phase == "forward"]

    expected = "start 0, wait 0, start 1, compute 0, wait 1, start 2, compute 1, wait 2, compute 2"
    assert ", ".join(lb.simulate(2, steps)[0]) == expected


def test_a_copied_weight_counts_once_in_the_norm():
    """The sharded matrix's gradient has norm 3, and the copied bias's 4."""

    def moved(comm, strategy):
        y = lb.FullyConnected(lb.Input((1,), name="x"), 4, weights={"matrix": 0}, name="fc")
        model = lb.Model(y, backend="reference", dtype="float64", comm=comm, parallel_strategy=strategy)
        gradients = {"fc.matrix": np.full((4, 1), 1.5), "fc.bias": np.full(4, 2.0)}
        model.apply_gradients(gradients, lb.SGD(1.0, clip_norm=1.0))
        return model.gather_weights()["fc.bias"]

    for stage in (0, *STAGES):
        np.testing.assert_allclose(lb.simulate(4, moved, zero(stage, filter_groups=2)), -2 / (5 + 1e-6))


@pytest.mark.parametrize("stage", STAGES)
def test_a_step_with_a_nan_changes_nothing(stage):
    sizes = 4, 3, 2

    def run(comm):
        model, optimizer, batch = perceptron(sizes, comm, zero(stage)), lb.Adam(0.1), data(sizes, 4)
        model.train_step(batch, optimizer)
        before = model.gather_weights() | optimizer.state(model)
        batch["x"][3, 0] = np.nan
        with pytest.raises(FloatingPointError, match="x: this input holds a NaN"):
            model.train_step(batch, optimizer)
        np.testing.assert_equal(model.gather_weights() | optimizer.state(model), before)

    lb.simulate(2, run)


@pytest.mark.parametrize("stage", STAGES)
def test_weights_can_be_set_and_those_that_are_stored_whole_read(stage):
    sizes, matrix = (4, 3), np.arange(12.0).reshape(3, 4)

    def run(comm):
        model = perceptron(sizes, comm, zero(stage))
        model.weights["fc0.matrix"] = matrix
        np.testing.assert_array_equal(model.gather_weights()["fc0.matrix"], matrix)
        model.train_step(data(sizes, 4), lb.SGD(1.0))
        if stage < 3:
            return np.testing.assert_array_equal(
                model.weights["fc0.matrix"], model.gather_weights()["fc0.matrix"]
            )
        with pytest.raises(RuntimeError, match="gather_weights"):
            return model.weights["fc0.matrix"]

    lb.simulate(3, run)


def test_a_checkpoint_resumes_under_any_other_strategy(tmp_path):
    sizes, path = (4, 5, 3, 2), tmp_path / "model.safetensors"
    batch, serial, adam = data(sizes, 4), perceptron(sizes), lb.Adam(0.1)
    serial.save(path, adam)

    def resume(comm, strategy):
        model = lb.load(path, backend="reference", comm=comm, parallel_strategy=strategy)
        model.train_step(batch, model.optimizer)
        model.save(path, model.optimizer)

    plans = [
        (3, zero(3)),
        (2, zero(1)),
        (4, zero(2, tensor_groups=2)),
        (2, None),
        (4, zero(3, filter_groups=2)),
    ]
    for size, strategy in plans:
        lb.simulate(size, resume, strategy)
        serial.train_step(batch, adam)
    back = lb.load(path, backend="reference")
    assert_close(
        back.gather_weights() | back.optimizer.state(back), serial.gather_weights() | adam.state(serial)
    )


@pytest.mark.parametrize("stage", STAGES)
def test_frozen_layers_groups_and_stepping(stage):
    sizes = 4, 3, 3, 3, 2

    def run(comm=None, strategy=None):
        model, batch = perceptron(sizes, comm, strategy), data(sizes, 3)
        frames = [(f.phase, f.layer, f.weight_gradients) for f in model.steps(batch)]
        model.freeze("fc1")
        optimizer = lb.Groups({"*.bias": lb.SGD(0.1, clip_norm=0.01)}, lb.Adam(0.1), clip_norm=0.1)
        for _ in range(2):
            model.train_step(batch, optimizer)
        shown = {
            f"{i} {phase} {layer} {k}": x
            for i, (phase, layer, own) in enumerate(frames)
            for k, x in own.items()
        }
        return model.gather_weights() | shown

    assert_close(lb.simulate(2, run, zero(stage))[1], run())


def test_what_needs_whole_gradients_is_refused():
    sizes = 4, 2
    with pytest.raises(lb.parallel.RankError, match="reduce_gradients replaces allreduces"):
        lb.simulate(2, lambda comm: perceptron(sizes, comm, zero(1), reduce_gradients=lambda comm, x: x))
    with pytest.raises(lb.parallel.RankError, match=r"fc0: K-FAC .*ZeRO-3"):
        lb.simulate(2, lambda c: perceptron(sizes, c, zero(3)).train_step(data(sizes, 2), lb.KFAC(lb.SGD())))


def test_fast_kernels_read_gathered_weights_as_they_arrive(fast):
    """A copy in another order would stay until backward, as if the weight had never been sharded."""

    def copies(comm):
        net = lb.zoo.gpt(width=16, depth=1, length=4)
        steps = (
            net.model(backend=fast, comm=comm, parallel_strategy=zero(3)).schedule(net.random_batch(2)).steps
        )
        return [step.reads[0].name for step in steps if step.phase == "forward" and "reorder" in step.label]

    assert set(lb.simulate(2, copies)[0]) <= {"tokens.embeddings"}  # the last layer transposes it


def test_inference_keeps_no_packed_copy_of_all_the_weights(fast):
    x = lb.Input((256,), name="x")
    for _ in range(8):
        x = lb.FullyConnected(x, 256)
    batch, serial = np.ones((4, 256)), lb.Model(x, backend=fast)
    expected = serial.predict(batch)

    def grown(comm):
        model = lb.Model(x, backend=fast, comm=comm, parallel_strategy=zero(3))
        np.testing.assert_allclose(*model.predict(batch).values(), *expected.values(), atol=1e-4)
        return sum(pack.array.nbytes for pack in model.engine.state.store._packs.values())

    assert 0 < lb.simulate(2, grown)[0] < 2 * 4 * 256 * 256
