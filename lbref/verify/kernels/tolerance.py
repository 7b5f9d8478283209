"""How far a correct kernel may lie from the float64 reference.

    bound = eps (8 + sqrt(n)) largest  +  4 sensitivity  +  stated * largest

``eps`` belongs to the dtype, ``n`` is the number of terms summed into an entry, and ``largest`` is the
largest reference value in the tensor. ``sensitivity`` is measured: how far the reference itself moves when
its inputs, and what it saves for backward, move by one rounding. It covers cancellation, saturation and long
recurrences, which no formula foresees.

Tensors that are stored in bfloat16 or float16 are taken to be summed in float32. A share of ``largest`` in
those formats would hide most entries of a softmax, so what their own rounding adds is bounded entry by entry:

    bound = the bound in float32  +  eps (size + mean size)  +  k (sensitivity + mean sensitivity)

with k = 2 for an output, and 3 for a gradient, which has been through both passes.

An op or a kernel with other arithmetic says so in plain attributes, which every report shows:

- ``precision``: "tf32", "float16" or "bfloat16", if operands are rounded to that before they are multiplied;
- ``error_bound``: a further error as a share of ``largest``, such as 2e-5 for Winograd's algorithm.
  Integer results must be exact without it, and with it may be off by that much, rounded up.
"""

from dataclasses import dataclass
from math import prod, sqrt
from typing import Any

import numpy as np

from ... import ops
from ...ops import Array, Op, Shape
from ...ops.axes import axes_of
from ...ops.random import scramble

EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}

HALVES = "float16", "bfloat16"


@dataclass(frozen=True)
class ErrorModel:
    dtype: str
    precision: str | None = None
    error_bound: float = 0.0
    #: One of ``HALVES``, if tensors are stored in that.
    storage: str | None = None

    @classmethod
    def of(cls, dtype: Any, *sources: Any, storage: str | None = None) -> "ErrorModel":
        """The loosest that any of ``sources``, which are ops and kernels, states."""
        parts = [part for s in sources for part in (s.ops if isinstance(s, ops.Chain) else [s])]
        stated = [name for part in parts if (name := getattr(part, "precision", None))]
        precision = max((name for name in stated if name in EPS), key=EPS.__getitem__, default=None)
        return cls(str(dtype), precision, max(getattr(part, "error_bound", 0.0) for part in parts), storage)

    @property
    def operand_eps(self) -> float:
        return max(EPS[self.dtype], EPS[self.precision or self.dtype])

    def bound(self, largest: float, terms: float, sensitivity: float) -> float:
        rounding = EPS[self.dtype] * (7 + sqrt(terms)) + self.operand_eps
        underflow = float(np.finfo(self.dtype).tiny) * terms
        return (rounding + self.error_bound) * largest + 4 * sensitivity + underflow

    @property
    def eps(self) -> float:
        """The size of the roundings that sensitivity is measured with."""
        return max(self.operand_eps, EPS[self.storage or self.dtype])

    def bounds(self, exact: Array, terms: float, sensitivity: Array, is_gradient: bool) -> Array:
        """One for each entry of a tensor that is stored in half precision."""
        size = np.nan_to_num(np.abs(exact), posinf=0)
        own = self.eps * size + (3 if is_gradient else 2) * sensitivity
        summed = self.bound(largest(size), terms, largest(sensitivity) * self.operand_eps / self.eps)
        underflow = 2.0**-24 * sqrt(max(terms, 1)) if self.storage == "float16" else 0
        return own + (own.mean() + summed + underflow)

    def __str__(self) -> str:
        operands = f" with {self.precision} operands" if self.precision else ""
        stated = f", plus {self.error_bound:g} of the largest value" if self.error_bound else ""
        sums = f", sums in {self.dtype}" if self.storage else ""
        return f"{self.storage or self.dtype} rounding{sums}{operands}{stated}"


def rounded(x: Any, dtype: str) -> Any:
    """x with the values that it would have in ``dtype``. Half precision is held in float32."""
    if x is None or dtype not in EPS:
        return x
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401 (it lets NumPy hold bfloat16)
    return np.asarray(x, dtype).astype(np.float32 if dtype in HALVES else dtype, copy=False)


def jitter(x: Any, eps: float, trial: int) -> Any:
    """x, moved as if by a rounding. Equal values move alike and 0 stays, so ties and kinks survive."""
    if x is None or x.dtype.kind != "f":
        return x
    bits = scramble(np.ascontiguousarray(x, np.float64).reshape(-1).view(np.uint64) + np.uint64(trial + 1))
    return x * (1 + eps * (bits / 2.0**63 - 1).reshape(x.shape))


def jitter_input(x: Any, eps: float, trial: int) -> Any:
    """Whole numbers stay too: they are exact, and an op such as a clip may have its kink at one."""
    return x if x is None or x.dtype.kind != "f" else np.where(x == np.rint(x), x, jitter(x, eps, trial))


def jitter_saved(saved: Any, eps: float, trial: int) -> Any:
    """What an op saved, as if a kernel had stored it. Near y = 1, that is all that 1 - y^2 is made of."""
    if isinstance(saved, np.ndarray):
        return jitter(saved, eps, trial)
    if hasattr(saved, "_asdict"):  # but for an LSTM's cell, where moving off the clip would open a gradient
        fields = {k: jitter_saved(v, eps, trial) for k, v in saved._asdict().items() if k != "cell"}
        return saved._replace(**fields)
    return (
        type(saved)(jitter_saved(part, eps, trial) for part in saved)
        if type(saved) in (tuple, list)
        else saved
    )


def largest(x: Array) -> float:
    """The largest finite magnitude."""
    return float(np.max(np.abs(x, dtype=np.float64), where=np.isfinite(x), initial=0))


def terms_summed(op: Op, inputs: list[Any], outputs: list[Shape]) -> int:
    """About how many terms an op adds up in all. Over a tensor's size, that is its reduction length."""
    if isinstance(op, ops.Chain):
        totals = []

        def visit(part: Op, own: list[Any]) -> tuple[Shape, ...]:
            shapes = part.output_shapes(*own)
            totals.append(terms_summed(part, own, list(shapes)))
            return shapes

        op.walk(inputs, visit)
        return sum(totals)
    axes = axes_of(op, inputs, outputs)
    return axes.terms() if axes else max(prod(shape) for shape in (*inputs, *outputs) if shape is not None)
