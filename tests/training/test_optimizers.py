import pytest

import lbref as lb
from tests.networks import TorchClassifier, assert_same, classifier, images

PAIRS = {
    "plain": (lambda: lb.SGD(0.1), "SGD", {"lr": 0.1}),
    "momentum": (
        lambda: lb.SGD(0.1, 0.9, weight_decay=0.01),
        "SGD",
        {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    ),
    "nesterov": (
        lambda: lb.SGD(0.1, 0.9, nesterov=True),
        "SGD",
        {"lr": 0.1, "momentum": 0.9, "nesterov": True},
    ),
    "clipped": (lambda: lb.SGD(0.1, 0.5, clip_norm=0.3), "SGD", {"lr": 0.1, "momentum": 0.5}),
    "adam": (lambda: lb.Adam(0.01, 0.8, 0.9, 1e-3), "Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3}),
    "adamw": (
        lambda: lb.Adam(0.01, eps=1e-3, adamw_weight_decay=0.2),
        "AdamW",
        {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.2},
    ),
    "rmsprop": (lambda: lb.RMSprop(eps=1e-2), "RMSprop", {"eps": 1e-2}),
    "rmsprop, momentum": (
        lambda: lb.RMSprop(0.003, 0.9, 1e-2, 0.5, weight_decay=0.1),
        "RMSprop",
        {"lr": 0.003, "alpha": 0.9, "eps": 1e-2, "momentum": 0.5, "weight_decay": 0.1},
    ),
    "rmsprop, centered": (
        lambda: lb.RMSprop(0.003, 0.7, 1e-2, centered=True),
        "RMSprop",
        {"lr": 0.003, "alpha": 0.7, "eps": 1e-2, "centered": True},
    ),
    "adagrad": (
        lambda: lb.AdaGrad(0.05, 1e-3, 0.1, weight_decay=0.1),
        "Adagrad",
        {"lr": 0.05, "eps": 1e-3, "initial_accumulator_value": 0.1, "weight_decay": 0.1},
    ),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 2e-5)])
def test_training_matches_pytorch(torch, name, dtype, tolerance):
    """One layer is frozen for the first steps, so its state starts later than the others'."""
    make, kind, settings = PAIRS[name]
    model, ours = lb.Model(*classifier(), dtype=dtype), make()
    twin = TorchClassifier(torch, model.weights)
    theirs = getattr(torch.optim, kind)(twin.trainable, **settings)
    for step in range(5):
        (model.freeze if step < 2 else model.unfreeze)("conv")
        for key in ("conv.kernel", "conv.bias"):
            twin.weights[key].requires_grad_(step >= 2)
        theirs.zero_grad()
        loss = twin.loss(images(seed=step))
        loss.backward()
        if ours.clip_norm:
            assert torch.nn.utils.clip_grad_norm_(twin.trainable, ours.clip_norm) > ours.clip_norm
        theirs.step()
        assert model.train_step(images(seed=step), ours) == pytest.approx(loss.item(), rel=tolerance)
    assert_same(model.weights, twin.arrays(), tolerance)


def test_learn_rates_match_pytorch(torch):
    schedulers = torch.optim.lr_scheduler
    for ours, make in [
        (lb.StepDecay(0.5, 3, 0.2), lambda o: schedulers.StepLR(o, 3, 0.2)),
        (lb.CosineDecay(0.5, 10, final=0.1), lambda o: schedulers.CosineAnnealingLR(o, 10, 0.1)),
    ]:
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
        theirs = make(optimizer)
        for step in range(11):
            assert ours(step) == pytest.approx(theirs.get_last_lr()[0])
            optimizer.step()
            theirs.step()
    assert [lb.CosineDecay(1, 4, warmup=2)(step) for step in range(6)] == pytest.approx(
        [0.5, 1, 1, 0.5, 0, 0]
    )


def test_a_function_of_the_step_equals_setting_the_rate_by_hand(backend):
    scheduled, manual = (lb.Model(*classifier(), backend=backend) for _ in range(2))
    falling, optimizer = lb.SGD(lambda step: 0.1 / (step + 1), 0.9), lb.SGD(momentum=0.9)
    for step in range(3):
        optimizer.learn_rate = 0.1 / (step + 1)
        manual.train_step(images(), optimizer)
        scheduled.train_step(images(), falling)
    assert_same(scheduled.weights, manual.weights)


def test_state_moves_to_another_model(backend):
    model, optimizer = lb.Model(*classifier(dropout=True), backend=backend), lb.Adam(lb.StepDecay(0.01, 1))
    model.train_step(images(), optimizer)
    resumed = model.copy()
    optimizer.load_state(resumed, optimizer.state(model))
    for each in (model, resumed):
        each.train_step(images(seed=1), optimizer)
    assert_same(resumed.weights, model.weights)
    with pytest.raises(ValueError, match="lacks or adds"):
        lb.SGD(momentum=0.9).load_state(model, optimizer.state(model))


@pytest.mark.parametrize(
    "make",
    [
        lambda: lb.SGD(-0.1),
        lambda: lb.SGD(float("nan")),
        lambda: lb.SGD("0.1"),
        lambda: lb.SGD(momentum=1),
        lambda: lb.SGD(clip_norm=0),
        lambda: lb.Adam(beta2=1),
        lambda: lb.Adam(eps=0),
        lambda: lb.CosineDecay(0.1, steps=5, warmup=5),
    ],
)
def test_bad_settings(make):
    with pytest.raises(ValueError, match="must be"):
        make()
