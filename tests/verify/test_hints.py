"""Hints for the mistakes of a derivation, and for a missing keyword."""

import numpy as np
import pytest

import lbref as lb


def norm(centre):
    def forward(x, gain):
        x = x - centre * x.mean(axis=1, keepdims=True)
        return gain * x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6)

    def backward_with(dx):
        def backward(dy, x, gain):
            x = x - centre * x.mean(axis=1, keepdims=True)
            r = 1 / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6)
            return dx(dy=dy, du=dy * gain, gain=gain, r=r, u=r * x, x=x), (dy * r * x).sum(axis=0)

        return backward

    return forward, backward_with


def mean(x):
    return x.mean(axis=1, keepdims=True)


RMS = {
    "forgotten path: y depends on the other entries of x": lambda r, du, **_: r * du,
    "sum against mean: the sum of 7": lambda r, du, u, **_: (
        r * (du - u * (du * u).sum(axis=1, keepdims=True))
    ),
    "forgotten factor of gain": lambda r, dy, u, **_: r * (dy - u * mean(dy * u)),
    "forgotten factor: all that comes back": lambda du, u, **_: du - u * mean(du * u),
    "forgotten factor of gain: what backward passes": lambda r, dy, du, u, **_: r * (du - u * mean(dy * u)),
    "forgotten factor: what backward passes": lambda r, du, u, x, **_: r * (du - x * mean(du * u)),
    "forgotten factor of gain, or a misplaced": lambda r, dy, u, gain, **_: (
        gain * r * (dy - u * mean(dy * u))
    ),
    "wrong sign: what backward passes": lambda r, du, u, **_: r * (du + u * mean(du * u)),
}
LAYER = {
    "forgotten path: y depends on the mean of x": lambda r, du, u, **_: r * (du - u * mean(du * u)),
    "forgotten path: y depends on the variance of x": lambda r, du, **_: r * (du - mean(du)),
    "sum against mean": lambda r, du, u, **_: r * (du - 7 * mean(du) - u * mean(du * u)),
}


@pytest.mark.parametrize("hint", [*RMS, *LAYER])
def test_mistakes_in_a_norms_dx(hint):
    forward, backward_with = norm(centre=hint in LAYER)
    right = backward_with(lambda r, du, u, **_: r * (du - (hint in LAYER) * mean(du) - u * mean(du * u)))
    wrong = backward_with((RMS | LAYER)[hint])
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x, gain = 2 * rng.normal(size=(5, 7)), rng.normal(size=7)
        assert lb.gradcheck(forward, wrong, x, gain)["dx"].hint.startswith(hint)
        report = lb.compare((forward, right), x, gain, kernel=(forward, wrong), dtype="float32")
        assert report["dx"].hint.startswith(hint)


def test_a_large_tensor_gets_the_hint_too(rng):
    forward, backward_with = norm(centre=False)
    report = lb.gradcheck(
        forward, backward_with(lambda r, du, **_: r * du), rng.normal(size=(64, 48)), np.ones(48)
    )
    assert "forgotten path" in report["dx"].hint


@pytest.mark.parametrize(
    ("forward", "backward", "hint"),
    [
        (lambda x: x + np.sin(x), lambda dy, x: dy * np.cos(x), "forgotten path: it lacks dy itself"),
        (lambda x: x * np.tanh(x), lambda dy, x: dy * np.tanh(x), "forgotten path: it takes y / x"),
        (lambda x: np.sin(2.5 * x), lambda dy, x: dy * np.cos(2.5 * x), "forgotten factor"),
        (lambda x: x.mean(), lambda dy, x: dy + 0 * x, "sum against mean: the sum of 12 terms"),
    ],
)
def test_other_derivations(forward, backward, hint, rng):
    assert hint in lb.gradcheck(forward, backward, rng.normal(size=(3, 4)))["dx"].hint


def through_pointers(function, dtype):
    """What a C function does: it takes the arrays' memory for ``dtype``. Here, overrunning it raises."""

    def call(*arrays):
        y = np.zeros_like(arrays[-1])
        if y.itemsize < np.dtype(dtype).itemsize:
            pytest.fail("this would have corrupted the heap")
        result, *inputs = (x.reshape(-1).view(dtype)[: x.size] for x in (y, *arrays))
        result[...] = function(*inputs)
        return y

    return call


def refusing(function):
    def call(*arrays):
        np.ctypeslib.ndpointer("float32").from_param(arrays[0])
        return function(*arrays)

    return call


def converting(function):
    return lambda *arrays: function(*[x.astype("float32") for x in arrays]).astype(arrays[0].dtype)


def tanh_backward(dy, x):
    return dy * (1 - np.tanh(x) ** 2)


@pytest.mark.parametrize("given", ["float32", "float64"])
@pytest.mark.parametrize("wrap", [refusing, converting, lambda f: through_pointers(f, "float32")])
def test_float32_code_is_told_the_keyword(wrap, given, rng):
    pair, x = (wrap(np.tanh), wrap(tanh_backward)), rng.normal(size=(3, 4)).astype(given)
    try:
        told = str(lb.gradcheck(pair, x))
    except TypeError as error:
        told = str(error)
    assert 'dtype="float32"' in told
    assert ('dtype="float32"' in str(lb.compare(lb.ops.Tanh(), x, kernel=pair))) == (given == "float64")
    assert lb.gradcheck(pair, x, dtype="float32") and lb.compare(
        lb.ops.Tanh(), x, kernel=pair, dtype="float32"
    )


@pytest.mark.parametrize("factor", [1.0001, 2])
def test_wrong_float64_code_is_neither_told_that_nor_given_float32(factor, rng):
    wrong = through_pointers(lambda dy, x: factor * tanh_backward(dy, x), "float64")
    pair, x = (through_pointers(np.tanh, "float64"), wrong), rng.normal(size=(3, 4))
    for report in (
        lb.gradcheck(pair, x),
        lb.gradcheck(pair, x.astype("float32")),
        lb.compare(lb.ops.Tanh(), x, kernel=pair),
    ):
        assert report.verdict == "fail" and "float32" not in str(report)


@pytest.mark.parametrize("kernel", [np.tanh, (np.tanh, None)])
def test_a_kernel_with_no_backward_is_told_the_keyword(kernel, rng):
    report = lb.compare(lb.ops.Tanh(), rng.normal(size=(3, 4)), kernel=kernel)
    assert report.verdict == "unsupported" and report["y"].passed and "training=False" in str(report)
