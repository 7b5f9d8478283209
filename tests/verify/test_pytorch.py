"""PyTorch functions, ``autograd.Function``s and modules, as their authors pass them."""

import copy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import lbref as lb
from tests.conftest import optional

torch = optional("torch")
F, nn = torch.nn.functional, torch.nn
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def verdicts(report):
    return {check.name: check.verdict for check in report if not check.way}


def repeated(report, **scope):
    exec(report.reproducer, scope)
    return scope["report"]


class Scale(torch.autograd.Function):
    """y = x * w, in float32 inside. Its dw is ``factor`` times the right one."""

    @staticmethod
    def forward(ctx, x, w, factor=1):
        ctx.save_for_backward(x, w)
        ctx.factor = factor
        return (x.float() * w.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy * w, ctx.factor * (dy.float() * x.float()).sum(0), None


def scale(x, w, factor=1):
    return x * w


def test_neither_library_is_imported_for_numpy_code():
    program = (
        "import sys, numpy as np, lbref as lb;"
        "assert lb.compare(np.tanh, np.ones(3, 'float16'), kernel=np.tanh, vary='n').passed;"
        "assert not lb.gradcheck(np.tanh, np.ones(3)).passed;"
        "assert not {'torch', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@DTYPES
@pytest.mark.parametrize("f", [Scale, Scale.apply], ids=["class", "apply"])
def test_gradcheck_is_in_float64_whatever_the_function_casts_to(f, dtype):
    x, w = torch.randn(4, 5, dtype=dtype), torch.randn(5, dtype=dtype)
    report = lb.gradcheck(f, x, w, 1)
    assert verdicts(report) == {"dx": "pass", "dw": "pass"}
    assert report.kernel == "torch:Scale" and "widened" in str(report)
    report = lb.gradcheck(f, x, w, 1.0001)
    assert verdicts(report) == {"dx": "pass", "dw": "fail"}
    assert verdicts(repeated(report, Scale=Scale)) == verdicts(report)


@DTYPES
def test_a_failure_has_a_hint_small_shapes_and_a_reproducer(dtype):
    x, w = torch.randn(9, 8, dtype=dtype).T, torch.randn(9, dtype=dtype)
    lb.compare(scale, x, w, 1, kernel=Scale).require()
    report = lb.compare(scale, x, w, 1 / 8, kernel=Scale)
    assert "sum against mean: the mean of 8 terms" in report["dw"].hint
    assert report.smallest == {"x": (1, 1), "w": (1,)}
    assert str(dtype) in report.reproducer
    assert verdicts(repeated(report, scale=scale, Scale=Scale)) == {"y": "pass", "dx": "pass", "dw": "fail"}


def test_the_reference_is_float64_in_spite_of_casts_accumulators_and_closures():
    matrix = torch.randn(5, 5)

    def reference(x):
        total = torch.zeros(x.shape)
        total += F.softmax(x.float() @ matrix, -1, dtype=torch.float32)
        return total.half()

    x = torch.randn(4, 5, dtype=torch.float64)
    report = lb.compare(reference, x, kernel=lambda x: (x @ matrix.double()).softmax(-1))
    assert report.passed and report["y"].error < 1e-15


@DTYPES
def test_the_kernel_gets_the_users_dtypes_strides_and_constants(dtype):
    seen = []

    def f(x, weight, labels, *, mask, power):
        seen.append((x.dtype, x.stride(), weight.dtype, labels.dtype, mask.dtype, mask.stride(), power))
        y = (x * weight).masked_fill(mask, 0) ** power
        return {"picked": y.gather(1, labels[:, None].long()), "rest": (y.sum(1), labels + 1, None)}

    x, mask = torch.randn(6, 9, dtype=dtype)[::2, 1:5], torch.tensor([True, False, False, False]).expand(3, 4)
    inputs = x, torch.randn(4), torch.tensor([1, 2, 3], dtype=torch.int32)
    report = lb.compare(lambda *xs, **named: f(*xs, **named), *inputs, kernel=f, mask=mask, power=2)
    assert list(verdicts(report)) == ["y.picked", "y.rest.0", "y.rest.1", "dx0", "dx1"]
    assert report.passed
    assert set(seen) == {
        (dtype, (18, 1), torch.float32, torch.int32, torch.bool, (0, 1), 2),
        (torch.float64, (4, 1), torch.float64, torch.int32, torch.bool, (4, 1), 2),
    }
    lb.gradcheck(f, *inputs, mask=mask, power=2).require()


def test_which_tensors_get_gradients():
    x, w = torch.randn(4, 5), torch.randn(5)
    for check in partial(lb.gradcheck, Scale), partial(lb.compare, scale, kernel=Scale):
        assert check(x, w, 2).verdict == "fail"
        assert check(x, w, 2, wrt="x").passed
        report = check(x.clone().requires_grad_(), w, 2)
        assert report.passed and "No gradient was asked for: w." in report.notes
        with torch.no_grad():
            assert check(x, w, 2).verdict == "fail"
        with torch.inference_mode():
            assert check(x, w, 1).passed


def test_a_mix_up_of_needs_input_grad_is_found():
    class Mixed(Scale):
        @staticmethod
        def backward(ctx, dy):
            return Scale.backward(ctx, dy) if ctx.needs_input_grad[0] else (None, None, None)

    report = lb.compare(scale, torch.randn(4, 5), torch.randn(5), 1, kernel=Mixed)
    assert [check.name for check in report.failures] == ["dw [only dw]"]


class Cached(nn.Module):
    def forward(self, x):
        self.last = x
        self.register_buffer("made", x.detach())
        return x


def test_nothing_that_the_user_holds_changes():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), Cached())
    x, mean, variance = torch.randn(6, 4, requires_grad=True), torch.zeros(4), torch.ones(4)

    def closure(x):
        return F.batch_norm(net(x), mean, variance, training=True)

    held = x, mean, variance, *net.state_dict(keep_vars=True).values()
    before, random = [t.detach().clone() for t in held], torch.get_rng_state()
    for f in net, closure:
        report = lb.gradcheck(f, x)
        assert report.passed and list(report.margins) == ["dx" if f is closure else "dinput"] + [
            f"d{name}" for name, _ in net.named_parameters()
        ]
        lb.compare(f, x, kernel=f).require()
    with pytest.raises(RuntimeError):
        lb.gradcheck(net, torch.ones(6, 3))
    assert all(a is b for a, b in zip(held[3:], net.state_dict(keep_vars=True).values(), strict=True))
    assert all(t.equal(old) and t.dtype == old.dtype and t.grad is None for t, old in zip(held, before))
    assert torch.get_rng_state().equal(random) and not hasattr(net[3], "last")
    assert torch.get_default_dtype() == torch.float32


@DTYPES
def test_two_modules_share_their_parameters_and_their_buffers_are_compared(dtype):
    def net(**settings):
        return nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3, **settings))

    x = torch.randn(16, 4, dtype=dtype)
    lb.compare(net(), x, kernel=net().to(dtype)).require()
    report = lb.compare(net(), x, kernel=net(momentum=0.5).to(dtype), explain=False)
    assert [check.name for check in report.failures] == ["new 1.running_mean", "new 1.running_var"]


def test_a_wrong_buffer_is_not_replaced_and_a_lone_parameter_is_no_pass():
    class Masked(nn.Module):
        def __init__(self, diagonal):
            super().__init__()
            self.register_buffer("mask", torch.ones(4, 4).tril(diagonal))

        def forward(self, x):
            return x * self.mask

    assert lb.compare(Masked(0), torch.randn(4, 4), kernel=Masked(1)).verdict == "fail"
    linear, x = nn.Linear(4, 4, bias=False), torch.randn(2, 4)
    frozen = linear.weight.detach()
    assert verdicts(lb.compare(linear, x, kernel=lambda x: x @ frozen.T))["dweight"] == "unsupported"
    assert verdicts(lb.compare(linear, x, kernel=lambda x: x @ linear.weight.T))["dweight"] == "pass"


def test_recurrent_and_attention_modules():
    x = torch.randn(3, 2, 4)
    for module, inputs in (nn.LSTM(4, 3), [x]), (nn.MultiheadAttention(4, 2), [x, x, x]):
        lb.gradcheck(module, *inputs, method="directions").require()
        lb.compare(module, *inputs, kernel=copy.deepcopy(module)).require()


@DTYPES
def test_dropout_draws_the_same_mask_on_both_sides(dtype):
    x = torch.randn(8, 8, dtype=dtype)
    lb.compare(F.dropout, x, kernel=nn.Dropout(0.5)).require()
    report = lb.compare(F.dropout, x, kernel=lambda x: 2 * x * (torch.rand(x.shape) > 0.5), explain=False)
    assert report.verdict == "fail" and "make the mask an input" in str(report)


def test_kernels_that_work_in_place():
    def into(x, residual):
        residual.add_(x)

    def spoils(x, residual):
        return x.mul_(2) / 2 + residual

    x, residual = torch.randn(2, 3, 4)
    before = x.clone(), residual.clone()
    lb.compare(torch.relu, x, kernel=torch.relu_).require()
    lb.compare(torch.relu_, x, kernel=torch.relu).require()
    lb.compare(torch.add, x, residual, kernel=into).require()
    lb.gradcheck(into, x, residual).require()
    lb.gradcheck(torch.tanh_, x).require()
    assert lb.compare(torch.sub, x, residual, kernel=into).verdict == "fail"
    assert [c.note for c in lb.compare(torch.add, x, residual, kernel=spoils).failures] == [
        "forward wrote to it"
    ]
    assert verdicts(lb.compare(spoils, x, residual, kernel=torch.add))["new x"] == "fail"
    assert x.equal(before[0]) and residual.equal(before[1])


def test_a_backward_that_writes_to_dy_fails():
    class Careless(Scale):
        @staticmethod
        def backward(ctx, dy):
            dw = Scale.backward(ctx, dy)[1]
            return dy.mul_(ctx.saved_tensors[1]), dw, None

    inputs = torch.randn(4, 5), torch.randn(5), 1
    for report in lb.gradcheck(Careless, *inputs), lb.compare(scale, *inputs, kernel=Careless):
        assert [check.name for check in report.failures] == ["dy"]


@DTYPES
def test_a_numpy_reference_checks_the_forward_pass_and_says_so(dtype):
    def reference(x):
        return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)

    x = torch.randn(4, 5, dtype=dtype)
    report = lb.compare(reference, x, kernel=partial(torch.softmax, dim=-1))
    assert verdicts(report) == {"y": "pass"} and "Only the forward pass" in str(report)
    assert lb.compare(reference, x, kernel=partial(torch.softmax, dim=0)).verdict == "fail"


@pytest.mark.parametrize("training", [True, False])
def test_a_numpy_reference_is_given_arrays(training):
    def reference(x):
        return x / np.sqrt(x.var())  # a tensor's var() divides by n - 1

    lb.compare(
        reference, torch.randn(4), kernel=lambda x: x / x.std(correction=0), training=training
    ).require()


@DTYPES
def test_an_op_or_a_pair_of_functions_on_either_side(dtype):
    x, pair = torch.randn(4, 5, dtype=dtype), (torch.sin, lambda dy, x: dy * torch.cos(x))
    assert verdicts(lb.compare(lb.ops.Tanh(), x, kernel=torch.tanh)) == {"y": "pass", "dx": "pass"}
    assert verdicts(lb.compare(torch.sin, x, kernel=pair)) == {"y": "pass", "dx0": "pass"}
    assert verdicts(lb.compare((np.sin, lambda dy, x: dy), x, kernel=torch.sin)) == {
        "y": "pass",
        "dx": "fail",
    }


def test_a_torch_kernel_on_an_ops_whole_record():
    assert set(lb.compare(lb.ops.Tanh, kernel=torch.tanh).counts) == {"pass"}


def test_a_missing_backward_is_no_pass_and_is_told_the_keyword():
    def kernel(x):
        return torch.from_numpy(np.tanh(x.detach().numpy()))

    x = torch.randn(4, 5)
    for reference in torch.tanh, lb.ops.Tanh():
        report = lb.compare(reference, x, kernel=kernel)
        assert report.verdict == "unsupported" and report["y"].passed and "training=False" in str(report)
        assert lb.compare(reference, x, kernel=kernel, training=False).passed
    assert lb.gradcheck(kernel, x).verdict == "unsupported"
    report = lb.compare(lambda x: (x.sin(), x.cos()), x, kernel=lambda x: (x.sin(), x.cos().detach()))
    assert report.verdict == "unsupported" and "y1 has a gradient in the reference" in str(report)


def test_a_bound_that_zeros_would_meet_is_no_pass():
    def norm(x):
        return F.layer_norm(x, [64])

    x = (200 + torch.randn(4, 64)).bfloat16()
    for kernel in norm, lambda x: 0 * x:
        report = lb.compare(norm, x, kernel=kernel, training=False)
        assert report.verdict == "inconclusive" and "zeros would pass" in str(report)
    # A gradient that really is 0 is another matter.
    lb.compare(
        lambda x, c: (x + c).softmax(1), x - 200, x[:, :1] - 200, kernel=lambda x, c: (x + c).softmax(1)
    ).require()


def test_awkward_sizes_find_a_lost_tail():
    def blocked(logits, labels):
        classes = logits.shape[1] // 8 * 8 or None
        return (logits[:, :classes].logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]).mean()

    inputs = torch.randn(4, 32), torch.tensor([0, 31, 5, 9])
    lb.compare(F.cross_entropy, *inputs, kernel=blocked).require()
    report = lb.compare(F.cross_entropy, *inputs, kernel=blocked, vary="nv, n:v")
    assert [check.name for check in report.failures] == ["y [v=17]", "dinput [v=17]"]
    assert repeated(report, blocked=blocked).verdict == "fail"
    report = lb.compare(F.cross_entropy, *inputs, kernel=F.cross_entropy, vary="nv, n:v")
    assert report.passed and "n=129, v=" in str(report) and "column-major" in str(report)


def test_an_axis_that_cannot_vary_is_no_pass():
    norm = nn.LayerNorm(5)
    assert lb.compare(norm, torch.randn(2, 3, 5), kernel=norm, vary="n...").passed
    report = lb.compare(norm, torch.randn(2, 3, 5), kernel=norm, vary={"input": "...d"})
    assert report.verdict == "unsupported" and "Not judged, since the reference refuses them: d=1" in str(
        report
    )


@pytest.mark.parametrize("careless", ["x", "dy"])
def test_awkward_strides_find_a_kernel_that_ignores_them(careless):
    def read(x, name):
        return x.as_strided(x.shape, (x.shape[1], 1)) if name == careless else x

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * read(x, "x"))
        backward = staticmethod(lambda ctx, dy: 2 * read(dy, "dy"))

    x = torch.randn(4, 6)
    assert lb.compare(lambda x: 2 * x, x, kernel=Double, vary="nd", strides=False).passed
    (failure,) = lb.compare(lambda x: 2 * x, x, kernel=Double, strides=True).failures
    assert failure.name == f"{'y' if careless == 'x' else 'dx'} [column-major]" and "strides" in failure.hint


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"vary": "nd"}, ValueError, r"a term for each of \['x', 'w'\]"),
        ({"vary": "nd, n"}, ValueError, "'n' is 4 before w, and 5 in it"),
        ({"vary": "n, d"}, ValueError, r"x has shape \(4, 5\)"),
        ({"vary": {"z": "n"}}, ValueError, "must name some of"),
        ({"vary": "__, _"}, ValueError, "no letter"),
        ({"wrt": "z"}, ValueError, "wrt must name"),
        ({"dtype": "int8"}, ValueError, "dtype must be"),
        ({"kernel": None}, TypeError, "with a kernel="),
        ({"colour": 1}, TypeError, "colour"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        lb.compare(scale, torch.randn(4, 5), torch.randn(5), **{"kernel": scale} | keywords)


def test_a_kernel_that_takes_only_float32_is_told_the_keyword():
    def kernel(x):
        assert x.dtype == torch.float32
        return x.tanh()

    with pytest.raises(TypeError, match='dtype="float32"'):
        lb.gradcheck(kernel, torch.randn(5))
    assert lb.gradcheck(kernel, torch.randn(5), dtype=torch.float32).passed
    assert 'dtype="float32"' in str(lb.compare(torch.tanh, torch.randn(5).double(), kernel=kernel))
