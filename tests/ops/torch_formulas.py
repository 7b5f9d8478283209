"""PyTorch's form of each row of the table of entrywise functions."""

import functools

from lbref import ops
from tests.conftest import optional

torch = optional("torch")
F = torch.nn.functional

RENAMED = {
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
    ops.PRelu: lambda x, slope: F.relu(x) - slope * F.relu(-x),
    ops.Softplus: functools.partial(F.softplus, threshold=700),
    ops.Sum: lambda *terms: torch.stack(terms).sum(0),
}


def composite(op, *inputs):
    known = {f"x{i}": x for i, x in enumerate(inputs)}
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in inputs])
    for i, (step, *operands) in enumerate(op.steps):
        own = [known[x].to(dtype) if x in known else torch.tensor([x], dtype=dtype) for x in operands]
        known[f"t{i}"] = formula(step, *own)
    return known[f"t{i}"]


WITH_SETTINGS = {
    ops.Scale: lambda op, x: x * op.constant,
    ops.Clamp: lambda op, x: F.hardtanh(x, -(2**60) if op.min is None else op.min, op.max or 2**60),
    ops.Round: lambda op, x: x.sign() * (x.abs() + 0.5).floor() if op.half_away else x.round(),
    ops.LeakyRelu: lambda op, x: F.leaky_relu(x, op.negative_slope),
    ops.Elu: lambda op, x: F.elu(x, op.alpha),
    ops.Gelu: lambda op, x: F.gelu(x, approximate="tanh" if op.approximate else "none"),
    ops.HardSigmoid: lambda op, x: F.hardtanh(op.alpha * x + op.beta, 0, 1),
    ops.Composite: composite,
}


def formula(op, *inputs):
    ndim, name = max(x.ndim for x in inputs), type(op).__name__.lower()
    inputs = [x.reshape(len(x), *[1] * (ndim - x.ndim), *x.shape[1:]) for x in inputs]
    if type(op) in WITH_SETTINGS:
        return WITH_SETTINGS[type(op)](op, *inputs)
    function = RENAMED.get(type(op)) or getattr(torch, name, None) or getattr(F, name)
    y = function(*inputs)
    return y.to(inputs[0].dtype) if y.dtype == torch.bool else y


FORMULAS = dict.fromkeys((*ops.FORMULAS, ops.Composite), formula)
