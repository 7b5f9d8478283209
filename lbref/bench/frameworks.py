"""Planted bugs in fused kernels, given to lbref's checks and to PyTorch's: python -m lbref.bench.frameworks

PyTorch's run at their default tolerances. Its own CPU kernels, which are right, count the false failures.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import torch

from ..verify import compare, gradcheck
from ..viz.style import Table
from .fused import ATTENTION, BUGS, CROSS_ENTROPY, LAYER_NORM, RMS_NORM, Workload

DTYPES = torch.float32, torch.bfloat16, torch.float16
WORKLOADS = ATTENTION, LAYER_NORM, RMS_NORM, CROSS_ENTROPY
Check = Callable[[Workload, Any, list[Any]], bool]


def widened(inputs: list[Any]) -> list[Any]:
    return [x.detach().double().requires_grad_() if x.requires_grad else x for x in inputs]


def lbref_compare(workload: Workload, kernel: Any, inputs: list[Any]) -> bool:
    return compare(workload.function, *inputs, kernel=kernel, explain=False).passed


def torch_assert_close(workload: Workload, kernel: Any, inputs: list[Any]) -> bool:
    """On the output and the gradients, against the same float64 reference rounded to the kernel's dtype."""

    def results(function: Any, arguments: list[Any]) -> list[Any]:
        y = function(*arguments)
        dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(inputs[0].dtype)
        gradients = torch.autograd.grad(y, [x for x in arguments if x.requires_grad], dy.to(y.dtype))
        return [x.to(dy.dtype) for x in (y, *gradients)]

    try:
        torch.testing.assert_close(results(kernel, inputs), results(workload.function, widened(inputs)))
    except AssertionError:
        return False
    return True


def lbref_gradcheck(workload: Workload, kernel: Any, inputs: list[Any]) -> bool:
    return gradcheck(kernel, *inputs, explain=False).passed


def torch_gradcheck(workload: Workload, kernel: Any, inputs: list[Any]) -> bool:
    return torch.autograd.gradcheck(kernel, widened(inputs), raise_exception=False)


def missed(check: Check, dtype: Any, bugs: Iterable[str] = BUGS) -> list[str]:
    return [bug for bug in bugs if check(BUGS[bug], BUGS[bug].fused(bug), BUGS[bug].draw(dtype))]


def false_failures(check: Check, dtype: Any, seeds: int) -> int:
    return sum(
        not check(own, own.function, own.draw(dtype, seed)) for own in WORKLOADS for seed in range(seeds)
    )


def row(check: Check, dtype: Any, seeds: int, bugs: Sequence[str]) -> tuple[str, ...]:
    unseen, wrong = missed(check, dtype, bugs), false_failures(check, dtype, seeds)
    found, failed = f"{len(bugs) - len(unseen)} of {len(bugs)}", f"{wrong} of {seeds * len(WORKLOADS)}"
    return check.__name__, str(dtype), found, failed, "; ".join(unseen)


def main() -> None:
    small = [bug for bug, own in BUGS.items() if prod(own.shape) < 10_000]  # PyTorch forms the whole Jacobian
    rows = [
        row(check, dtype, 200, [*BUGS]) for check in (lbref_compare, torch_assert_close) for dtype in DTYPES
    ]
    rows += [row(check, torch.float64, 2, small) for check in (lbref_gradcheck, torch_gradcheck)]
    print(Table(("check", "dtype", "bugs found", "false failures", "missed"), rows))


if __name__ == "__main__":
    main()
