"""Every op and layer against every feature. What lacks one must be listed here, with the reason."""

import dataclasses
import functools

import numpy as np
import pytest

import lbref as lb
import lbref_cudnn
from lbref import ops
from lbref.backend import Problem, Spec, Unsupported
from lbref.backend.movement import MOVERS
from lbref.formats import onnx, prototext, records
from lbref.layers import Graph, Network, Tensor
from lbref.ops import int8
from lbref.schedule.compile.trial import contradictions
from lbref.verify import select
from lbref_onednn import native
from tests.conftest import available
from tests.formats.samples import SAMPLES

FAMILIES = {ops.Chain, ops.Formula, ops.Recurrent, ops.Signature, int8.Coding}
EXPORTED = [*vars(ops).values(), *vars(int8).values()]
OPS = {x for x in EXPORTED if isinstance(x, type) and dataclasses.is_dataclass(x) and x not in FAMILIES}
LAYERS = {x for x in vars(lb).values() if isinstance(x, type) and issubclass(x, lb.Layer)} - {lb.Layer}


@functools.cache
def nodes(kind):
    """Each case of an op that has entries, as a node."""
    found = []
    for case in (case for case in select() if type(case.op) is kind):
        inputs, graph = case.draw("float32"), Graph()
        if all(x is None or x.size for x in inputs):
            graph.add(case.op, *[x if x is None else Tensor("", x.shape, x.dtype) for x in inputs], layer="")
            found += [(case, node) for node in graph.nodes if 0 not in node.outputs[0].shape]
    return found


def is_run_by(name, kind):
    """By a kernel of that very backend, for some case. A twin that always declines does not count."""
    backend = lb.get_backend(available(name))
    for case, node in nodes(kind):
        specs = [x and Spec(x.shape, x.dtype) for x in node.inputs]
        for training in {case.training, False}:
            try:
                if backend.plan(Problem.of(case.op, specs, training)).backend.name == name:
                    return True
            except Unsupported:
                continue
    return False


def splits_as_declared(kind):
    for case, node in sorted(nodes(kind), key=lambda pair: np.prod(pair[1].outputs[0].shape))[:8]:
        if not (node.axes and node.axes.splittable):
            return False
        with np.errstate(all="ignore"):
            assert not list(contradictions(case.op, case.draw())), case
    return True


def is_sampled(kind):
    return any(type(layer) is kind for make in SAMPLES.values() for layer in Network(make()).names)


def names(text):
    return set(text.split())


#: Each feature's subjects, its test, and for each reason those that lack it.
FEATURES = {
    "cases": (OPS, nodes, {}),
    "numba": (OPS, functools.partial(is_run_by, "numba"), {}),
    "onednn": (
        OPS,
        functools.partial(is_run_by, "onednn"),
        {
            "oneDNN has no such primitive, or none that keeps a NaN, so numba runs it": names(
                "CumulativeSum Gather Scatter TopK "
                "AdamUpdate ArgMax Broadcast CarryNaNs CategoricalAccuracy ChannelwiseScaleBias "
                "CrossEntropy Dropout Elu Embedding EntrywiseScaleBias LogSoftmax MeanSquaredError Moments "
                "CorrectVariance NegativeLogLikelihood Objective Quantize RunningAverage SGDUpdate "
                "SoftmaxCrossEntropy SquaredNorm AdaGradUpdate RMSpropUpdate RandomUniform "
                "BinaryCrossEntropy SigmoidBinaryCrossEntropy MeanAbsoluteError Attention Rotary DropoutMask"
            ),
            "only recent versions of oneDNN have a primitive, so numba runs it": names(
                "GroupMean GroupMoments GroupNorm GroupNormalize RMSNorm"
            ),
            "numba generates its loop from the table of formulas": {
                kind.__name__ for kind in (*ops.FORMULAS, ops.Composite)
            }
            - names("Add Gelu LeakyRelu Multiply Relu Scale Sigmoid Sum Tanh"),
        },
    ),
    # Planning takes a GPU or its stand-in, so tests/cudnn shows that these twins do not decline.
    "cudnn": (
        OPS,
        lambda kind: kind in MOVERS or any(lbref_cudnn.twins.matching((kind,))),
        {"int8 is for CPUs": names("CarryNaNs Int8LSTM Quantize")},
    ),
    "splitting": (OPS, splits_as_declared, {"each term is summed where it is": names("Objective")}),
    "cost": (
        OPS,
        lambda kind: all(n.axes and n.axes.terms() for _, n in nodes(kind)),
        {"it has no product": names("Objective")},
    ),
    "checkpoint": (LAYERS, lambda kind: kind in records.LAYERS.values() and is_sampled(kind), {}),
    "onnx": (LAYERS, onnx.WRITTEN.__contains__, {"it holds code": names("Apply")}),
    "prototext": (
        LAYERS,
        prototext.WRITTEN.__contains__,
        {"it holds code": names("Apply"), "LBANN has no such layer": names("LSTM RNN TopK")},
    ),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_what_lacks_a_feature_is_stated(feature):
    subjects, has, stated = FEATURES[feature]
    assert len(subjects) > 30
    if feature == "onednn" and available(feature) and not native.has_vnni():
        stated = stated | {"its sums of bytes would saturate on this CPU": names("Int8LSTM")}
    assert " ".join(sorted(kind.__name__ for kind in subjects if not has(kind))) == " ".join(
        sorted(set().union(*stated.values()))
    )
