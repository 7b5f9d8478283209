"""Every entrywise function, and every run of them, as a CUDA loop that is generated from its formula."""

from collections.abc import Mapping, Sequence
from math import isfinite, isnan, prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Call, Spec
from lbref.backend.generated import Access, GeneratedKernel
from lbref.ops import Shape
from lbref.ops.tracing import Program

from ..kernel import GpuKernel, shared_scratch, twins
from ..loops import C_TYPES, Loop, offset
from ..totals import BroadcastTotal

SAME_NAME = "sqrt exp expm1 log log1p floor ceil rint trunc sin cos tan sinh cosh tanh erf erfinv"
OPERATORS = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/"},
    **{
        "equal": "==",
        "not_equal": "!=",
        "less": "<",
        "less_equal": "<=",
        "greater": ">",
        "greater_equal": ">=",
    },
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
}
#: CUDA C for each of NumPy's functions. Each comparison is written so that a NaN stays one.
FUNCTIONS = {
    **{name: name + "({0})" for name in SAME_NAME.split()},
    **{f"arc{name}": f"a{name}({{0}})" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in OPERATORS.items()},
    "power": "pow({0}, {1})",
    "fmod": "fmod({0}, {1})",
    "hypot": "hypot({0}, {1})",
    "astype": "{0}",
    "negative": "-{0}",
    "invert": "!{0}",
    "absolute": "{0} <= 0 ? 0 - {0} : {0}",
    "where": "{0} ? {1} : {2}",
    "maximum": "{0} < {1} || {1} != {1} ? {1} : {0}",
    "minimum": "{0} > {1} || {1} != {1} ? {1} : {0}",
    "sigmoid": "({0} >= 0 ? 1 : exp({0})) / (1 + exp(-fabs({0})))",
    "normal_pdf": "exp(-{0} * {0} / 2) * (T)0.3989422804014327",
    "normal_cdf": "erfc(-{0} * (T)0.7071067811865476) / 2",
}


def literal(number: Any) -> str:
    if not isinstance(number, float):
        return f"(long long){number % 2**64}ull"
    if isfinite(number):
        return repr(number)
    return "log((T)-1)" if isnan(number) else "-" * (number > 0) + "log((T)0)"  # NVRTC has no math.h


def statements(program: Program, loads: Sequence[str]) -> tuple[str, list[str]]:
    """CUDA C for a program whose variables are these expressions, and the names of its results."""
    lines: list[str] = []

    def emit(name: str, dtype: np.dtype, *operands: Any) -> str:
        text = literal(*operands) if name == "number" else FUNCTIONS[name].format(*operands)
        lines.append(f"const {C_TYPES[dtype.name]} v{len(lines)} = {text};")
        return f"v{len(lines) - 1}"

    results = program.run([emit("astype", *pair) for pair in zip(program.dtypes, loads)], emit)
    return "\n".join(lines), results


@twins.of(ops.Formula)
@twins.of(ops.Formula, ops.Reduce)
class Generated(GeneratedKernel, GpuKernel):
    name, functions = "entrywise", FUNCTIONS

    def scratch(self, targets: Sequence[Shape]) -> dict[str, Spec]:
        whole = Spec(self.whole, self.dtype)
        return shared_scratch(BroadcastTotal(whole, shape).total for shape in targets if shape != self.whole)

    def loop(
        self,
        program: Program,
        sources: Sequence[Access],
        targets: Sequence[Access],
        scratch: Mapping[str, Any],
    ) -> list[Call]:
        """A launch for each target that is summed, and then one for the others, which may overwrite dy."""
        whole, loads, variables = Spec(self.whole, self.dtype), [], dict[Any, Any]()
        for k, (array, shape, _) in enumerate(sources):
            strides = [stride * (size > 1) for size, stride in zip(shape, Spec(shape, self.dtype).strides)]
            text, own = ("j", {}) if shape == self.whole else offset("j", self.whole, strides, f"x{k}_")
            loads.append(f"x{k}[{text}]")
            variables |= {f"x{k}": array, **own}
        body, results = statements(program, loads)
        calls, stores, outputs = [], "", dict[Any, Any]()
        for k, ((array, shape, add), result) in enumerate(zip(targets, results)):
            if shape != self.whole:
                total = BroadcastTotal(whole, shape, f"[&](int j) {{{body} return {result};}}")
                calls += total(self.gpu, array, scratch, None, add, **variables)
            else:
                stores += f"y{k}[i] = add{k} ? y{k}[i] + {result} : {result};"
                outputs |= {f"y{k}": array, f"add{k}": int(add)}
        if outputs:
            calls += Loop("entrywise", f"const int j = i; {body} {stores}")(
                self.gpu, prod(self.whole), **outputs, **variables
            )
        return calls
