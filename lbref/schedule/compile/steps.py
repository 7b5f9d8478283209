"""What a schedule is made of: slots that stand for arrays, and steps that read and write them.

All of it is plain data, which a later pass may reorder, repeat or drop. ``Execution`` turns it into calls.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from ...backend import Kernel, Spec, View
from ...backend.base import op_types
from ...layers import Node, Place

FORWARD, RECOMPUTE, BACKWARD, UPDATE = "forward", "recompute", "backward", "update"
INPUT, ACTIVATION, SAVED, ERROR_SIGNAL, SCRATCH = "input", "activation", "saved", "error signal", "scratch"
RECOMPUTED, WEIGHT, GRADIENT = "recomputed", "weight", "gradient"
#: A weight that ranks put together from their shards: once for forward, and again in that place for backward.
GATHERED = "gathered weight"


@dataclass(frozen=True, eq=False)
class Slot:
    """An array at a ``place`` in the training state, or else one that the memory plan finds room for."""

    name: str
    spec: Spec
    role: str
    place: Place | None = None

    @classmethod
    def at(cls, place: Place, spec: Spec) -> "Slot":
        return cls(str(place), spec, place.block, place)

    def __str__(self) -> str:
        return f"d({self.name})" if self.role == ERROR_SIGNAL else self.name


@dataclass(frozen=True, eq=False)
class Task:
    """A kernel at its place in a graph. If it fuses several ``parts``, its ``node`` stands for them all."""

    node: Node
    kernel: Kernel
    parts: tuple[Node, ...]
    inputs: tuple[Any, ...]  # slots, and None for an absent input
    outputs: tuple[Slot, ...]
    saved: dict[str, Slot]
    #: For each input and output: None, or the view of its slot that the kernel sees. So it is with gradients.
    input_views: tuple[View | None, ...]
    output_views: tuple[View | None, ...]

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(part.layer for part in self.parts))

    def scratch(self, specs: Mapping[str, Spec]) -> dict[str, Slot]:
        return {name: Slot(f"{self.node.layer}:{name}", spec, SCRATCH) for name, spec in specs.items()}


@dataclass(frozen=True, eq=False)
class Step:
    """The backend's own "copy", "add" or "fill" of one slot, an "upload" by the user, or a subclass."""

    phase: str
    layer: str
    label: str
    reads: Sequence[Slot]
    writes: Sequence[Slot]
    #: What "fill" writes.
    value: float = 0
    #: A slot that is read and one that is written, which may be the same memory.
    in_place: tuple[Slot, Slot] | None = None
    task: Task | None = None
    #: Which one it serves, if the batch is cut into several.
    micro_batch: int | None = None

    def renamed(self, slots: Mapping[Slot, Slot]) -> Self:
        """The same step, with other slots in place of some."""

        def swap(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(swap, value))
            if isinstance(value, dict):
                return dict(zip(value, map(swap, value.values())))
            return slots.get(value, value) if isinstance(value, Slot) else value

        return replace(self, **swap(vars(self)))

    def __str__(self) -> str:
        reads, writes = (
            [str(s) for s in slots if s.role not in (SAVED, SCRATCH)] for slots in (self.reads, self.writes)
        )
        if self.task and not self.task.outputs:  # it only makes a view
            reads, writes = (
                [x.name for x in side] for side in (self.task.node.inputs, self.task.node.outputs)
            )
        ops = "+".join(kind.__name__ for kind in op_types(self.task.node.op)) if self.task else ""
        call = f"{ops or self.label}({', '.join(reads)})" + f"  [{self.label}]" * bool(ops)
        number = "" if self.micro_batch is None else f"{self.micro_batch:2} "
        return f"{self.phase:8} {number}{', '.join(writes)} = {call}"


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckIndices(Step):
    """Checks those integer inputs of a task that exist only once the steps before it have run."""

    checked: Task


@dataclass(frozen=True, eq=False, kw_only=True)
class Compute(Step):
    """One pass of a task's kernel, with a slot for each of its ``Buffers``. Backward has ``dinputs``."""

    task: Task = field()
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    saved: Mapping[str, Slot]
    scratch: Mapping[str, Slot]
    doutputs: Sequence[Any] = ()
    dinputs: Sequence[Any] = ()
    accumulate: Collection[int] = ()

    @classmethod
    def forward(cls, task: Task, phase: str = FORWARD) -> "Compute":
        kernel, scratch = task.kernel, task.scratch(task.kernel.forward_scratch)
        writes = [*task.outputs, *task.saved.values(), *scratch.values()]
        return cls(
            *(phase, task.node.layer, kernel.label, present(task.inputs), writes),
            in_place=(task.inputs[0], task.outputs[0]) if kernel.in_place else None,
            task=task,
            inputs=task.inputs,
            outputs=task.outputs,
            saved=task.saved,
            scratch=scratch,
        )


class Passes(NamedTuple):
    """The steps of one micro-batch, or of a whole batch."""

    forward: list[Step]
    backward: list[Step]


def present(slots: Iterable[Slot | None]) -> list[Slot]:
    return [slot for slot in slots if slot]
