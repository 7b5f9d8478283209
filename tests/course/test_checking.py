import html
import inspect
import re

import numpy as np
import pytest

import lbref as lb
from lbref import course
from lbref.course import checking


def named(name, function):
    function.__name__ = name
    return function


def test_inputs_are_fresh_unless_a_seed_repeats_them():
    seen = []
    answer = named("variance", lambda x: seen.append(x) or 0.0)
    first = course.check(answer)
    course.check(answer)
    course.check(answer, seed=int(first.message.split("seed=")[1].rstrip(")")))
    assert not np.array_equal(seen[0], seen[1]) and np.array_equal(seen[0], seen[2])


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (lambda x: None, "is a return missing?"),
        (lambda x: x, "must have shape (), got (4096,)"),
        (lambda x: np.float32("nan"), "got nan"),
        (lambda x: x.var(dtype=np.float64), "must be float32"),
        (
            lambda x: x.reshape(7),
            "ValueError: cannot reshape array of size 4096 into shape (7,)\n  in <lambda>, line",
        ),
    ],
)
def test_a_wrong_answer_is_told_why(answer, told):
    verdict = course.check(named("variance", answer), seed=0)
    assert not verdict and verdict.status == "not yet" and told in verdict.message


@pytest.mark.parametrize("factor", [1, 0])
def test_an_answer_may_work_in_place_but_cannot_change_what_it_is_judged_against(factor):
    def centring_backward(dy, x, scale):
        dy *= factor
        x -= x.mean(axis=0)
        dscale = (x * dy).sum(axis=0)
        dy *= scale
        return dy - dy.mean(axis=0), dscale

    assert bool(course.check(centring_backward, seed=0)) == factor


def test_a_wrong_answer_shows_the_report_with_its_error_map_and_hint():
    def channelwise_backward(dy, x, scale):
        return dy * scale[:, None, None], -(dy * x).sum((0, 2, 3)), dy.sum((0, 2, 3))

    verdict = course.check(channelwise_backward, seed=0)
    assert "wrong sign" in verdict.message and "and the bound is" in verdict.message
    assert verdict.report.failures[0].name == "dscale" and "<img" in verdict._repr_html_()


@pytest.mark.parametrize(
    ("name", "result", "told"),
    [
        ("channelwise_backward", (0, 0), "must return 3 values, (dx, dscale, dbias), not a tuple of 2"),
        ("centring_backward", None, "is a return missing?"),
        ("topological_order", None, "returned None, which the check cannot use"),
        ("backpropagate", [1.0], "returned a list of 1, which the check cannot use"),
        ("peak_bytes", "many", "must be real numbers, got 'many'"),
    ],
)
def test_a_result_of_the_wrong_kind_gets_a_sentence(name, result, told):
    assert told in course.check(named(name, lambda *_: result), seed=0).message


@pytest.mark.parametrize(("finish", "passes"), [(lambda x: x.copy(), True), (np.asarray, False)])
def test_a_copy_of_a_mapped_file_is_no_view(finish, passes):
    def read_slab(path, rank, size):
        return finish(np.array_split(np.load(path, mmap_mode="c"), size)[rank])

    assert bool(course.check(read_slab, seed=0)) == passes


def test_a_right_result_can_be_over_budget():
    def implicit_gemm(x, kernel):
        return lb.ops.Convolution().forward(x[None], kernel)[0][0]

    def pairwise_sum(terms, add):
        while len(terms) > 2:
            terms = add(terms[::2], terms[1::2])
        return add(add(terms[0], 0), terms[1])

    assert "over budget. bytes of memory" in course.check(implicit_gemm, seed=0).message
    assert "over budget. calls of add" in course.check(pairwise_sum, seed=0).message


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        (
            "numerical_gradient",
            lambda f, x: np.reshape(
                [(f(x + 1e-8 * e.reshape(x.shape)) - f(x)) / 1e-8 for e in np.eye(x.size)], x.shape
            ),
        ),
        ("cross_entropy", lambda z, c: np.log(np.exp(z).sum(axis=1)) - z[np.arange(len(c)), c]),
        ("perceptron", lambda x, hidden, classes: lb.FullyConnected(lb.FullyConnected(x, hidden), classes)),
        ("topological_order", lambda parents: sorted(parents, key=lambda name: len(parents[name]))),
        ("peak_bytes", lambda steps, nbytes: max(sum(map(nbytes.get, [*r, w])) for r, w in steps)),
        ("edge_padding_adjoint", lambda y, width: y[width:-width]),
        ("pairwise_sum", lambda terms, add: terms.sum()),
        ("product_seconds", lambda n, k, m, peak, bandwidth: 2 * n * k * m / peak),
        ("finish_time", lambda durations, launch: max(len(durations) * launch, sum(durations))),
        ("round_to_bfloat16", lambda x: ((x.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)),
        ("round_at_random", lambda x, rng: np.floor(x) + rng.integers(2, size=x.shape)),
    ],
)
def test_the_tempting_shortcut_is_refused(name, answer):
    verdict = course.check(named(name, answer), seed=0)
    assert verdict.status == "not yet" and "Error" not in verdict.message


def test_an_unknown_name_is_an_error_with_a_suggestion():
    with pytest.raises(ValueError, match="Is it im2col?"):
        course.check(named("im2coll", lambda: None))


def test_two_exercises_cannot_share_a_name():
    with pytest.raises(ValueError, match="two exercises"):
        checking.exercise("a hint")(named("im2col", lambda answer, rng: None))


def test_hints_unfold_one_by_one_and_messages_stay_text():
    def variance(x):
        raise RuntimeError("<b>")

    page = course.check(variance)._repr_html_()
    assert "&lt;b&gt;" in page and page.count("<details>") == 2 and "</details></details>" in page


def test_a_claim_that_fails_is_a_sentence_and_no_error(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda bundle, raw: shown.append(bundle))
    course.claim(True, "unseen")
    course.claim(np.False_, "a < b")
    (bundle,) = shown
    assert bundle["text/plain"].endswith(": a < b") and "a &lt; b" in bundle["text/html"]


def test_source_is_the_real_code_under_its_file():
    listing = course.source(lb.ops.GRU, lb.ops.LSTM)
    text = html.unescape(re.sub("<[^>]*>", "", listing._repr_html_()))
    assert inspect.getsource(lb.ops.LSTM).strip() in text
    assert listing.startswith("# lbref/ops/recurrent.py\n") and listing.count("# lbref/") == 1
