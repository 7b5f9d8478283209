"""The teaching version of the gradient check, held to the real one."""

import inspect

import pytest

from lbref.ops.base import as_tuple
from lbref.verify import gradcheck, simple_gradcheck
from lbref.verify.gallery import BUGS


def as_functions(op, inputs):
    """The op's first output as a function of its floating-point inputs, and those inputs."""
    real = [i for i, x in enumerate(inputs) if x is not None and x.dtype.kind == "f"]

    def run(arrays):
        given = dict(zip(real, arrays))
        y, saved = op.forward(*[given[i].copy() if i in given else x for i, x in enumerate(inputs)])
        return as_tuple(y), saved

    def backward(dy, *arrays):
        (_, *others), saved = run(arrays)
        gradients = as_tuple(op.backward(saved, dy.copy(), *[0 * y for y in others]))
        return [0 * x if gradients[i] is None else gradients[i] for i, x in zip(real, arrays)]

    return (lambda *arrays: run(arrays)[0][0]), backward, *[inputs[i] for i in real]


@pytest.mark.parametrize(
    "name",
    ["SlightlyWrongBias", "MeanForSum", "LostMinus", "RepeatedIndex", "DroppedRemainder", "LostLastRow"],
)
def test_both_give_each_gradient_the_same_verdict(name):
    bug = BUGS[name]
    for op in bug.op, bug.reference:
        arguments = as_functions(op, bug.inputs)
        verdicts = [error < 1e-6 for error in simple_gradcheck(*arguments)]
        assert verdicts == [check.passed for check in gradcheck(*arguments, explain=False)]
        assert all(verdicts) == (op is bug.reference)


def test_it_fits_on_one_screen():
    assert len(inspect.getsourcelines(simple_gradcheck)[0]) <= 30
