import numpy as np
import pytest

import lbref as lb
from lbref.ops.window import slide
from lbref.viz import widgets
from lbref.viz.gates import plot_gates
from lbref.viz.roofline import plot_roofline
from lbref.viz.style import png
from lbref.viz.windows import COLOURS, plot_window


def texts(drawing):
    return [text.get_text() for text in drawing.axes[0].texts]


def test_the_graph_shows_every_layer_edge_and_kernel(backend):
    from matplotlib.patches import FancyArrowPatch

    x = lb.Input((16, 8, 8), name=r"$\x$")
    model = lb.Model(lb.Relu(lb.Sum(lb.Convolution(x, 16, 3, padding=1), x)), backend=backend)
    drawing = model.plot()
    assert {r"\$\x\$", *list(model.layers)[1:], "16x8x8", "2,320"} <= set(texts(drawing))
    assert sum(isinstance(patch, FancyArrowPatch) for patch in drawing.axes[0].patches) == 4
    # Fused layers share one label.
    assert sum(text.startswith(backend) for text in texts(drawing)) == (3 if backend == "reference" else 1)
    assert png(drawing)


def test_a_fused_run_has_one_label_even_with_constants_in_it():
    drawing = lb.Model(lb.Sigmoid(2 * lb.Input((64,)) + 1), backend="numba").plot()
    assert sum(text.startswith("numba") for text in texts(drawing)) == 1


def test_a_graph_too_tall_to_draw_is_refused():
    x = lb.Input((2,))
    for _ in range(300):
        x = lb.Identity(x)
    with pytest.raises(ValueError, match="use describe"):
        lb.Model(x, backend="reference").plot()


def test_the_stepper_draws_the_tensors_of_each_step():
    net = lb.zoo.char_rnn("lstm", hidden_size=3, embedding_dim=2, alphabet="abc")
    model, batch = net.model(backend="reference"), net.random_batch(2, steps=4)
    stepper, run = model.stepper(batch), model.forward(batch)
    run.backward()
    shown = {}
    for step in stepper.choices["step"]:
        panels = [panel for panel in stepper.figure(step=step).axes if panel.images]
        shown[step] = {panel.get_title().split("\n")[0]: panel.images[0].get_array() for panel in panels}
    np.testing.assert_array_equal(shown["rnn, forward"]["output"], run.activation("rnn")[0])
    np.testing.assert_array_equal(shown["scores, backward"]["gradient of rnn"], run.error_signal("rnn")[0])
    assert "gradient of rnn.hh_matrix_l0" in shown["rnn, backward"]
    with pytest.raises(KeyError, match="rnn, backward"):
        model.stepper(batch, start="rnn backward")


def test_the_stepper_follows_the_picture_and_writes_a_scalar_out():
    net = lb.zoo.classifier(lb.FullyConnected(lb.Input((3,), name="x"), 2, name="scores"))
    model, batch = net.model(backend="reference"), net.random_batch(2)
    stepper = model.stepper(batch)
    forward = [step.removesuffix(", forward") for step in stepper.choices["step"] if "forward" in step]
    assert forward == texts(stepper.figure()) and forward.index("label") > forward.index("scores")
    written = [
        text.get_text() for panel in stepper.figure(step="label, forward").axes for text in panel.texts
    ]
    assert written[-1] == str(batch["label"][0])


def explorer():
    def draw(size):
        return plot_window(slide((4, 4), size, 1, 0, 1), 0)

    return widgets.Explorer(draw, {"size": range(1, 6)}, size=2)


def test_a_slider_redraws_and_survives_impossible_settings():
    shown = []
    sliders, message = explorer().widget(shown.append).children
    (slider,) = sliders.children
    slider.value = 5
    assert "does not fit" in message.value and not shown
    slider.value = 3
    assert not message.value and shown == [png(explorer().figure(size=3))]


@pytest.mark.parametrize("installed", [True, False])
def test_the_picture_is_an_output_apart_from_the_widget(installed, monkeypatch):
    outputs = []
    monkeypatch.setattr(widgets, "find_spec", lambda name: installed)
    monkeypatch.setattr("IPython.display.display", lambda thing, **_: outputs.append(thing))
    monkeypatch.setattr("IPython.display.DisplayHandle.display", lambda _, thing: outputs.append(thing))
    explorer()._ipython_display_()
    *sliders, note, picture = outputs
    assert len(sliders) == installed and ("ipywidgets" in note["text/plain"]) != installed
    assert picture.data == png(explorer().figure())


def test_a_window_picture_marks_what_the_convolution_reads():
    op, x, kernel = lb.ops.Convolution((2, 3), (1, 0), (2, 1)), np.ones((1, 1, 8, 9)), np.ones((1, 1, 3, 2))
    y, saved = op.forward(x, kernel)
    cells = plot_window(saved.window, output=4).axes[0].collections[0].get_array()[1:-1]
    for kind, dy in ("read now", np.arange(y.size) == 4), ("never read", np.ones(y.size)):
        reached = op.backward(saved, dy.reshape(y.shape).astype(float))[0][0, 0] > 0
        np.testing.assert_array_equal(
            cells == list(COLOURS).index(kind), reached if kind == "read now" else ~reached
        )


def test_gates_are_labelled_with_the_text():
    drawing = plot_gates("a$\n", {"update": np.ones((3, 5))})
    assert [label.get_text() for label in drawing.axes[0].get_xticklabels()] == ["a", r"\$", "↵"]
    assert drawing.axes[0].images[0].get_array().shape == (5, 3) and png(drawing)


def test_the_roof_bends_at_the_ridge():
    roof, point = plot_roofline(100e9, 20e9, {"kernel": (1.0, 8e9)}).axes[0].lines
    assert roof.get_xydata().tolist() == [[0.5, 10], [5, 100], [10, 100]]
    assert point.get_xydata().tolist() == [[1, 8]]
