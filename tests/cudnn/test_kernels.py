"""Every case through the stand-in. It reads each descriptor back from the real cuDNN, holds each output
shape to cuDNN's own, and has NVRTC compile each kernel that is launched."""

import sys

import numpy as np
import pytest

import lbref as lb
import lbref_cudnn
from lbref import ops
from lbref.backend import Problem, Spec, Twin, Unsupported, get_backend
from lbref.verify import records, select, verify
from lbref_cudnn.loops import Loop

RECURRENT = ("RNN", "GRU", "LSTM")
KINDS = {
    name for name in records() if hasattr(ops, name) or name.startswith(tuple(f"{r}+" for r in RECURRENT))
}


def plan(backend, op, *shapes, dtype="float32", training=True):
    return backend.plan(Problem.of(op, [shape and Spec(shape, dtype) for shape in shapes], training))


def algorithms(kernel):
    return [primitive.choice.algorithm.name for primitive in kernel.primitives.values()]


@pytest.mark.parametrize("record", sorted(KINDS))
def test_every_case_passes(device, record):
    dtypes = ["float32"] if record.startswith(RECURRENT) else ["float32", "float64"]
    table = verify("cudnn", only=record, dtypes=dtypes)
    assert table.passed and not table.failures, table
    # A stack that cuDNN cannot take as one runs layer by layer.
    declined = [row.title for row in table.rows if not row.kernel and "+" not in record]
    assert all(title.startswith("Pooling/") and "4-d" in title for title in declined), declined


def test_recurrent_cases_pass_in_float64(device):
    table = verify("cudnn", ["GRU/*plain", "RNN/length 0", "LSTM*/projection", "*/clipped"], ["float64"])
    assert {row.verdict for row in table.rows} == {"pass"}, table


def test_nvrtc_compiles_every_kernel_in_both_dtypes(device, stand_in):
    modules = [module for name, module in sys.modules.items() if name.startswith("lbref_cudnn.")]
    loops = {f"lbref_{v.name}" for m in modules for v in vars(m).values() if isinstance(v, Loop)}
    some = ["Relu", "Sum", "FullyConnected", "Embedding", "*Update", "Pooling/max plain", "GRU/length 0"]
    for dtype in ("float32", "float64"):
        device.counts.clear()
        assert verify("cudnn", some, [dtype]).passed
        assert loops == {name for name in device.counts if name.startswith("lbref_")}
    with pytest.raises(AssertionError, match="undefined"):
        stand_in.kernels.cubin('extern "C" __global__ void f() { x = 1; }')


@pytest.mark.parametrize("seed", range(40))
def test_any_window_stays_on_cudnn(backend, seed):
    """A distributed model has thin inputs with uneven padding, which may be all that a window sees."""
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 4).item(), rng.integers(1, 3).item()
    inputs, size, stride, dilation = (tuple(row) for row in rng.integers(1, 4, (4, rank)).tolist())
    padding = rng.integers(0, 5, (rank, 2))
    padding[:, seed % 2] += np.maximum((np.array(size) - 1) * dilation + 1 - inputs - padding.sum(axis=1), 0)
    settings = stride, tuple(map(tuple, padding.tolist())), dilation, groups
    x, kernel = rng.normal(size=(2, 4, *inputs)), rng.normal(size=(2, 4 // groups, *size))
    y, _ = ops.Convolution(*settings).forward(x, kernel)
    extra = tuple(
        -axis.overhang + axis.after for axis in ops.Convolution(*settings).window(x.shape, kernel.shape)
    )
    for op, source in ((ops.Convolution(*settings), x), (ops.Deconvolution(*settings, extra), y)):
        report = lb.compare(op, source, kernel, backend=backend)
        assert report.passed and report.kernel == "cudnn:convolution", report


def test_native_kernels_are_the_ones_that_run(backend):
    kernels = {row.title: row.kernel for row in verify(backend, ["*onvolution/*3-d", "LSTM/clipped"]).rows}
    assert set(kernels.values()) == {"cudnn:convolution", "cudnn:rnn"}, kernels


PRODUCTS = [
    "Convolution/large",
    "Convolution/everything",
    "Deconvolution/same",
    "FullyConnected/image",
    "GRU/plain",
]


@pytest.mark.parametrize("math", ["tf32", "float16"])
def test_tensor_cores_are_used_on_request_and_stated(device, math):
    table = verify("cudnn", [*PRODUCTS, "Pooling/max plain", "BatchNormalization/image"], math=math)
    assert {row.verdict for row in table.rows} == {"pass"}, table
    assert all((math in row.method) == ("float32" in row.title) for row in table.rows[: 4 * len(PRODUCTS)])


def test_the_checks_would_notice_tf32_by_default(device, monkeypatch):
    monkeypatch.setitem(lbref_cudnn.backend.MATH, "exact", lbref_cudnn.backend.MATH["tf32"])
    monkeypatch.setitem(lbref_cudnn.linear.COMPUTE, "exact", lbref_cudnn.linear.COMPUTE["tf32"])
    assert {row.verdict for row in verify("cudnn", PRODUCTS, ["float32"]).rows} == {"fail"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["WINOGRAD_NONFUSED", "ALGO_WINOGRAD_NONFUSED", "ALGO_WINOGRAD_NONFUSED"]),
        ({"winograd": False}, ["GEMM", "ALGO_1", "ALGO_1"]),
        ({"workspace_limit": 2000}, ["GEMM", "ALGO_1", "ALGO_1"]),
        ({"workspace_limit": 0, "deterministic": False}, ["IMPLICIT_GEMM", "ALGO_0", "ALGO_0"]),
        ({"winograd": False, "math": "tf32"}, ["FFT_TILING", "ALGO_FFT_TILING", "ALGO_FFT_TILING"]),
        ({"measure": True}, ["IMPLICIT_GEMM", "ALGO_1", "ALGO_1"]),
        ({"measure": True, "deterministic": False}, ["IMPLICIT_GEMM", "ALGO_0", "ALGO_0"]),
    ],
)
def test_options_choose_the_algorithms(device, options, expected):
    backend, shapes = get_backend("cudnn", **options), ((2, 32, 6, 6), (32, 32, 3, 3))
    assert algorithms(plan(backend, ops.Convolution(), *shapes)) == expected
    assert algorithms(plan(backend, ops.Convolution(), *shapes)) == expected
    assert device.counts["searches"] == 3
    plan(backend, ops.Convolution(), (3, 32, 6, 6), shapes[1], training=False)
    assert device.counts["searches"] == 4


def test_an_algorithm_that_the_ranking_leaves_out_is_still_found(device, backend):
    device.quirks.add("short ranking")
    kernel = plan(backend, ops.Convolution(), (2, 3, 6, 6), (4, 3, 3, 3))
    assert algorithms(kernel) == ["IMPLICIT_GEMM", "ALGO_1", "ALGO_1"]


@pytest.mark.parametrize(
    ("quirk", "case"),
    [
        ("all race", "Convolution/3-d"),
        ("stores cells unclipped", "LSTM/clipped"),
        ("padded matrices", "GRU/plain"),
    ],
)
def test_array_code_takes_what_a_cudnn_would_do_differently(device, quirk, case):
    device.quirks.add(quirk)
    report = lb.compare(*select(case), backend="cudnn")
    assert report.passed and report.kernel == "cudnn:cupy"


def test_array_code_takes_what_cudnn_cannot_express(backend):
    square = (2, 3, 4), (16, 4), (16, 4), (16,), (16,), None, None, None, (4, 4)
    assert plan(backend, ops.LSTM(), *square).label == "cudnn:cupy"
    assert plan(backend, ops.RNN(), (1, 65536, 1), (1, 1), (1, 1), (1,), (1,)).label == "cudnn:cupy"
    for batch in 1, 65536:
        assert plan(backend, ops.BatchNormalization(), (batch, 2), (2,), (2,)).label == "cudnn:cupy"


def test_what_no_kernel_can_do_is_refused_with_the_reason(device, backend):
    with pytest.raises(Unsupported, match="2\\^31 entries or more: use a smaller batch"):
        plan(backend, ops.Relu(), (2, 2048, 1024, 1024))
    with pytest.raises(Unsupported, match="all be float32 or all float64"):
        plan(backend, ops.Relu(), (2, 3), dtype="float16")
    device.failures["cudnnGetRNNWeightSpaceSize"] = 3002
    with pytest.raises(Unsupported, match="no kernel for GRU: cudnnGetRNNWeightSpaceSize: .*NOT_SUPPORTED"):
        plan(backend, ops.GRU(), (1, 2, 1), (3, 1), (3, 1), (3,), (3,))


def test_a_twin_takes_cupy_arrays(backend, rng):
    x, matrix = rng.normal(size=(3, 4)), rng.normal(size=(2, 4))
    y, _ = Twin(ops.FullyConnected(), backend).forward(*map(backend.cupy.asarray, (x, matrix)))
    np.testing.assert_allclose(y, x @ matrix.T)


@pytest.mark.parametrize("case", ["Convolution/everything", "Deconvolution/output padding", "LSTM/lengths"])
def test_gradcheck_runs_on_the_backends_own_float64_kernels(device, case):
    assert lb.gradcheck(*select(case), backend="cudnn", method="directions").passed
    assert device.calls
