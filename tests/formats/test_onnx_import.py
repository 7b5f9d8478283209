import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import lbref as lb
from lbref.formats.onnx.evaluation import OPERATORS
from lbref.ops.tables import COORDINATES
from tests.formats.test_onnx_export import runtime
from tests.networks import assert_same

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def graph(text, opset=20, **initializers):
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    return proto


def one(node, shape="N, 2, 4, 6", opset=20, **initializers):
    proto = graph(f"(float[{shape}] x) => (float y) {{ {node} }}", opset, **initializers)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto


GRAPHS = {
    "gemm": one("y = Gemm<alpha=0.5, beta=2.0>(x, b, c)", "N, 3", b=normal(3, 4), c=normal(1, 4)),
    "matmul": one("p = MatMul(x, b)  y = Add(c, p)", b=normal(6, 3), c=normal(3)),
    "normalized": one("d = Sub(x, m)  y = Div(d, s)", m=normal(1, 2, 1, 1), s=normal(2, 1, 1)),
    "from_a_constant": one("y = Sub(c, x)", c=np.float32(1)),
    "last_axis": one("p = Mul(x, a)  y = Add(p, b)", a=normal(6), b=normal(4, 6)),
    "widening": one("m = ReduceMax(x, i)  y = Add(m, b)", i=[-1], b=normal(3)),
    "gating": one("g = GlobalAveragePool(x)  y = Mul(x, g)"),
    "sum": one("y = ReduceSum<keepdims=0>(x, i)", i=[1, 3]),
    "split": one("a, b = Split<axis=-1>(x, i)  y = Concat<axis=3>(b, a)", i=[2, 4]),
    "even_split": one("a, b = Split<axis=1, num_outputs=2>(x)  y = Sub(a, b)"),
    "sequence": one(
        "s = SplitToSequence<axis=2, keepdims=0>(x)  a = SequenceAt(s, i) b = SequenceAt(s, j) y = Sub(a, b)",
        i=1,
        j=-1,
    ),
    "split_weight": one(
        "s = SplitToSequence(w, n)  b = SequenceAt(s, i)  y = MatMul(x, b)", w=normal(12, 3), n=6, i=1
    ),
    "made_up_bias": one(
        "z = CastLike(zero, x)  b = Expand(z, s)  y = Conv(x, w, b)", w=normal(3, 2, 1, 1), zero=0, s=[3]
    ),
    "gather": one("y = Gather<axis=2>(x, i)", i=[3, -4, -1]),
    "slice": one("y = Slice(x, a, b, c)", a=[-3, 1, 0], b=[99, -1, 2**63 - 1], c=[2, -1, 0]),
    "pad": one("y = Pad(x, p, v)", p=[0, 1, -1, 2, 0, 0, 3, -2], v=np.float32(2)),
    "nearest": one('y = Resize<mode="nearest">(x, , s)', s=np.float32([1, 1, 3, 2])),
    "linear": one('y = Resize<mode="linear">(x, , s)', s=np.float32([1, 1, 3, 2])),
    "nearest_sizes": one('y = Resize<nearest_mode="floor", axes=[2, 3]>(x, , , s)', s=[7, 5]),
    "uneven_scales": one('y = Resize<mode="linear">(x, , s)', s=np.float32([1, 1, 1.75, 0.6])),
    "first_state": one(
        "h = Gemm(zeros, b, c)  y = Add(x, h)",
        "3, 4",
        zeros=np.zeros((3, 2), "f"),
        b=normal(2, 4),
        c=normal(4),
    ),
    "shuffle": one("r = Reshape(x, s)  y = Transpose<perm=[2, 1, 0, 3]>(r)", s=[0, 4, -1, 3]),
    "flatten": one("t = Transpose<perm=[1, 2, 3, 0]>(x)  y = Flatten<axis=-1>(t)"),
    "same_lower": one('y = Conv<auto_pad="SAME_LOWER", strides=[1, 2]>(x, w)', w=normal(3, 2, 2, 3)),
    "transposed_lower": one(
        'y = ConvTranspose<auto_pad="SAME_LOWER", strides=[2, 2]>(x, w)', w=normal(2, 2, 3, 3)
    ),
    "log_of_softmax": one("s = Softmax<axis=1>(x)  y = Log(s)"),
    "layer_norm": one("y = LayerNormalization<axis=2, epsilon=0.5>(x, a)", a=normal(4, 6)),
    "gram": one("t = Transpose<perm=[0, 1, 3, 2]>(x)  y = MatMul(x, t)"),
    "matrix_first": one("y = MatMul(a, x)", a=normal(3, 4)),
    "broadcast_sum": one("m = ReduceMax(x, i)  n = ReduceMax(x, j)  y = Sum(m, n, x)", i=[2], j=[1, 3]),
    "cast_shape": one("s = Shape(x)  a = Cast<to=6>(s)  b = Cast<to=7>(a)  y = Reshape(x, b)"),
    "float_shape": one(
        "s = Shape(x)  f = Cast<to=1>(s)  a = Gather(f, i)  b = Gather(f, j)  q = Div(a, b)  y = Mul(x, q)",
        i=3,
        j=2,
    ),
    "half_constant": one("h = Cast<to=10>(c)  f = Cast<to=1>(h)  y = Add(x, f)", c=np.float32(1000.3)),
    "truncated_constant": one("h = Cast<to=6>(c)  f = Cast<to=1>(h)  y = Add(x, f)", c=np.float32(-2.7)),
    "float_indices": one(
        "s = Sigmoid(x)  f = Mul(s, n)  i = Cast<to=6>(f)  y = Gather(e, i)",
        "N, 4",
        n=np.float32(5),
        e=normal(5, 3),
    ),
    "dense_on_rows": one(
        "r = Reshape(x, a)  p = MatMul(r, w)  q = Add(p, c)  s = Softmax<axis=1>(q)  y = Reshape(s, b)",
        a=[-1, 6],
        b=[-1, 2, 4, 3],
        w=normal(6, 3),
        c=normal(3),
    ),
    "reversed": one(
        "t = Transpose<perm=[1, 0, 2]>(x)  n = Shape<end=1>(x) "
        "l = Expand(steps, n)  y = ReverseSequence(t, l)",
        "N, 4, 2",
        steps=[4],
    ),
    "tiled": one("m = ReduceMax(x, i)  y = Tile(m, r)", i=[2], r=[1, 1, 3, 1]),
    "loop": one(
        """first = Gather<axis=1>(x, zero)
        last, y = Loop(steps, , first) <body = b (int64 i, bool on, float[N, 2] h)
        => (bool go, float[N, 2] a, float[N, 2] b) {
            row = Gather<axis=1>(x, i)  s = Gemm(h, w, row)  a = Tanh(s)  b = Neg(a)  go = Identity(on)
        }>""",
        "N, 4, 2",
        zero=0,
        steps=4,
        w=normal(2, 2),
    ),
    "strided": one("y = Slice(x, a, b, c, d)", a=[-1, 1], b=[-99, 6], c=[2, 3], d=[-2, 2]),
    "reflected": one('y = Pad<mode="reflect">(x, p)', p=[0, 0, 1, 2, 0, 0, 3, 0]),
    "cubic": one('y = Resize<mode="cubic">(x, , s)', s=np.float32([1, 1, 2, 1.5])),
    "pruned": one("p = Mul(w, mask)  y = MatMul(x, p)", w=normal(6, 2), mask=np.eye(6, 2, dtype="f")),
    "part_of_a_matrix": one(
        "h = MatMul(x, w)  v = Gather<axis=1>(w, i)  y = MatMul(h, v)", w=normal(6, 6), i=[0, 2]
    ),
    "assigned": one(
        "t = Transpose<perm=[2, 1, 0, 3]>(x)  s = Gather(t, j)  n = Neg(s)  y = ScatterND(t, i, n)",
        i=[[3], [0]],
        j=[1, 2],
    ),
    "einsum": one('y = Einsum<equation="nhtd,nhsd->nsth">(x, x)'),
    "branch": one(
        """s = Shape<start=1, end=2>(x)  c = Equal(s, two)  y = If(c) <
        then_branch = a () => (float p) { p = Neg(x) }, else_branch = b () => (float q) { q = Relu(x) }>""",
        two=[2],
    ),
    "old_softmax": one("u = Unsqueeze<axes=[1]>(x)  y = Softmax(u)", opset=11),
    "old_slice": one("y = Slice<starts=[1], ends=[3], axes=[2]>(x)", opset=9),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_small_graphs_match_onnx_runtime(name, backend):
    proto = GRAPHS[name]
    before = proto.SerializeToString()
    batch = {"x": normal(3, *[dim.dim_value for dim in proto.graph.input[0].type.tensor_type.shape.dim[1:]])}
    assert_same(lb.import_onnx(proto, backend=backend).predict(batch), runtime(before)(batch), 1e-5)
    assert proto.SerializeToString() == before


@pytest.mark.parametrize("mode", ["linear", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("rule", COORDINATES)
def test_resize_samples_where_onnx_runtime_does(mode, rule):
    how = 'mode="linear"' if mode == "linear" else f'nearest_mode="{mode}"'
    node = f'Resize<{how}, coordinate_transformation_mode="{rule}">'
    scales = [1 / 3, 0.1, 0.6, 0.7, 1.05, 1.1, 1.3, 5 / 3, 2, 3]
    targets = {f"s{i}": np.float32([1, 1, 1, scale]) for i, scale in enumerate(scales)}
    targets |= {f"n{size}": np.array([1, 1, 1, size]) for size in (1, 3, 6, 7, 14, 20, 25, 30)}
    nodes = " ".join(f"y{key} = {node}(x, , {', ' * (key[0] == 'n')}{key})" for key in targets)
    outputs = ", ".join(f"float[1, 1, 1, ?] y{key}" for key in targets)
    for size in 10, 15:
        proto = graph(f"(float[1, 1, 1, {size}] x) => ({outputs}) {{ {nodes} }}", 13, **targets)
        proto.producer_name = "pytorch"  # which settles what align_corners does with a fractional size
        batch = {"x": normal(1, 1, 1, size)}
        actual, expected = (
            lb.import_onnx(proto, backend="reference").predict(batch),
            runtime(proto.SerializeToString())(batch),
        )
        assert {key: y.shape for key, y in actual.items()} == {key: y.shape for key, y in expected.items()}
        assert_same(actual, expected, 1e-5)


def test_softmax_then_log_cannot_underflow():
    model = lb.import_onnx(one("s = Softmax(x)  y = Log(s)", "N, 2"))
    assert model.predict([[200, 0]])["y"].tolist() == [[0, -200]]


def test_keras_s_lstm_trains_one_bias():
    biases = np.hstack([normal(1, 12), np.zeros((1, 12), "f")])
    proto = one("y = LSTM(x, w, r, b)", "T, N, 2", w=normal(1, 12, 2), r=normal(1, 12, 3), b=biases)
    proto.producer_name = "tf2onnx"
    assert [key for key in lb.import_onnx(proto).network.trainable() if "bias" in key] == ["lstm1.ih_bias_l0"]


def test_the_user_can_say_what_trains_and_what_the_mode_is():
    pruned = REFUSED["Conv node 'y'.*'w' is trained through arithmetic.*trainable="]
    assert lb.import_onnx(pruned, trainable=[]).network.trainable() == ()
    assert lb.import_onnx(GRAPHS["normalized"], trainable=["m"]).network.trainable() != ()
    with pytest.raises(KeyError, match="no initializer is called 'v'"):
        lb.import_onnx(pruned, trainable=["v"])
    model = lb.import_onnx(REFUSED["Dropout node 'y'.*exported_for_training"], exported_for_training=True)
    assert (model.predict(np.ones((1, 2, 4, 6)))["y"] == 1).all()


def test_only_what_was_learned_is_trained():
    assert lb.import_onnx(GRAPHS["normalized"]).network.trainable() == ()
    assert lb.import_onnx(GRAPHS["linear"]).network.trainable() == ()
    assert len(lb.import_onnx(GRAPHS["matmul"]).network.trainable()) == 2
    unbiased = one("y = RNN(x, w, r)", "T, N, 2", w=normal(1, 3, 2), r=normal(1, 3, 3))
    assert lb.import_onnx(unbiased).network.trainable() == ("rnn1.ih_matrix_l0", "rnn1.hh_matrix_l0")


def test_a_bias_that_was_stored_once_is_not_tied():
    proto = one(
        "h = Gemm(x, a, zeros)  y = Gemm(h, b, zeros)",
        "N, 2",
        a=normal(2, 2),
        b=normal(2, 2),
        zeros=np.zeros(2, "f"),
    )
    assert list(lb.import_onnx(proto).weights) == ["h.matrix", "h.bias", "y.matrix", "y.bias"]


RECURRENT = {"shape": "T, N, 2", "w": normal(1, 9, 2), "r": normal(1, 9, 3)}
REFUSED = {
    "Det node 'y'.*Det": one("y = Det(x)"),
    "GRU node 'y'.*clip": one("y = GRU<clip=1.0>(x, w, r)", **RECURRENT),
    "GRU node 'y'.*activations": one('y = GRU<activations=["Relu", "Tanh"]>(x, w, r)', **RECURRENT),
    "Relu node 'y'.*surprise": one("y = Relu<surprise=1>(x)"),
    "Conv node 'y'.*W must be an initializer": one("y = Conv(x, x)"),
    "Softmax node 'y'.*batch axis": one("y = Softmax<axis=0>(x)"),
    "output 'y'.*samples": one("y = Reshape(x, s)", s=[-1, 6]),
    "Reshape node 'y'.*samples": one("y = Reshape(x, s)", s=[2, -1]),
    "Gather node 'y'.*samples": one("y = Gather(x, i)", "2, 3", i=[1, 0]),
    "Concat node 'y'.*samples": one("y = Concat<axis=0>(x, x)"),
    "MatMul node 'y'.*samples": one("t = Transpose(x)  y = MatMul(x, t)", "N, 3"),
    "Resize node 'y'.*antialias": one("y = Resize<antialias=1>(x, , s)", s=np.float32([1, 1, 2, 1])),
    "Add node 'y'.*sample to sample": one("y = Add(x, c)", "2, 3", c=normal(2, 3)),
    "Split node 'y'.*input_dims": one("y, z = Split<axis=1, num_outputs=2>(x)", "N, T"),
    "Expand node 'y'.*broadcasts the batch": one("y = Expand(x, s)", "1, 4", s=[3, 4]),
    "Add node 'y'.*broadcasts the batch": one("y = Add(x, c)", "1, 4", c=np.ones((3, 4), "f")),
    "Mul node 'y'.*broadcasts the batch": one("y = Mul(x, c)", "N, 4", c=np.ones((3, 4), "f")),
    "Squeeze node 'y'.*batch axis": one("y = Squeeze(x)", "1, 4"),
    "Cast node 'e'.*float8": one("e = Cast<to=17>(c)  f = Cast<to=1>(e)  y = Add(x, f)", c=np.float32(1e6)),
    "Dropout node 'y'.*exported_for_training": one("y = Dropout(x, r, t)", r=np.float32(0.5), t=True),
    "BatchNormalization node 'y'.*exported_for_training": one(
        "y, m, v = BatchNormalization<training_mode=1>(x, c, c, c, c)", c=np.ones(2, "f")
    ),
    "Softmax node 's'.*samples": one(
        "r = Reshape(x, a)  s = Softmax<axis=0>(r)  y = Reshape(s, b)", a=[-1, 6], b=[-1, 48]
    ),
    "Conv node 'y'.*'w' is trained through arithmetic.*trainable=": one(
        "p = Mul(w, mask)  y = Conv(x, p)",
        w=normal(2, 2, 1, 1),
        mask=np.eye(2, dtype="f").reshape(2, 2, 1, 1),
    ),
    "Conv node 'y'.*'w' is shared in another arrangement": one(
        "h = Conv(x, w)  v = Gather(w, i)  y = Conv(h, v)", w=normal(2, 2, 1, 1), i=[1]
    ),
    "opset version 999 is newer": one("y = Relu(x)", opset=999),
}


@pytest.mark.parametrize("message", REFUSED)
def test_the_unsupported_is_named(message):
    with pytest.raises(NotImplementedError, match=message):
        lb.import_onnx(REFUSED[message])


def test_the_book_lists_exactly_the_operators_that_are_read():
    page = (Path(__file__).parents[2] / "book/onnx.md").read_text(encoding="utf-8")
    table = page.partition("| Kind | Operators |")[2].partition("\n\n")[0]
    assert set(re.findall(r"\b[A-Z]\w+", re.sub(r"(?m)^\|.*?\|", "", table))) == OPERATORS


def test_one_error_lists_all_that_is_unsupported():
    proto = one(
        """a = Hardmax(x)  b = Relu(a)  c = Resize<antialias=1>(b, , s)  d = Hardmax(c)  e = mine.Thing(d)
        f = Softmax<axis=0>(x)  g = Reshape(f, unfit)  y = Add(e, g)""",
        s=np.float32([1, 1, 2, 1]),
        unfit=[0, 5, 7],
    )
    with pytest.raises(NotImplementedError) as raised:
        lb.import_onnx(proto)
    assert str(raised.value).splitlines()[:5] == [
        "4 things are not supported:",
        "- Hardmax node 'a' and 1 more: the operator Hardmax has no layer",
        "- Resize node 'c': attribute antialias=1 is not supported",
        "- Thing node 'e': the operator mine.Thing has no layer",
        "- Softmax node 'f': axis=0 is the batch axis, so it would mix samples",
    ]


def test_input_dims_and_batch_axes_override_the_graph():
    pooled = lb.import_onnx(one("y = GlobalAveragePool(x)", "N, 2, H, W"), input_dims={"x": (2, 3, 5)})
    assert pooled.predict(np.ones((4, 2, 3, 5)))["y"].shape == (4, 2, 1, 1)
    columns = lb.import_onnx(one("y = Softmax<axis=0>(x)", "2, 3"), batch_axes={"x": 1})
    assert (columns.predict(np.ones((2, 7)))["y"] == 0.5).all()


def test_damaged_files_get_a_plain_error(tmp_path):
    whole, path = GRAPHS["matmul"].SerializeToString(), tmp_path / "m.onnx"
    model = lb.Model(lb.GRU(lb.Input((4, 2)), 1), backend="reference")
    lb.export_onnx(model, path)
    recurrent = path.read_bytes()
    for length in range(0, len(recurrent), 7):
        path.write_bytes(recurrent[:length])
        with pytest.raises(ValueError, match="m.onnx"):
            lb.import_onnx(path)
    errors = 0
    for data in [whole, recurrent] * 150:
        damaged = bytearray(data)
        damaged[RNG.integers(len(data))] = RNG.integers(256)
        path.write_bytes(damaged)
        try:
            lb.import_onnx(path, backend="reference")
        except (ValueError, NotImplementedError):
            errors += 1
    assert errors > 100


def test_sizes_are_bounded(tmp_path):
    with (tmp_path / "m.onnx").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(ValueError, match="too large"):
        lb.import_onnx(tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="too large"):
        lb.import_onnx(one("w = ConstantOfShape(s)  y = MatMul(x, w)", s=[6, 2**40]))


def test_external_data_stays_in_the_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    values = normal(6, 3)
    for path in folder / "inside", tmp_path / "outside":
        path.write_bytes(values.tobytes())
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "short").write_bytes(b"1234")

    def pointing_at(location):
        proto = one("y = MatMul(x, b)")
        tensor = helper.make_tensor("b", onnx.TensorProto.FLOAT, values.shape, values.tobytes(), raw=True)
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
        proto.graph.initializer.append(tensor)
        (folder / "m.onnx").write_bytes(proto.SerializeToString())
        return folder / "m.onnx"

    (matrix,) = lb.import_onnx(pointing_at("inside")).weights.values()
    np.testing.assert_array_equal(matrix, values.T)
    with pytest.raises(ValueError, match="give the model's path"):
        lb.import_onnx(onnx.load(folder / "m.onnx", load_external_data=False))
    for location in "../outside", str(tmp_path / "outside"), "link":
        with pytest.raises(ValueError, match="outside the model's folder"):
            lb.import_onnx(pointing_at(location))
    with pytest.raises(ValueError, match="initializer 'b'"):
        lb.import_onnx(pointing_at("short"))
