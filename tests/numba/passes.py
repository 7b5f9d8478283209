"""Running the passes of a convolution on guarded buffers, against the float64 reference."""

import numpy as np

import lbref as lb
from lbref.backend import Spec
from lbref.ops import convolution as reference
from lbref.ops.tracing import Program, Symbol
from lbref.ops.window import slide
from lbref_numba.gemm.macrokernel import NO_EPILOGUE, Epilogue
from lbref_numba.ops.convolution import choice, cost
from lbref_numba.ops.convolution.geometry import Geometry
from lbref_numba.ops.convolution.winograd import passes as winograd
from lbref_numba.ops.convolution.winograd.tiling import tile_axis

ROLES = "forward", "adjoint", "gradient"
RELU = Program.of([lb.ops.Relu().value(Symbol.variable("x", np.float32))])
WHOLE_EPILOGUE = Epilogue(True, True, RELU)


def geometry(x, filters, kernel, stride=1, padding=0, dilation=1, groups=1):
    window = slide(x[2:], kernel, stride, padding, dilation)
    return Geometry(x[0], x[1], filters, groups, window)


def guarded(spec, value=np.nan):
    """A buffer, and a check that nothing was written on either side of it."""
    memory = lb.get_backend("reference").allocate(spec.nbytes + 1024)
    memory.fill(0xFF)  # NaN, so a read out of bounds shows too
    array = spec.view(memory, 512)
    if spec.dtype == np.float32:
        array[...] = value
    return array, lambda: (memory[:512] == 0xFF).all() and (memory[-512:] == 0xFF).all()


def draw(shape, role, epilogue=NO_EPILOGUE, mean=0):
    """The two factors of a pass, its bias and its addend."""
    rng = np.random.default_rng(0)
    x, kernel, dy = (rng.standard_normal(spec.shape, np.float32) for spec in (shape.x, shape.kernel, shape.y))
    factors = {
        "forward": (x + mean, kernel),
        "adjoint": (dy + mean, kernel),
        "gradient": (x + mean, dy + mean),
    }
    result = specs(shape, role)[2].shape
    bias, addend = rng.standard_normal(result[1], np.float32), rng.standard_normal(result, np.float32)
    return *factors[role], bias if epilogue.bias else None, addend if epilogue.add else None


def specs(shape, role):
    x, kernel, y = shape.x, shape.kernel, shape.y
    return {"forward": (x, kernel, y), "adjoint": (y, kernel, x), "gradient": (x, y, kernel)}[role]


def exact(shape, role, a, b, bias=None, addend=None, relu=None):
    function = {"forward": reference.convolve, "adjoint": reference.input_gradient}
    function = function.get(role, reference.kernel_gradient)
    with np.errstate(invalid="ignore"):
        result = function(a.astype(np.float64), b.astype(np.float64), shape.window, shape.groups)
    result += 0 if bias is None else bias.reshape(-1, *[1] * len(shape.window))
    result += 0 if addend is None else addend
    return np.maximum(result, 0) if relu else result


def run(plan, shape, role, a, b, bias=None, addend=None):
    checks = []

    def buffer(spec, value=np.nan):
        array, check = guarded(spec, value)
        checks.append(check)
        return array

    first, second, spec = specs(shape, role)
    a, b, result, scratch = buffer(first, a), buffer(second, b), buffer(spec), buffer(plan.scratch)
    if role == "gradient":
        calls = plan.bind(a, b, result, scratch)
    else:
        bias = bias if bias is None else buffer(Spec(bias.shape, np.float32), bias)
        weights = buffer(plan.packed) if plan.packed else b
        calls = plan.pack(weights, b) if plan.packed else []
        calls += plan.bind(
            a, weights, result, bias, addend if addend is None else buffer(spec, addend), scratch
        )
    for call in calls:
        call()
    assert all(check() for check in checks), "something was written out of bounds"
    return result


def tiled(shape, role, m, relu=None, training=True):
    """Winograd's algorithm on tiles of m outputs along each axis."""
    axes = [tile_axis(axis, m, role == "adjoint") for axis in shape.window]
    work = cost.Work.of(shape, axes, role, training)
    if role == "gradient":
        return winograd.WinogradGradient(shape, axes, work)
    return winograd.WinogradProduct(shape, axes, work, role == "adjoint", relu)


def assert_right(shape, role, epilogue=NO_EPILOGUE, training=True, mean=0, plans=None):
    """Check each algorithm, and return their names."""
    operands = draw(shape, role, epilogue, mean)
    expected = exact(shape, role, *operands, epilogue.activation)
    plans = plans or list(choice._candidates(shape, role, epilogue, training, winograd=True))
    assert plans
    for plan in plans:
        error = abs(run(plan, shape, role, *operands) - expected).max() / (abs(expected).max() or 1)
        assert error < (winograd.ERROR_BOUND if "winograd" in plan.name else 2e-6), (plan.name, shape, role)
    return [plan.name for plan in plans]


def random_geometry(rng, channels=(1, 3, 16, 19)):
    """Like the convolutions of a rank: small inputs, and padding that is lopsided or wider than they are."""
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 16])
    kernel, stride, dilation = (
        rng.choice(c, rank).tolist() for c in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2])
    )
    padding = rng.integers(0, 4, (rank, 2))
    sizes = [
        max((k - 1) * d + 1 - sum(p), 1) + rng.integers(24 // rank**2)
        for k, d, p in zip(kernel, dilation, padding)
    ]
    c, f = (rng.choice(channels, 2) if groups < 16 else np.ones(2, int)) * groups
    x = tuple(map(int, (rng.integers(1, 4), c, *sizes)))
    return geometry(x, int(f), kernel, stride, padding.tolist(), dilation, int(groups))
