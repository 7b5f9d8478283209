import itertools

import numpy as np
import onnx
import pytest

import lbref as lb
from lbref.formats.onnx import WRITTEN, write
from lbref.formats.records import LAYERS
from tests.conftest import optional
from tests.formats.samples import SAMPLES, batch_for, randomized, x
from tests.networks import Root, assert_same

#: Their exports use operators that we have no layers for.
ONE_WAY = {"projected_lstm", "clipped_lstm", "sequence_loss", "labelled_pixels", "smoothed_loss"}
ONE_WAY |= {"over_the_batch", "unpooling"}


def runtime(source):
    ort = optional("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
    return lambda batch: dict(zip([y.name for y in session.get_outputs()], session.run(None, batch)))


@pytest.mark.parametrize("name", SAMPLES)
def test_onnx_runtime_agrees_for_any_batch_and_length(name, tmp_path):
    model, path = randomized(SAMPLES[name]()), tmp_path / "m.onnx"
    lb.export_onnx(model, path)
    onnx.checker.check_model(path, full_check=True)
    run = runtime(path)
    for count, steps in (1, 4), (3, 7):
        batch = batch_for(model, count, steps)
        expected = model.predict(batch)
        assert {key: y.shape for key, y in run(batch).items()} == {
            key: y.shape for key, y in expected.items()
        }
        assert_same(run(batch), expected, 1e-5)


def test_every_type_of_layer_is_written():
    assert set(LAYERS.values()) - WRITTEN == {lb.Apply}


@pytest.mark.parametrize("name", SAMPLES)
def test_an_export_comes_back_as_the_same_layers(name, tmp_path):
    model = randomized(SAMPLES[name]())
    lb.export_onnx(model, tmp_path / "m.onnx")
    back, batch = lb.import_onnx(tmp_path / "m.onnx", backend="reference"), batch_for(model)
    assert_same(dict(back.weights), dict(model.weights))
    assert_same(dict(back.forward(batch).outputs), dict(model.forward(batch).outputs))
    assert back.network.trainable() == model.network.trainable()


@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - ONE_WAY))
def test_an_export_s_operators_can_be_read_without_its_metadata(name, tmp_path):
    model = randomized(SAMPLES[name]())
    lb.export_onnx(model, tmp_path / "m.onnx")
    proto, batch = onnx.load(tmp_path / "m.onnx"), batch_for(model)
    proto.ClearField("metadata_props")
    assert_same(
        lb.import_onnx(proto, trainable=[], backend="reference").predict(batch), model.predict(batch), 1e-5
    )


def test_an_edited_export_is_read_as_it_now_is(tmp_path):
    lb.export_onnx(lb.Model(lb.Relu(lb.Scale(x(2), 3), name="y")), tmp_path / "m.onnx")
    operator, constant = onnx.load(tmp_path / "m.onnx"), onnx.load(tmp_path / "m.onnx")
    operator.graph.node[-1].op_type = "Neg"
    constant.graph.initializer[0].raw_data = np.float32(5).tobytes()
    assert lb.import_onnx(operator).predict([[1, -1]])["y"].tolist() == [[-3, 3]]
    assert lb.import_onnx(constant).predict([[1, -1]])["y"].tolist() == [[5, 0]]


def test_a_subclass_is_written_only_if_it_can_be_read_again(tmp_path):
    class Renamed(lb.Relu):
        pass

    class Total(lb.BatchwiseReduceSum):
        pass

    class Changed(lb.Relu):
        def lower(self, emit, x):
            return emit(lb.ops.Tanh(), x)

    lb.export_onnx(lb.Model(Renamed(x(2), name="y")), tmp_path / "m.onnx")
    for layer in Total(x(2)), Changed(x(2)):
        with pytest.raises(NotImplementedError, match=f"no operator for {type(layer).__name__}"):
            lb.export_onnx(lb.Model(layer), tmp_path / "m.onnx")
    assert lb.import_onnx(tmp_path / "m.onnx").predict([[1, -1]])["y"].tolist() == [[1, 0]]


def test_weights_keep_their_keys_and_their_ties(tmp_path):
    first = lb.Convolution(x(2, 5, 5), 2, 3, padding=1, name="first")
    again = lb.Convolution(lb.BatchNormalization(first, name="norm"), 2, 3, weights=first)
    model = randomized(lb.FullyConnected(lb.EntrywiseScaleBias(again, name="gain"), 3, name="scores"))
    lb.export_onnx(model, tmp_path / "m.onnx")
    back = lb.import_onnx(tmp_path / "m.onnx")
    assert_same(dict(back.weights), dict(model.weights))
    assert back.network.trainable() == model.network.trainable()


WINDOWS = list(itertools.product((1, 2, 3), (1, 2, 3), (1, 2), (0, 1, ((0, 2),), "same"), (7, None)))


@pytest.mark.parametrize("kind", ["convolution", "deconvolution", "max", "average", "average_no_pad"])
def test_window_geometry(kind, tmp_path):
    source, outputs = {size: x(2, size, name=f"x{size}") for size in (7, None)}, []
    for (k, s, d, padding, size), more in itertools.product(WINDOWS, (0, 1)):
        try:
            if kind == "convolution":
                layer = lb.Convolution(source[size], 2, k + 3 * more * (padding == "same"), s, padding, d)
            elif kind == "deconvolution":
                layer = lb.Deconvolution(source[size], 2, k, s, padding, d, output_padding=more)
            else:
                layer = lb.Pooling(source[size], kind, k, s, padding, d, ceil_mode=more)
                lb.Model(layer, backend="reference").predict(np.zeros((1, 2, size or 8)))
                write(lb.layers.Network(layer), {}, np.dtype("float32"))
        except ValueError:  # no such layer
            continue
        except NotImplementedError:
            assert size is None
            continue
        outputs.append(layer)
    model = randomized(outputs)
    lb.export_onnx(model, tmp_path / "m.onnx")
    batch = batch_for(model, 2, steps=8)
    assert len(outputs) > 150
    assert_same(runtime(tmp_path / "m.onnx")(batch), model.predict(batch), 1e-5)


def test_the_comparison_notices_the_wrong_kind_of_gru(tmp_path):
    model = randomized(lb.GRU(x(5, 3), 4, name="y"))
    lb.export_onnx(model, tmp_path / "m.onnx")
    proto, batch = onnx.load(tmp_path / "m.onnx"), batch_for(model)
    (flag,) = [a for node in proto.graph.node for a in node.attribute if a.name == "linear_before_reset"]
    flag.i = 1 - flag.i
    assert np.abs(runtime(proto.SerializeToString())(batch)["y"] - model.predict(batch)["y"]).max() > 0.01


def test_padding_may_hold_anything(tmp_path):
    model = randomized(SAMPLES["projected_lstm"]())
    lb.export_onnx(model, tmp_path / "m.onnx")
    batch = batch_for(model)
    batch["x"][np.arange(5) >= batch["lengths"][:, None]] = np.nan
    assert_same(runtime(tmp_path / "m.onnx")(batch), model.predict(batch), 1e-5)


def test_float64_stays_unless_asked(tmp_path):
    model = randomized(lb.FullyConnected(x(3), 2, name="y"), dtype="float64")
    lb.export_onnx(model, tmp_path / "m.onnx")
    assert_same(dict(lb.import_onnx(tmp_path / "m.onnx").weights), dict(model.weights))
    lb.export_onnx(model, tmp_path / "m.onnx", dtype="float32")
    batch = {"x": np.ones((2, 3), np.float32)}
    assert_same(runtime(tmp_path / "m.onnx")(batch), model.predict(batch), 1e-6)


def test_what_onnx_lacks_is_refused_and_leaves_the_old_file(tmp_path):
    (path := tmp_path / "m.onnx").write_text("old")
    with pytest.raises(NotImplementedError, match="mine: ONNX has no operator for Root"):
        lb.export_onnx(lb.Model(lb.Apply(Root(), x(3), weights={"gain": np.ones(3)}, name="mine")), path)
    model = lb.Model(lb.LSTM(x(4, 3), 2), backend="reference")
    with pytest.raises(NotImplementedError, match="int8"):
        lb.export_onnx(lb.quantize(model, batch_for(model)), path)
    assert path.read_text() == "old"
