"""Graphs that compute with the batch size and with free lengths, and that merge the batch with other axes."""

import numpy as np
import pytest

import lbref as lb
from lbref.formats.onnx import sizes
from tests.formats.test_onnx_export import runtime
from tests.formats.test_onnx_import import graph, normal, one
from tests.networks import assert_same

CONSTANTS = {"zero": 0, "one": 1, "first": [0], "second": [1], "last": [-1], "two": [2], "four": [4]}
SIZES = "n = Shape<end=1>(x)  t = Shape<start=1, end=2>(x)  N = Squeeze(n)  T = Squeeze(t) "


def free(nodes, **constants):
    return one(SIZES + nodes, "n, t, 4", **CONSTANTS, **constants)


GRAPHS = {
    "heads_in_the_batch": free(
        """a = Transpose<perm=[1, 0, 2]>(x)  m = Mul(n, two)  s = Concat<axis=0>(t, m, two)  b = Reshape(a, s)
        q = Transpose<perm=[1, 0, 2]>(b)  k = Transpose<perm=[1, 2, 0]>(b)  p = MatMul(q, k)
        r = Concat<axis=0>(n, last, t, t)  y = Reshape(p, r)"""
    ),
    "time_before_the_batch": free(
        """a = Transpose<perm=[1, 0, 2]>(x)  b = Flatten<axis=2>(a)  c = Gemm(b, w, bias)  d = Add(c, b)
        s = Concat<axis=0>(t, last, four)  y = Reshape(d, s)""",
        w=normal(4, 4),
        bias=normal(4),
    ),
    "repeated_for_each_head": free(
        "r = Concat<axis=0>(two, second, second)  a = Tile(x, r)"
        "  s = Concat<axis=0>(two, n, last)  y = Reshape(a, s)"
    ),
    "position_table": free("p = Slice(table, first, t, second)  y = Add(x, p)", table=normal(1, 9, 4)),
    "end_of_a_table": free(
        "m = Neg(t)  p = Slice(table, m, far, first)  y = Add(x, p)", table=normal(9, 4), far=[2**63 - 1]
    ),
    "all_but_the_last": free("e = Sub(t, second)  y = Slice(x, first, e, second)"),
    "the_last": free("e = Sub(T, one)  y = Gather<axis=1>(x, e)"),
    "divided_by_the_length": free("f = Cast<to=1>(t)  r = Sqrt(f)  y = Div(x, r)"),
    "positions_from_two": free(
        "e = Add(T, start)  p = Range(start, e, one)  f = Cast<to=1>(p)"
        "  c = Unsqueeze(f, second)  y = Mul(x, c)",
        start=2,
    ),
    "one_step_of_each_sample": free(
        """f = Gather<axis=2>(x, zero)  best = ArgMax<axis=1, keepdims=1>(f)  r = Range(zero, N, one)
        rows = Unsqueeze(r, second)  i = Concat<axis=1>(rows, best)  y = GatherND(x, i)"""
    ),
    "causal_mean": free(
        """s = Concat<axis=0>(t, t)  ones = ConstantOfShape<value=float[1] {1}>(s)  m = Trilu<upper=0>(ones)
        y = MatMul(m, x)"""
    ),
    "pairs_flattened_and_back": free(
        """k = Transpose<perm=[0, 2, 1]>(x)  p = MatMul(x, k)  f = Flatten(p)  e = Softmax(f)  s = Shape(p)
        y = Reshape(e, s)"""
    ),
    "pixel_shuffle": free(
        "a = Transpose<perm=[0, 2, 1]>(x)  b = Unsqueeze(a, last)  c = Unsqueeze(a, two)  d = Add(b, c) "
        'y = DepthToSpace<blocksize=2, mode="CRD">(d)'
    ),
    "lengths": free(
        "a = Transpose<perm=[1, 0, 2]>(x)  e = Sub(t, second)  l = Expand(e, n)  y = ReverseSequence(a, l)"
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_any_batch_and_length_match_onnx_runtime(name):
    model, run = lb.import_onnx(GRAPHS[name], backend="reference"), runtime(GRAPHS[name].SerializeToString())
    for shape in (1, 2, 4), (2, 2, 4), (3, 7, 4):
        batch = {"x": normal(*shape)}
        assert model.predict(batch)["y"].shape == run(batch)["y"].shape
        assert_same(model.predict(batch), run(batch), 1e-5)


def test_a_length_that_tracing_has_fixed_is_fixed():
    assert lb.import_onnx(free("y = Add(x, table)", table=normal(5, 4))).layers["x"].dims == (5, 4)


def test_inputs_whose_lengths_share_a_name_may_differ():
    text = """(float[n, t] x, float[n, t] z) => (float[n, ?, ?] y) {
        s = Shape<start=1>(z)  count = Squeeze(s)  r = Range(zero, count, one)  f = Cast<to=1>(r)
        c = Unsqueeze(x, last)  y = Add(c, f) }"""
    model = lb.import_onnx(graph(text, **CONSTANTS), backend="reference")
    assert model.predict({"x": np.zeros((1, 2)), "z": np.zeros((1, 3))})["y"].tolist() == [[[0, 1, 2]] * 2]


def test_an_index_into_another_sample_is_an_error():
    proto = free("r = Range(zero, N, one)  i = Mul(r, zero)  y = Gather(x, i)")
    with pytest.raises(ValueError, match="indices"):
        lb.import_onnx(proto, backend="reference").predict(normal(2, 3, 4))


def random_moves(rng, batch):
    """Reshapes, transposes and softmaxes of (batch, 2, 3, 4), and last a reshape to (batch, 24)."""
    nodes, shape, constants = ["h0 = Identity(x)"], [batch, 2, 3, 4], {"end": [batch, 24]}
    for i in range(5):
        kind = rng.choice(["Reshape", "Transpose", "Softmax"], p=[0.45, 0.4, 0.15])
        if kind == "Reshape":
            factors = [
                p for size in shape for p in {4: (2, 2), 6: (2, 3), 8: (2, 4), 12: (3, 4)}.get(size, [size])
            ]
            cuts = np.sort(rng.integers(len(factors) + 1, size=rng.integers(1, 4)))
            shape = constants[f"s{i}"] = [int(np.prod(part)) for part in np.split(factors, cuts)]
            nodes.append(f"h{i + 1} = Reshape(h{i}, s{i})")
        elif kind == "Transpose":
            order = rng.permutation(len(shape)).tolist()
            shape = [shape[axis] for axis in order]
            nodes.append(f"h{i + 1} = Transpose<perm={order}>(h{i})")
        else:
            nodes.append(f"h{i + 1} = Softmax<axis={rng.integers(len(shape))}>(h{i})")
    return one(" ".join(nodes) + " y = Reshape(h5, end)", f"{batch}, 2, 3, 4", **constants)


@pytest.mark.parametrize("batch", [1, 2, 5])
def test_random_moves_are_right_or_refused(batch, rng):
    right = 0
    for _ in range(100):
        proto, x = random_moves(rng, batch), normal(2 * batch, 2, 3, 4)
        try:
            model = lb.import_onnx(proto, backend="reference")
        except NotImplementedError:
            continue
        run, right = runtime(proto.SerializeToString()), right + 1
        expected = np.concatenate([run({"x": half})["y"] for half in np.split(x, 2)])
        assert_same(model.predict(x), {"y": expected}, 1e-6)
    assert right > 15


def test_sizes_compute_as_numbers_do(rng):
    n, t = sizes.BATCH, sizes.symbol("t")
    known = [n, t, 2 * t, n * t, t + 1, n * (t + 1), t - 1, np.int64(1), np.int64(2)]
    functions = sizes.COMPARISONS | {
        "Max": max,
        "Min": min,
        "Div": np.divide,
        "Mod": np.mod,
        "Sub": np.subtract,
    }
    exact = 0
    for name, function in functions.items():
        for a, b in ((a, b) for a in known for b in known if sizes.free([a, b])):
            y = sizes.computed(name, a, b)
            if "(" not in str(y):
                exact += 1
                for values in {"batch": 1, "t": 2}, {"batch": 3, "t": 7}, {"batch": 4, "t": 2}:
                    assert sizes.substituted(y, values) == function(
                        *[sizes.substituted(x, values) for x in (a, b)]
                    )
    assert exact > 250 and sizes.quotient(n * (t + 1) * (t + 1), t + 1) == n * t + n


SPELLED_OUT = {
    lb.Silu: "s = Sigmoid(x)  y = Mul(s, x)",
    lb.Gelu: "d = Div(x, root)  e = Erf(d)  a = Add(e, unit)  m = Mul(x, a)  y = Mul(m, half)",
    lb.LayerNorm: """m = ReduceMean(x, last)  c = Sub(x, m)  p = Mul(c, c)  v = ReduceMean(p, last)
        e = Add(v, half)  s = Sqrt(e)  d = Div(c, s)  g = Mul(d, gain)  y = Add(g, bias)""",
    lb.ScaledDotProductAttention: """k = Transpose<perm=[0, 2, 1]>(x)  s = MatMul(x, k)  d = Div(s, root)
        p = Softmax(d)  y = MatMul(p, x)""",
}


@pytest.mark.parametrize("kind", SPELLED_OUT)
def test_what_is_spelled_out_becomes_one_layer_unless_it_differs(kind):
    numbers = {"root": np.float32(2**0.5), "unit": np.float32(1), "half": np.float32(0.5)}
    text, batch = SPELLED_OUT[kind], {"x": normal(2, 4, 4)}
    near = text.replace("(s, x)", "(s, s)").replace("m, half", "m, root").replace("(p, last", "(p, second")
    for nodes, count in (text, 1), (near.replace("Softmax", "Softmax<axis=1>"), 0):
        proto = free(nodes, gain=normal(4), bias=normal(4), **numbers)
        model = lb.import_onnx(proto, backend="reference")
        assert [type(layer) for layer in model.layers.values()].count(kind) == count
        assert count == 0 or len(model.layers) == 2
        assert_same(model.predict(batch), runtime(proto.SerializeToString())(batch), 1e-5)
