"""ONNX's own tests of every operator that we read. A refusal is allowed, a wrong answer is not."""

import importlib
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import lbref as lb
from lbref.formats.onnx.evaluation import OPERATORS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cases():
    """With the functions' expansions too, where those use only our operators."""
    with warnings.catch_warnings(action="ignore"):
        every = importlib.import_module("onnx.backend.test.case.node").collect_testcases(None)
    return [case for case in every if is_ours(case)]


def is_ours(case):
    operators = {node.op_type for node in case.model.graph.node}
    plain = all(isinstance(x, np.ndarray | np.generic) for part in case.data_sets[0] for x in part)
    random = "training_dropout" in case.name or any("Random" in name for name in operators)
    # These ask log(1 + tiny) for digits that the sum, as their own graph spells it out, has rounded away.
    unattainable = "small_log_probability" in case.name and "Log" in operators
    return plain and operators <= OPERATORS and not random and not unattainable


def with_constants(case, first):
    """The model with its inputs from that position on as initializers, and the data for the others."""
    proto = onnx.ModelProto()
    proto.CopyFrom(case.model)
    given = [(x.name, np.asarray(values)) for x, values in zip(proto.graph.input, case.data_sets[0][0])]
    proto.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in given[first:])
    return proto, dict(given[:first])


def append(proto, operator, inputs, output, position=None, **attributes):
    nodes = proto.graph.node
    nodes.insert(
        len(nodes) if position is None else position,
        helper.make_node(operator, inputs, [output], **attributes),
    )


def as_given(case, expected):
    return *with_constants(case, 99), expected


def with_weights(case, expected):
    return *with_constants(case, 1), expected


def all_constant(case, expected):
    """No axis is then the batch's. Each of two samples gets a copy of the result."""
    (proto, _), data = with_constants(case, 0), {}
    for i, (y, values) in enumerate(zip(proto.graph.output, expected)):
        data[f"zero{i}"] = np.zeros((2, *[1] * values.ndim), "f")
        proto.graph.input.append(helper.make_tensor_value_info(f"zero{i}", 1, [None, *[1] * values.ndim]))
        append(proto, "Cast", [y.name], f"real{i}", to=1)
        append(proto, "Add", [f"real{i}", f"zero{i}"], f"copies{i}")
        y.name = f"copies{i}"
    return proto, data, [np.stack([y, y]) for y in expected]


def merged(case, expected):
    """The whole of the first input is one sample, so the batch is merged with another axis."""
    proto, data = with_constants(case, 1)
    for name, values in data.items():
        kind = proto.graph.input[0].type.tensor_type.elem_type
        proto.graph.input[0].CopyFrom(helper.make_tensor_value_info("sample", kind, [1, *values.shape]))
        proto.graph.initializer.append(numpy_helper.from_array(np.array(values.shape, int), "own shape"))
        append(proto, "Reshape", ["sample", "own shape"], name, 0)
    for i, (y, values) in enumerate(zip(proto.graph.output, expected)):
        proto.graph.initializer.append(numpy_helper.from_array(np.array([1, *values.shape]), f"shape{i}"))
        append(proto, "Reshape", [y.name, f"shape{i}"], f"sample{i}")
        y.name = f"sample{i}"
    samples = dict(zip(["sample"], [np.stack([x, x]) for x in data.values()]))
    return proto, samples, [np.stack([y, y]) for y in expected]


def check(case, posed):
    proto, data, expected = posed(case, list(map(np.asarray, case.data_sets[0][1])))
    model = lb.import_onnx(proto, batch_axes={"sample": 0} if "sample" in data else None, backend="reference")
    results = model.predict(data)
    for y, values in zip(proto.graph.output, expected, strict=True):
        if posed is merged:  # of several axes of size 1, any may be taken for the batch's
            values = np.moveaxis(values, 0, model.layers[y.name].batch_axis)
        assert results[y.name].shape == values.shape
        rounding = {"float16": 2**-8, "bfloat16": 2**-6}.get(values.dtype.name, 0)  # we compute in float32
        np.testing.assert_allclose(results[y.name], values.astype(float), max(case.rtol, rounding), case.atol)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("posed", "least"), [(as_given, 500), (with_weights, 630), (all_constant, 960), (merged, 740)]
)
def test_none_is_wrong(cases, posed, least):
    right, wrong = 0, []
    for case in cases:
        try:
            check(case, posed)
            right += 1
        except NotImplementedError:
            continue
        except (ValueError, AssertionError) as error:
            # An axis that is declared to be 0 long is read as a free one, and not every layer takes it empty.
            if isinstance(error, AssertionError) or all(
                np.size(x) for part in case.data_sets[0] for x in part
            ):
                wrong.append(f"{case.name}: {' '.join(str(error).split())[:200]}")
    assert wrong == [] and right >= least, (right, wrong)
