"""A backend is a table of twins, and the memory that they work in."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from ..ops import Array, Chain, Formula, Op, Shape
from ..ops.formula import is_formula
from .adapter import ReferenceKernel
from .kernel import Call, Kernel, Problem, Unsupported
from .movement import MOVERS
from .spec import ALIGNMENT, Order, Spec

Planner = Callable[[Problem, Any], Kernel]  # usually a Kernel class
Redirect = Callable[[Array], None]
P = TypeVar("P", bound=Planner)


class Twins:
    """Which kernels stand in for which ops. Of those that fit, the highest ``priority`` is tried first."""

    def __init__(self) -> None:
        self._by_first: dict[type, list[tuple[int, tuple[Any, ...], str | None, Planner]]] = {}

    def of(self, *pattern: Any, priority: int = 0, precision: str | None = None) -> Callable[[P], P]:
        """Register a twin of one op, ``@twins.of(Relu)``, or of a ``Chain``, ``@twins.of(Sum, Relu)``.

        A final ``...`` stands for any number more of the last op. After the first, a tuple stands for any of
        its ops. Subclasses of an op do not match: they may define other maths. But ``Formula`` stands for
        every formula, since a twin traces its maths.
        A twin is offered only the problems of its own ``precision``.
        """

        def register(planner: P) -> P:
            entries = self._by_first.setdefault(pattern[0], [])
            entries.insert(0, (priority, pattern, precision, planner))
            entries.sort(key=lambda entry: -entry[0])
            return planner

        return register

    def matching(self, types: tuple[type, ...], precision: str | None = None) -> Iterator[Planner]:
        families = [(kind, Formula) if is_formula(kind) else (kind,) for kind in types]
        entries = [entry for kind in families[0] for entry in self._by_first.get(kind, ())]
        for _, pattern, own, planner in sorted(entries, key=lambda entry: -entry[0]):
            if pattern[-1] is ...:
                pattern = pattern[:-1] + pattern[-2:-1] * (len(types) - len(pattern) + 1)
            if (len(pattern), own) == (len(types), precision) and all(map(_meets, families, pattern)):
                yield planner


def _meets(family: tuple[type, ...], wanted: Any) -> bool:
    return any(kind in family for kind in wanted) if isinstance(wanted, tuple) else wanted in family


def _never(problem: Problem) -> bool:
    return False


class Partner(NamedTuple):
    """A backend that works in another's memory, and takes the single ops that the other declines.

    It is asked first for the problems where it is ``preferred``. Its kernels keep its name.
    """

    backend: "Backend"
    preferred: Callable[[Problem], bool] = _never


class Backend:
    """Backend "x" is the subclass called ``Backend`` in the module ``lbref_x``. Its options are keywords.

    A subclass sets ``name`` and ``twins``. The memory methods below suit any backend on the host.
    """

    name: ClassVar[str]
    twins: ClassVar[Twins]
    device: ClassVar[str] = "cpu"
    partners: Sequence[Partner] = ()

    def __init__(self, *, fusion: bool = True) -> None:
        self.fusion = fusion

    def plan(self, problem: Problem) -> Kernel:
        """The kernel for ``problem``, or ``Unsupported`` with every twin's reason for declining."""
        op = problem.op
        if any(spec and not spec.size for spec in (*problem.inputs, *problem.outputs)):
            return self.plan_empty(problem)
        own = [*self.twins.matching(op_types(op), problem.precision), *filter(None, [MOVERS.get(type(op))])]
        first: list[Any] = [partner.backend.plan for partner in self.partners if partner.preferred(problem)]
        # A chain that is declined comes back as single ops, which this backend may have twins for.
        last = [] if isinstance(op, Chain) else [partner.backend.plan for partner in self.partners]
        reasons = []
        for plan in first + [partial(_plan_with, planner, self) for planner in own] + last:
            try:
                return plan(problem)
            except Unsupported as reason:
                reasons.append(str(reason))
        what = " + ".join(kind.__name__ for kind in op_types(op))
        what += f" in {problem.precision}" if problem.precision else ""
        raise Unsupported(f"{self.name} has no kernel for {what}: {'; '.join(reasons) or 'it has no twin'}")

    def plan_empty(self, problem: Problem) -> Kernel:
        """Native libraries refuse tensors with no entries, so the op itself says what comes of them."""
        kernel = ReferenceKernel(problem, self)
        kernel.name = "empty"
        return kernel

    def fuses(self, types: tuple[type, ...]) -> bool:
        """Whether it is worth asking for one kernel that does all of these."""
        return self.fusion and any(self.twins.matching(types))

    def weight_order(self, op: Op, position: int, shape: Shape) -> Order | None:
        """How to store the weight that is input ``position`` of ``op``, for any batch. None is row-major."""
        return None

    def about(self) -> dict[str, str]:
        """The versions and hardware that a report should name."""
        return {}

    def allocate(self, nbytes: int) -> Array:
        """Aligned bytes."""
        memory = np.empty(nbytes + ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % ALIGNMENT
        return memory[start : start + nbytes]

    def empty(self, spec: Spec) -> Array:
        return spec.view(self.allocate(spec.nbytes))

    def upload(self, target: Array, source: Any) -> None:
        """Overwrite a buffer with a user's array of the same shape, and of any dtype and strides."""
        np.copyto(target, source, casting="unsafe")

    def download(self, source: Array) -> Array:
        """A row-major NumPy copy of a buffer."""
        return np.array(source, order="C")

    def uploader(self, target: Array) -> Callable[[Any], None]:
        """``upload``, prepared for one buffer that is filled again and again."""
        return partial(self.upload, target)

    def downloader(self, source: Array) -> Callable[[], Array]:
        return partial(self.download, source)

    def copy(self, target: Array, source: Array) -> list[Call]:
        """The calls for ``target[...] = source``, between views of any strides and dtypes."""
        return [partial(np.copyto, target, source, casting="unsafe")]

    def add(self, target: Array, source: Array) -> list[Call]:
        """The calls for ``target += source``, between views of any strides."""
        return [partial(np.add, target, source, out=target)]

    def fill(self, target: Array, value: float) -> list[Call]:
        return [partial(target.fill, value)]

    def redirect(self, calls: Sequence[Call], home: Array) -> Redirect | None:
        """The function that makes ``calls`` use another array in place of ``home``, if they can.

        That array has the layout of ``home``, but is aligned only to its entries.
        """
        return None

    def replay(self, calls: Sequence[Call], repeated: bool = False) -> Call:
        """One call that makes all of ``calls``. ``repeated`` says that it is worth preparing them further."""

        def run() -> None:
            for call in calls:
                call()

        return run

    def synchronize(self) -> None:
        """Wait until every call made so far has finished."""

    def __repr__(self) -> str:
        partners = " and ".join(partner.backend.name for partner in self.partners)
        return f"<backend {self.name}{partners and ', with ' + partners}>"


class Reference(Backend):
    """Every op as it is written in ``lbref.ops``."""

    name = "reference"
    twins = Twins()

    def plan(self, problem: Problem) -> Kernel:
        return next(self.twins.matching(op_types(problem.op), problem.precision), ReferenceKernel)(
            problem, self
        )

    def about(self) -> dict[str, str]:
        return {"numpy": np.__version__}


def _plan_with(planner: Planner, backend: Backend, problem: Problem) -> Kernel:
    return planner(problem, backend)


def op_types(op: Op) -> tuple[type, ...]:
    return tuple(map(type, op.ops)) if isinstance(op, Chain) else (type(op),)
