"""Each formula on numbers from all over float32, entry by entry, for any backend's generated loops."""

import itertools

import numpy as np

from lbref import ops
from lbref.backend import Twin
from lbref.ops.calls import padded_inputs
from lbref.verify.cases.formulas import EXACT, TABLE, composite

EPS, TINY, HUGE = (float(getattr(np.finfo("float32"), name)) for name in ("eps", "tiny", "max"))
EDGES = [0, 0.5, 1, 1 - EPS / 2, 1 + EPS, 2, 2.5, 3, 88.5, 88.72, 88.73, 89.4, HUGE, np.inf, np.nan]
POWERS = [composite((ops.Pow, "x0", n)) for n in (-2, -1, -0.5, 0, 0.5, 1, 2, 3)]
OPS = [*TABLE, ops.Gelu(True), ops.Round(True), *POWERS]


def arguments(count):
    sizes = [*np.geomspace(1e-36, 1e38, 300), *np.linspace(0, 1, 200), *np.linspace(1, 15, 200)]
    sizes = EDGES + (sizes + list(1 - np.geomspace(1e-7, 0.1, 50)) if count == 1 else [1e-9, 0.3, 7.7, 1e9])
    both = np.float32([*sizes, *np.negative(sizes)])
    return [x.reshape(1, -1) for x in np.meshgrid(*[both] * count)]


def assert_accurate(op, backend):
    inputs = arguments(len(padded_inputs(op, ())) or 1)
    twin = Twin(op, backend, op.differentiable)
    got, binding = twin.forward(*inputs)
    with np.errstate(all="ignore"):
        exact, saved = op.forward(*[x.astype(float) for x in inputs])
        # A formula of several steps may be off by as much as a rounding of its input would make it.
        moved = abs(op.forward(*[x.astype(float) * (1 - EPS) for x in inputs])[0] - exact)
        composed = isinstance(op, ops.Gelu | ops.HardSigmoid | ops.HardSwish)
        bound = 6 * EPS * abs(exact) + 4 * composed * np.nan_to_num(moved)
        bound += 100 * TINY  # exp(x) may become 0 below TINY, and Silu multiplies that by x
        if isinstance(op, ops.SafeDivide):  # a quotient may overflow in float32 alone
            exact = np.where(abs(exact) > HUGE, 0, exact)
        rounded = exact.astype("float32")
        right = (abs(got - exact) <= bound) & np.isfinite(rounded) | (got == rounded)
        right |= np.isnan(got) & np.isnan(exact)
        assert right.all(), [x[~right][:5] for x in (*inputs, got, exact)]
        if not op.differentiable:
            return
        # The same formulas in NumPy's float32 overflow in the same places.
        dy = np.ones_like(got)
        saved = op.forward(*inputs)[1]._replace(y=got)
        for dx, expected in zip(twin.backward(binding, dy), op.backward(saved, dy)):
            right = np.isclose(dx, expected, 32 * EPS, 16 * EPS, equal_nan=True)
            assert right.all(), [x[~right][:5] for x in (*inputs, dx, expected)]


def assert_integers_exact(backend):
    edges = [0, 1, -1, 7, -7, 2**53 + 1, 2**63 - 1, -(2**63)]
    a, b = np.array(list(itertools.product(edges, repeat=2))).T[:, None]
    for op in EXACT, *[composite((kind, "x0", "x1")) for kind in (ops.FloorDivide, ops.Mod, ops.Fmod)]:
        np.testing.assert_array_equal(Twin(op, backend).forward(a, b)[0], op.forward(a, b)[0], strict=True)
