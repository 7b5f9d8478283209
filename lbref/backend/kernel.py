"""A kernel is the twin of an op: planned for shapes, bound once to buffers, then called again and again."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..ops import Array, Op
from ..ops.bfloat16 import InBFloat16, in_precision
from ..ops.calls import describe_outputs
from .spec import Spec
from .view import View

if TYPE_CHECKING:
    from .base import Backend

Call = Callable[[], object]


@dataclass(frozen=True)
class HostCall:
    """A call that communicates, waits for the device or runs Python. No CUDA graph can hold it."""

    function: Call

    def __call__(self) -> None:
        self.function()


class Unsupported(NotImplementedError):
    """A backend has no kernel for a problem. The message says why."""


@dataclass(frozen=True)
class Problem:
    """What a kernel is asked to do. The op has checked the shapes and dtypes already."""

    op: Any
    inputs: tuple[Any, ...]  # a Spec for each input, in its present layout; None if absent
    outputs: tuple[Spec, ...]
    wanted: tuple[bool, ...]  # for each input: will backward be asked for its gradient?
    seeded: tuple[bool, ...]  # for each output: will backward be given its gradient?
    #: "bfloat16" if the ``factors`` of the op's matrix products are to be rounded to that.
    precision: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.op, InBFloat16):  # a case or a check names the definition
            vars(self).update(op=self.op.op, precision=self.op.precision)

    @property
    def definition(self) -> Op:
        """What the kernel must compute."""
        return in_precision(self.op, self.precision)

    @property
    def factors(self) -> list[int]:
        return InBFloat16(self.op).factors(self.inputs)

    @classmethod
    def of(cls, op: Op, inputs: Sequence[Spec | None], training: bool = True) -> "Problem":
        """``op`` on its own. In training, every gradient that exists is wanted."""
        outputs = tuple(Spec(*output) for output in describe_outputs(op, inputs))

        def flags(specs: Sequence[Spec | None]) -> tuple[bool, ...]:
            return tuple(
                training and op.differentiable and s is not None and s.dtype.kind == "f" for s in specs
            )

        return cls(op, tuple(inputs), outputs, flags(inputs), flags(outputs))

    @property
    def training(self) -> bool:
        """Whether a backward pass follows."""
        return any(self.wanted)


class Kernel:
    """A plan for one ``Problem``. The constructor raises ``Unsupported`` or fills in the declarations below.

    A kernel owns no tensor and may be bound many times, so it keeps nothing from a binding on ``self``.
    Buffers arrive aligned and holding rubbish. Each call must keep alive whatever it points at. Inputs and
    ``doutputs`` are only read. Backward runs at most once after each forward, and may ruin ``saved``.
    """

    #: What ``describe()`` shows, after the backend's name.
    name = "kernel"
    #: In place of the backend's name, for code that is not the backend's: "comm" for messages, and "split"
    #: for the bookkeeping of a rank's part.
    owner = ""
    #: Whether output 0 may be input 0's memory, and ``dinputs[0]`` that of ``doutputs[0]``.
    in_place = False
    #: The inputs whose gradient backward can add to what the buffer holds. The schedule adds the others.
    accumulates: Collection[int] = ()
    #: Whether other ranks take part, so that no rank may repeat it alone.
    communicates = False

    def __init__(self, problem: Problem, backend: "Backend") -> None:
        self.problem, self.op, self.backend = problem, problem.op, backend
        #: The layouts that the kernel needs and gives. A gradient has its tensor's.
        self.inputs: list[Any] = list(problem.inputs)
        self.outputs: list[Spec] = list(problem.outputs)
        #: The inputs and outputs that backward reads. It is handed None for the others.
        self.needs_inputs: Collection[int] = range(len(problem.inputs))
        self.needs_outputs: Collection[int] = ()
        #: Buffers that last from forward to backward, and buffers that last for one of the two.
        self.saved: dict[str, Spec] = {}
        self.forward_scratch: dict[str, Spec] = {}
        self.backward_scratch: dict[str, Spec] = {}

    def reads_view(self, position: int, view: View) -> bool:
        """Whether an input and its gradient may be this part of a larger tensor, in the declared order."""
        return False

    def writes_view(self, position: int, view: View) -> bool:
        """The same for an output."""
        return False

    def forward(self, buffers: "Buffers") -> list[Call]:
        """The calls that overwrite ``buffers.outputs`` and ``buffers.saved``."""
        raise NotImplementedError

    def backward(self, buffers: "Buffers") -> list[Call]:
        """The calls that fill each of ``buffers.dinputs`` that is not None."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        return f"{self.owner or self.backend.name}:{self.name}"


@dataclass(eq=False)
class Pack:
    """Weights rearranged for a kernel, and the version of the weights that they were made from."""

    array: Array
    calls: list[Call]
    version: int = -1

    def refresh(self, version: int) -> None:
        if self.version != version:
            for call in self.calls:
                call()
            self.version = version


@dataclass
class Buffers:
    """The arrays that a kernel is bound to, each laid out as the kernel declared."""

    backend: "Backend"
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    saved: Mapping[str, Array]
    scratch: Mapping[str, Array]
    #: Python objects that one binding's forward leaves for its backward.
    notes: dict[str, Any]
    #: For backward: None where a gradient is not seeded, or not wanted.
    doutputs: Sequence[Any] = ()
    dinputs: Sequence[Any] = ()
    #: The positions in ``dinputs`` to add to. The others are overwritten.
    accumulate: Collection[int] = ()
    #: For each input that is one of the model's weights, its key.
    weights: Mapping[int, str] = field(default_factory=dict)
    shared_pack: Callable[[Hashable, Callable[[], Pack]], Pack] | None = None
    #: In inference, the inputs that are weights which ranks have gathered for just this step.
    gathered: Collection[int] = ()

    def pack(
        self, key: Hashable, spec: Spec, fill: Callable[[Array], list[Call]], sources: Sequence[int]
    ) -> tuple[Array, list[Call]]:
        """For inference: an array that ``fill`` derives from inputs ``sources``, and calls to run first.

        If those inputs are weights there are no such calls: the array is refilled only when the weights
        change, and shared by all bindings that give the same ``key``. ``fill`` must not use scratch buffers.
        """

        def make() -> Pack:
            array = self.backend.empty(spec)
            return Pack(array, fill(array))

        present = [i for i in sources if self.inputs[i] is not None]
        if self.shared_pack and all(i in self.weights for i in present):
            return self.shared_pack((key, spec, *[self.weights[i] for i in present]), make).array, []
        if self.shared_pack and all(i in self.gathered for i in present):
            # Layers take turns with one array, or every rank would keep all the weights after all.
            array = self.shared_pack((key, spec, *present), lambda: Pack(self.backend.empty(spec), [])).array
            return array, fill(array)
        own = make()
        return own.array, own.calls
