"""JAX functions, with and without a ``custom_vjp``."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import lbref as lb
from tests.conftest import optional

jax = optional("jax")
jnp = jax.numpy


def normal(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), dtype)


def rms_norm(x, gain, epsilon=1e-6):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + epsilon) * gain).astype(x.dtype)


def fused(factor):
    @jax.custom_vjp
    def kernel(x, gain):
        return rms_norm(x, gain)

    def backward(saved, dy):
        dx, dgain = jax.vjp(rms_norm, *saved)[1](dy)
        return dx, factor * dgain

    kernel.defvjp(lambda x, gain: (rms_norm(x, gain), (x, gain)), backward)
    return kernel


def test_gradcheck_of_a_custom_vjp_is_in_float64_and_leaves_x64_off():
    x, gain = normal(3, 4), normal(4)
    report = lb.gradcheck(fused(1), x, gain)
    assert report.passed and report.kernel == "jax:kernel"
    assert [c.name for c in lb.gradcheck(fused(1.0001), x, gain, explain=False).failures] == ["dgain"]
    assert not jax.config.jax_enable_x64 and jnp.ones(1).dtype == "float32"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_compare(dtype):
    x, gain = normal(3, 4, dtype=dtype), normal(4, dtype=dtype)
    report = lb.compare(rms_norm, x, gain, kernel=jax.jit(fused(1)))
    assert report.passed and report.method.startswith(dtype)
    report = lb.compare(rms_norm, x, gain, kernel=jax.jit(fused(1.3)), explain=False)
    assert [check.name for check in report.failures] == ["dgain"]


def test_the_reference_is_float64_inside_loops_and_branches():
    def reference(x):
        def step(total, row):
            return total + jax.lax.cond(row[0] > 0, jnp.tanh, jnp.sin, row.astype(jnp.float32)), None

        return jax.lax.scan(step, jnp.zeros(4, jnp.float32), x)[0]

    def exact(x):
        return np.where(x[:, :1] > 0, np.tanh(x), np.sin(x)).sum(0)

    x = np.random.default_rng(0).normal(size=(3, 4))
    report = lb.compare(reference, x, kernel=exact, training=False)
    assert report.passed and report["y"].error < 1e-15
    lb.gradcheck(reference, x).require()


class Layer(NamedTuple):
    matrix: jax.Array
    bias: jax.Array


def test_pytrees_labels_keys_and_constants():
    def loss(params, x, labels, key, rate):
        scores = x @ params["out"].matrix + params["out"].bias
        scores *= jax.random.uniform(key, scores.shape, "float32") > rate
        return {"loss": -jax.nn.log_softmax(scores)[jnp.arange(3), labels].mean(), "best": scores.argmax(1)}

    inputs = {"out": Layer(normal(4, 5), normal(5))}, normal(3, 4), jnp.array([0, 4, 2]), jax.random.key(0)
    report = lb.gradcheck(loss, *inputs, rate=0.2)
    assert report.passed and list(report.margins) == ["dparams.out.matrix", "dparams.out.bias", "dx"]
    lb.compare(loss, *inputs, kernel=jax.jit(loss), rate=0.2).require()


def test_a_function_that_branches_on_its_values():
    lb.gradcheck(lambda x: jnp.sin(x) if x[0] > 0 else jnp.cos(x), normal(4)).require()


def test_each_side_may_be_in_another_library(torch):
    x = normal(3, 4)
    for given in x, np.array(x), torch.tensor(np.array(x)):
        assert list(lb.compare(torch.tanh, given, kernel=jnp.tanh).margins) == ["y", "dx0"]
        assert lb.compare(jnp.tanh, given, kernel=torch.tanh).passed
        assert lb.compare(jnp.tanh, given, kernel=torch.sin, explain=False).verdict == "fail"
    assert "Only the forward pass" in str(lb.compare(np.tanh, x, kernel=jnp.tanh))


def test_a_reproducer_runs():
    kernel = partial(jnp.multiply, 2.5)
    report = lb.compare(lambda x: 2 * x, normal(2, dtype="bfloat16"), kernel=kernel)
    exec(report.reproducer, scope := {"reference": lambda x: 2 * x, "kernel": kernel})
    assert scope["report"].verdict == "fail" and scope["report"].method == report.method
