"""Every planted bug fails and is located, and correct code does not fail."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from lbref import ops
from lbref.verify import compare, gradcheck, select
from lbref.verify.gallery import BUGS

VISIBLE = [name for name, bug in BUGS.items() if not bug.consistent]


def test_the_gallery_has_twenty_bugs_that_differences_can_see():
    assert len(VISIBLE) >= 20


@pytest.mark.parametrize("method", ["entries", "lbann", "directions"])
@pytest.mark.parametrize("name", VISIBLE)
def test_gradcheck_fails_every_wrong_gradient(name, method):
    bug = BUGS[name]
    for seed in range(10 if method == "directions" else 1):
        assert gradcheck(bug.op, *bug.inputs, method=method, seed=seed, explain=False).verdict == "fail"


@pytest.mark.parametrize("name", BUGS)
def test_compare_fails_every_bug_and_passes_its_fix(name):
    bug = BUGS[name]
    assert compare(bug.reference, *bug.inputs, kernel=bug.op, explain=False).verdict == "fail"
    if name != "ForgottenEpsilon":  # which is as small as float32's rounding
        assert compare(bug.reference, *bug.inputs, kernel=bug.op, dtype="float32", explain=False).failures
    compare(bug.reference, *bug.inputs, kernel=bug.reference).require()


@pytest.mark.parametrize("name", sorted(BUGS.keys() - VISIBLE))
def test_the_true_gradient_of_a_wrong_forward_passes_gradcheck(name):
    gradcheck(BUGS[name].op, *BUGS[name].inputs).require()


@pytest.mark.parametrize("check", ["entries", "directions", "float32", "float64"])
def test_a_tenth_of_a_percent_in_one_small_tensor_is_named(check):
    bug = BUGS["SlightlyWrongBias"]
    if check.startswith("float"):
        report = compare(bug.reference, *bug.inputs, kernel=bug.op, dtype=check)
    else:
        report = gradcheck(bug.op, *bug.inputs, method=check)
    assert [failure.name for failure in report.failures] == ["dbias"]
    assert "1.001 times" in report["dbias"].hint


@pytest.mark.parametrize(
    ("name", "tensor", "hint"),
    [
        ("MeanForSum", "dmatrix", "constant factor: it is 0.333333 = 1/3"),
        ("LostMinus", "dtruth", "wrong sign"),
        ("FlippedInputGradient", "dx", "flipped kernel"),
        ("TextbookConvolution", "y", "flipped kernel"),
        (
            "UpdateGateFirst",
            "y",
            "gate order: the result is right if the weights' blocks come in the order (1, 0, 2)",
        ),
        ("LostLastRow", "dx", "borders only"),
        ("PaddingCountedBackward", "dx", "borders only"),
        ("ScaledInPlace", "x", "overwritten input"),
        ("MaskInPlace", "dy", "overwritten input"),
        ("LastSampleWins", "dkernel", "overwrite for accumulate"),
        ("RepeatedIndex", "dembeddings", "overwrite for accumulate"),
        ("OverlapOverwrites", "dx", "overwrite for accumulate"),
        ("ForgottenBias", "dbias", "all zeros"),
        ("ColumnMajorGradient", "dmatrix", "column by column"),
        ("SharedBiasGradient", "dhh_bias", "only 8:12 of the 12"),
    ],
)
def test_hint(name, tensor, hint):
    bug = BUGS[name]
    assert hint in compare(bug.reference, *bug.inputs, kernel=bug.op)[tensor].hint
    if not bug.consistent:
        assert hint in gradcheck(bug.op, *bug.inputs)[tensor].hint


def test_a_failure_has_its_entry_a_flat_sweep_and_the_smallest_shapes():
    bug = BUGS["DroppedRemainder"]
    check = gradcheck(bug.op, *bug.inputs)["dx"]
    assert check.index == (2, 6)
    np.testing.assert_allclose([error for _, error in check.sweep], check.error, rtol=1e-3)
    bug = BUGS["LastSampleWins"]  # it takes two samples to go wrong, and nothing else
    assert gradcheck(bug.op, *bug.inputs).smallest == {
        "x": (2, 1, 1, 1),
        "kernel": (1, 1, 1, 1),
        "bias": (1,),
    }


def test_reproducers_fail_again_in_a_fresh_interpreter():
    programs = []
    for name in "FlippedInputGradient", "RepeatedIndex", "OverflowingSigmoid", "SharedBiasGradient":
        bug = BUGS[name]
        reports = gradcheck(bug.op, *bug.inputs, seed=3), compare(bug.reference, *bug.inputs, kernel=bug.op)
        for report in reports:
            names = [failure.name for failure in report.failures]
            programs += [f"{report.reproducer}\nassert [f.name for f in report.failures] == {names}"]
    script = f"for program in {programs!r}: exec(program, {{}})"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_a_thousand_correct_cases():
    """The records, with fresh values at sizes from 0.01 to 20, where gates saturate and kinks crowd in."""

    def entries(inputs):
        return sum(x.size for x in inputs if x is not None and x.dtype.kind == "f")

    exact = [c for c in select() if c.training and c.op.differentiable and "InBFloat16" not in c.id]
    cases, verdicts = [c for c in exact if 0 < entries(c.draw()) < 20_000 and not c.options], Counter()
    limited = ops.Formula | ops.GroupNormalize | ops.BinaryCrossEntropy  # to a domain
    for seed in range(1000):
        case, rng = cases[seed % len(cases)], np.random.default_rng(seed)
        inputs = [x * 10 ** rng.uniform(-2, 1.3) if entries([x]) else x for x in case.draw(seed=seed)]
        if isinstance(case.op, limited) and not np.isfinite(case.op.forward(*inputs)[0]).all():
            inputs = case.draw(seed=seed)  # they have left its domain
        method = ["entries", "lbann"][seed % 2] if entries(inputs) < 100 else "directions"
        report = gradcheck(case.op, *inputs, method=method, seed=seed)
        assert not report.failures, f"{case}, seed {seed}: {report}"
        verdicts[report.verdict] += 1
    assert verdicts["pass"] >= 990
