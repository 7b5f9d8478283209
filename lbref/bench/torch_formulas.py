"""PyTorch's form of each entrywise function."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

from .. import ops

RENAMED: dict[type, Any] = {
    ops.FloorDivide: torch.floor_divide,
    ops.Mod: torch.remainder,
    ops.Equal: torch.eq,
    ops.NotEqual: torch.ne,
    ops.LessEqual: torch.le,
    ops.GreaterEqual: torch.ge,
    ops.LogicalNot: torch.logical_not,
    ops.LogicalAnd: torch.logical_and,
    ops.LogicalOr: torch.logical_or,
    ops.LogicalXor: torch.logical_xor,
    ops.SafeDivide: lambda a, b: torch.nan_to_num(a / b, 0, 0, 0),
    ops.Select: lambda condition, a, b: torch.where(condition != 0, a, b),
    ops.PRelu: lambda x, slope: torch.where(x > 0, x, slope * x),
    ops.Softplus: lambda x: F.softplus(x, threshold=40),
    ops.Sum: lambda first, *rest: sum(rest, first),
}
WITH_SETTINGS: dict[type, Any] = {
    ops.Scale: lambda op: lambda x: op.constant * x,
    ops.Clamp: lambda op: (
        lambda x: x.clamp(op.min, op.max) if None in (op.min, op.max) else F.hardtanh(x, op.min, op.max)
    ),
    ops.Round: lambda op: (lambda x: x.sign() * (x.abs() + 0.5).floor()) if op.half_away else torch.round,
    ops.LeakyRelu: lambda op: torch.nn.LeakyReLU(op.negative_slope),
    ops.Elu: lambda op: torch.nn.ELU(op.alpha),
    ops.Gelu: lambda op: torch.nn.GELU("tanh" if op.approximate else "none"),
    ops.HardSigmoid: lambda op: lambda x: F.hardtanh(op.alpha * x + op.beta, 0, 1),
}


def in_torch(op: ops.Formula) -> Callable[..., Any]:
    """A function of tensors that have the batch axis first, and whose other axes broadcast."""
    kind, name = type(op), type(op).__name__.lower()
    own = WITH_SETTINGS[kind](op) if kind in WITH_SETTINGS else RENAMED.get(kind)
    function = own or getattr(torch, name, None) or getattr(F, name)

    def apply(*inputs: Any) -> Any:
        ndim = max(x.ndim for x in inputs)
        y = function(*[x if x.ndim == ndim else x[:, *[None] * (ndim - x.ndim)] for x in inputs])
        return y.to(torch.result_type(inputs[0], inputs[-1])) if y.dtype == torch.bool else y

    return apply
