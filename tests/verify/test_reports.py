"""Reports as text, HTML, JSON and figures, and cases as files."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest

import lbref as lb
from lbref import ops
from lbref.verify import export_vectors, verify
from lbref.verify.gallery import BUGS
from lbref.viz.errors import error_figure
from lbref.viz.style import png


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def failure(name="OverflowingSigmoid"):
    return lb.gradcheck(BUGS[name].op, *BUGS[name].inputs)


@pytest.mark.parametrize(
    "make", [failure, lambda: verify("reference", "Relu/vector")], ids=["report", "table"]
)
def test_files_name_the_versions_and_the_device(make, tmp_path):
    result = make()
    result.save(tmp_path / "result.json")
    result.save(tmp_path / "result.html")
    saved = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert saved["verdict"] == result.verdict
    assert (
        saved["environment"].items()
        >= {"lbref": lb.__version__, "numpy": np.__version__, "device": "cpu"}.items()
    )
    assert np.__version__ in Page((tmp_path / "result.html").read_text()).text
    with pytest.raises(ValueError, match=".json or .html"):
        result.save(tmp_path / "result.txt")


def test_json_holds_each_tensors_verdict_and_margin():
    report = failure("SlightlyWrongBias")
    checks = json.loads(json.dumps(report.to_dict()))["checks"]
    assert [(c["name"], c["verdict"]) for c in checks] == [
        ("dx", "pass"),
        ("dkernel", "pass"),
        ("dbias", "fail"),
    ]
    assert checks[2]["margin"] == pytest.approx(1e-3, rel=0.01)


def test_html_has_an_error_map_and_the_reproducer():
    report = failure("LostLastRow")
    page = Page(report._repr_html_())
    assert page.tags.count("img") == 1
    assert report.reproducer in page.text
    assert "borders only" in page.text


@pytest.mark.parametrize("check", [lb.gradcheck, lb.compare])
def test_names_stay_text(check, tmp_path):
    name = '<script>"$\\frac$ & </td>'
    model = lb.Model(lb.FullyConnected(lb.Input((2,)), 2, name=name))
    check(model, np.ones((1, 2)), backend="reference").save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert "script" not in page.tags
    assert "img" in page.tags
    assert name in page.text


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 4), (2, 3, 4, 5), (9, 7, 2, 3, 3), (3, 5000)])
def test_one_wrong_entry_shows_in_a_map_of_any_shape(shape):
    got = np.zeros(shape)
    got.flat[got.size // 2] = 1
    drawing = error_figure("dx", got, np.zeros(shape), 1e-6)
    assert (drawing.axes[0].images[0].get_array() > 1).sum() == 1
    assert png(drawing).startswith(b"\x89PNG")


def test_vectors_are_enough_to_test_a_kernel_without_lbref(tmp_path):
    paths = export_vectors(tmp_path, [ops.FullyConnected, "Convolution/everything", "Convolution+Relu/plain"])
    assert len(set(paths)) == len(paths) > 5
    saved = dict(np.load(tmp_path / "FullyConnected" / "vector.npz"))
    x, matrix, bias, dy = (saved[key] for key in ("input.x", "input.matrix", "input.bias", "upstream.y"))
    assert x.dtype == dy.dtype == np.float32
    for name, got in {
        "y": x @ matrix.T + bias,
        "dx": dy @ matrix,
        "dmatrix": dy.T @ x,
        "dbias": dy.sum(0),
    }.items():
        assert np.abs(got - saved[f"expected.{name}"]).max() <= saved[f"bound.{name}"] < 1e-4
    saved = dict(np.load(tmp_path / "Convolution" / "everything.npz"))
    assert json.loads(str(saved["op"]))["padding"] == [[1, 2], [0, 1]]
    assert all(array.flags.c_contiguous for array in saved.values())


def test_every_record_can_be_exported(tmp_path):
    first = [
        record.cases[0]
        for record in lb.verify.records().values()
        if record.cases and not record.cases[0].options
    ]
    assert all("op" in np.load(path) for path in export_vectors(tmp_path, first))
