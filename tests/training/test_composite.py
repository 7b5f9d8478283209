"""Groups of weights, several objectives, and optimizers of one's own."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import lbref as lb
from tests.networks import TorchClassifier, assert_same, classifier, images


def model_of(dtype="float64", **keywords):
    return lb.Model(*classifier(), dtype=dtype, backend="reference", **keywords)


@pytest.mark.parametrize("clip", ["joint", "own"])
def test_groups_match_pytorch(torch, clip):
    model = model_of()
    plain, slow = lb.Adam(0.01, eps=1e-3), lb.SGD(0.1, 0.9, clip_norm=0.05 if clip == "own" else None)
    groups = {"conv.bias": None, ("*.bias", lb.BatchNormalization): plain, model.layers["conv"]: slow}
    ours = lb.Groups(
        groups, lb.Adam(0.02, eps=1e-3, adamw_weight_decay=0.3), clip_norm=0.3 if clip == "joint" else None
    )
    twin = TorchClassifier(torch, model.weights)
    w = twin.weights
    w["conv.bias"].requires_grad_(False)
    theirs = [
        torch.optim.Adam([w["norm.scale"], w["norm.bias"], w["scores.bias"]], 0.01, eps=1e-3),
        torch.optim.SGD([w["conv.kernel"]], 0.1, 0.9),
        torch.optim.AdamW([w["stem.kernel"], w["scores.matrix"]], 0.02, eps=1e-3, weight_decay=0.3),
    ]
    for step in range(4):
        twin.loss(images(seed=step)).backward()
        clipped, limit = (twin.trainable, 0.3) if clip == "joint" else ([w["conv.kernel"]], 0.05)
        assert torch.nn.utils.clip_grad_norm_(clipped, limit) > limit
        for each in theirs:
            each.step()
            each.zero_grad()
        model.train_step(images(seed=step), ours)
    assert_same(model.weights, twin.arrays(), 1e-10)
    assert "conv.bias" not in model.schedule(images(), optimizer=ours).trainable
    assert set(model.engine.state.optimizers.get(slow).blocks["velocity"]) == {"conv.kernel"}


def test_single_weights_freeze(tmp_path):
    model, twin = model_of(), model_of()
    model.freeze("norm.scale", "conv")
    model.save(tmp_path / "frozen")
    model = lb.load(tmp_path / "frozen", backend="reference")
    model.train_step(images(), lb.SGD())
    twin.train_step(images(), lb.Groups({("norm.scale", "conv"): None}, lb.SGD()))
    assert_same(model.weights, twin.weights)
    with pytest.raises(ValueError, match="whole layer"):
        model.unfreeze("conv.bias")
    model.unfreeze("norm", "conv")
    assert not model.frozen


def gan(**keywords):
    """It has two losses, and none of its own."""
    real, z = lb.Input(3, name="real"), lb.Input(2, name="z")
    fake = lb.FullyConnected(z, 3, name="g")
    hidden = lb.FullyConnected(real, 4, name="d1")
    on_real = lb.FullyConnected(lb.Tanh(hidden), 1, name="d2")
    again = lb.FullyConnected(fake, 4, weights=hidden.weights, name="again")
    on_fake = lb.FullyConnected(lb.Tanh(again), 1, weights=on_real.weights)
    one, zero = lb.Constant(1, 1), lb.Constant(0, 1)
    judged = [
        lb.MeanSquaredError(on_real, one, name="true"),
        lb.MeanSquaredError(on_fake, zero, name="false"),
    ]
    fooled = lb.MeanSquaredError(on_fake, one, name="fooled")
    model = lb.Model([*judged, fooled], dtype="float64", backend="reference", **keywords)
    return model, lb.Minimize(judged, lb.Adam(0.1), "d?"), lb.Minimize("fooled", lb.RMSprop(0.1), "g")


def gan_batch(seed=0, count=6):
    rng = np.random.default_rng(seed)
    return {"real": rng.normal(size=(count, 3)), "z": rng.normal(size=(count, 2))}


def test_two_objectives_match_pytorch(torch):
    model, d, g = gan()
    w = {key: torch.tensor(x, requires_grad=True) for key, x in model.weights.items()}

    def layer(name, x):
        return x @ w[f"{name}.matrix"].T + w[f"{name}.bias"]

    def judge(x, target):
        return ((layer("d2", layer("d1", x).tanh()) - target) ** 2).mean()

    torch_d = torch.optim.Adam([x for key, x in w.items() if key[0] == "d"], 0.1)
    torch_g = torch.optim.RMSprop([x for key, x in w.items() if key[0] == "g"], 0.1)
    for step in range(6):
        batch = gan_batch(step // 2)
        real, fake = torch.tensor(batch["real"]), layer("g", torch.tensor(batch["z"]))
        ours, theirs = (g, torch_g) if step % 2 else (d, torch_d)
        loss = judge(fake, 1) if step % 2 else judge(real, 1) + judge(fake, 0)
        theirs.zero_grad()
        loss.backward()
        theirs.step()
        assert model.train_step(batch, ours) == pytest.approx(loss.item(), rel=1e-9)
    assert_same(model.weights, {key: x.detach().numpy() for key, x in w.items()}, 1e-9)


def test_an_objective_computes_only_what_it_needs():
    model, d, g = gan()
    for optimizer, absent, no_backward in (d, "fooled", "g"), (g, "d1", "d1"):
        schedule = model.schedule(gan_batch(), optimizer=optimizer)
        assert {key[0] for key in schedule.trainable} == {"d" if optimizer is d else "g"}
        assert absent not in {step.layer for step in schedule.steps}
        assert no_backward not in {step.layer for step in schedule.steps if step.phase == "backward"}
    model.train_step({"z": gan_batch()["z"]}, g)
    with pytest.raises(FloatingPointError, match="z: this input holds a NaN"):
        model.train_step({"z": np.full((2, 2), np.nan)}, g)


def test_fit_alternates_and_reports_each_objective():
    (fitted, *first), (stepped, d, g), data = gan(), gan(), gan_batch(count=12)
    fitted.optimizer = lb.Alternate(first, steps=[2, 1])
    history = fitted.fit(data, batch_size=2, shuffle=False, validation=data, progress=False)
    losses = [
        stepped.train_step({k: x[2 * i : 2 * i + 2] for k, x in data.items()}, each)
        for i, each in enumerate([d, d, g] * 2)
    ]
    assert_same(fitted.weights, stepped.weights)
    assert history["fooled"] == [pytest.approx(np.mean(losses[2::3]))]
    assert history["true + false"] == [pytest.approx(np.mean(np.delete(losses, [2, 5])))]
    assert history["validation_fooled"] == [pytest.approx(stepped.predict(data)["fooled"].mean())]


def test_one_optimizer_in_two_turns_counts_each_weights_updates():
    model, twin, shared, plain = model_of(), model_of(), lb.Adam(0.1), lb.Adam(0.1)
    turns = [lb.Minimize(None, shared, [name, "stem", "norm"]) for name in ("conv", "scores")]
    for step in range(5):
        model.train_step(images(), lb.Alternate(turns))
        twin.unfreeze("conv", "scores")
        twin.freeze(("scores", "conv")[step % 2])
        plain.load_state(twin, plain.state(twin))  # which forgets every compiled update
        twin.train_step(images(), plain)
    assert_same(model.weights, twin.weights)


@dataclass(eq=False)
class Lars(lb.CustomOptimizer):
    momentum: float = 0.9

    def moments(self):
        return ("velocity",)

    def update(self, weight, gradient, learn_rate, count, velocity):
        velocity = self.momentum * velocity + gradient * (1 + np.linalg.norm(weight)) / count
        return weight - learn_rate * velocity, velocity


def test_an_optimizer_of_ones_own():
    model, optimizer = model_of(), Lars(0.1, weight_decay=0.2)
    weight, velocity = model.weights["conv.kernel"], 0
    for count in 1, 2:
        gradient = model.forward(images()).backward().weights["conv.kernel"] + 0.2 * weight
        weight, velocity = optimizer.update(weight, gradient, 0.1, count, velocity)
        model.train_step(images(), optimizer)
    np.testing.assert_allclose(model.weights["conv.kernel"], weight, rtol=1e-12)


def everything(model):
    shared = lb.Adam(lb.StepDecay(0.05, 2))
    groups = lb.Groups(
        {"conv": None, "*.bias": shared, lb.BatchNormalization: Lars(0.01)}, lb.AdaGrad(), clip_norm=1
    )
    loss = [model.layers["loss"], lb.L2WeightRegularization(0.1, ["conv.kernel"])]
    return lb.Alternate([lb.KFAC(groups), lb.Minimize(loss, shared, model.layers["conv"])], [2, 1])


@pytest.mark.parametrize("how", ["checkpoint", "pickle", "copy", "deepcopy"])
def test_all_of_it_resumes_exactly(how, tmp_path):
    model = model_of()
    optimizer = everything(model)
    for step in range(4):
        model.train_step(images(seed=step), optimizer)
    if how == "checkpoint":
        model.save(tmp_path / "all", optimizer)
        twin = lb.load(tmp_path / "all", ops=[Lars], backend="reference"), None
    elif how == "pickle":
        twin = pickle.loads(pickle.dumps((model, optimizer)))
    else:
        twin = model.copy() if how == "copy" else copy.deepcopy(model), optimizer
    for each, its in [(model, optimizer), twin] * 4:
        each.train_step(images(), its)
    assert_same(twin[0].weights, model.weights)


def test_a_list_of_objectives_is_saved(tmp_path):
    model, *pair = gan()
    for optimizer in pair:
        model.train_step(gan_batch(), optimizer)
    model.save(tmp_path / "gan", pair)
    back = lb.load(tmp_path / "gan", backend="reference")
    assert [back.train_step(gan_batch(), x) for x in [*back.optimizer] * 2] == [
        model.train_step(gan_batch(), x) for x in pair * 2
    ]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_groups_and_objectives_under_zero(stage):
    def train(comm=None):
        model = model_of(comm=comm, parallel_strategy=comm and lb.ParallelStrategy(zero_stage=stage))
        first, second = everything(model)
        for step in range(4):
            model.train_step(images(seed=step), lb.Alternate([first.optimizer, second]))
        return model.gather_weights() | first.optimizer.state(model)

    for weights in lb.simulate(3, train):
        assert_same(weights, train(), 1e-8)


def test_all_of_it_on_ranks():
    def train(comm=None):
        model = model_of(comm=comm)
        optimizer = everything(model)
        for step in range(4):
            model.train_step(images(seed=step), optimizer)
        return model.gather_weights()

    for weights in lb.simulate(2, train):
        assert_same(weights, train(), 1e-8)


def test_ranks_must_take_the_same_objective():
    def train(comm):
        model = gan(comm=comm)[0]
        model.train_step(gan_batch(), lb.Minimize(("true", "false")[comm.rank], lb.SGD(), "d1"))

    with pytest.raises(lb.parallel.RankError, match="disagree about the call"):
        lb.simulate(2, train)


@pytest.mark.parametrize("result", [np.nan, "shape"])
def test_when_one_group_fails_no_group_moves(result):
    class Broken(lb.CustomOptimizer):
        def update(self, weight, gradient, learn_rate, count):
            return weight[1:] if result == "shape" else weight * result

    model = model_of()
    optimizer = lb.Groups({"conv": lb.Adam()}, Broken(0.1))
    before = dict(model.weights) | optimizer.state(model)
    with pytest.raises((FloatingPointError, ValueError), match=r"stem.kernel: Broken.update"):
        model.train_step(images(), optimizer)
    assert_same(dict(model.weights) | optimizer.state(model), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lb.Groups({"*.bais": None}, lb.SGD()), r"no layer or weight is called '\*.bais'"),
        (lambda: lb.Groups({"image": None}, lb.SGD()), "image has no weights"),
        (lambda: lb.Groups({3: None}, lb.SGD()), "weights are chosen by"),
        (lambda: lb.Groups({"conv": lb.KFAC(lb.SGD())}, None), "go around Groups"),
        (lambda: lb.Minimize("los", lb.SGD()), "no layer is called 'los'"),
        (lambda: lb.Minimize("scores", lb.SGD()), "one value per sample"),
        (lambda: lb.Alternate([lb.SGD()], [1, 2]), "a count for each"),
        (lambda: lb.RMSprop(alpha=0.9), "write decay_rate"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model_of().train_step(images(), make())
