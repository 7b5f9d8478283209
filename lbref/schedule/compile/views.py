"""Where each tensor is stored. Slices, transposes, reshapes and concatenations are views, and not copies.

A view is copied only for a kernel that cannot read it where it is, and then once for a whole run of such ops.
Steps still read and write whole slots, so lifetimes and gradients need no idea of their own for a view.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import ops
from ...backend import Backend, Kernel, Problem, Spec, View
from ...backend.movement import Reorder, Unmoved
from ...layers import Node, Tensor
from ...ops.base import array_axis
from .steps import ACTIVATION, INPUT, SAVED, Slot, Task

#: What each op makes of a view of its one input. A reshape may give None.
MOVES: dict[type, Callable[[Any, View], View | None]] = {
    ops.Identity: lambda op, x: x,
    ops.StopGradient: lambda op, x: x,
    ops.Concatenation: lambda op, x: x,
    ops.Slice: lambda op, x: x.sliced(op.region(len(x.shape))),
    ops.Transpose: lambda op, x: x.transposed(op.order),
    ops.Reshape: lambda op, x: x.reshaped(op),
}


class Located(NamedTuple):
    """A slot, or with a ``view`` some of its entries."""

    slot: Any
    view: View | None = None


@dataclass(eq=False)
class Join:
    """One buffer for a concatenation and for all that are runs of its pieces, as in a block of a DenseNet."""

    node: Node
    pieces: list[Tensor]
    wanted: bool
    #: It is made when the first piece arrives, in that piece's order.
    slot: Any = None

    def __post_init__(self) -> None:
        self.regions = self.node.op.regions(*[piece.shape for piece in self.pieces])
        self.filled: set[Tensor] = set()

    def locate(self, pieces: Sequence[Tensor], order: Any) -> Located:
        (y,) = self.node.outputs
        self.slot = self.slot or Slot(y.name, Spec(y.shape, y.dtype, order), ACTIVATION)
        (*before, first), (*_, last) = (self.regions[self.pieces.index(pieces[i])] for i in (0, -1))
        return Located(self.slot, View.of(self.slot.spec).sliced((*before, slice(first.start, last.stop))))


def axis_of(concatenation: Node) -> int:
    return array_axis(concatenation.op.axis, len(concatenation.outputs[0].shape))


def find_pieces(concatenations: Sequence[Node]) -> dict[Tensor, list[Tensor]]:
    """What each one's output is made of, with nested ones undone. One that repeats a piece is left out."""
    pieces: dict[Tensor, list[Tensor]] = {}
    axis = {node.outputs[0]: axis_of(node) for node in concatenations}
    for node in concatenations:
        (y,) = node.outputs
        own = [p for x in node.inputs for p in (pieces[x] if x in pieces and axis[x] == axis[y] else [x])]
        if len(set(own)) == len(own):
            pieces[y] = own
    return pieces


def find_joins(nodes: Sequence[Node], wanted: Collection[Tensor]) -> dict[Tensor, tuple[Join, list[Tensor]]]:
    """For the output of each of these concatenations: its buffer, and its pieces."""
    pieces = find_pieces(nodes)
    found, holding = {}, defaultdict[tuple[Tensor, int, bool], list[Join]](list)
    for node in sorted(
        (n for n in nodes if n.outputs[0] in pieces), key=lambda n: -len(pieces[n.outputs[0]])
    ):
        (y,) = node.outputs
        own, kind = pieces[y], (axis_of(node), y in wanted)
        fitting = (j for j in holding[own[0], *kind] if j.pieces[j.pieces.index(own[0]) :][: len(own)] == own)
        if not (join := next(fitting, None)):
            if len(own) == 1:
                continue
            join = Join(node, own, y in wanted)
            for piece in own:
                holding[piece, *kind].append(join)
        found[y] = join, own
    return found


class Storage:
    """The ``slots`` of the tensors that have one, views for the others, and the ``tasks`` so far."""

    def __init__(
        self, slots: dict[Tensor, Slot], home: Backend, requires_gradient: Collection[Tensor]
    ) -> None:
        self.slots, self.home, self.requires_gradient = slots, home, requires_gradient
        self.tasks: list[Task] = []
        self._views: dict[Tensor, Located] = {}
        self._copies: dict[tuple[Located, Spec, bool], Slot] = {}
        self._joins: dict[Tensor, tuple[Join, list[Tensor]]] = {}
        #: The pieces that only concatenations read, which can be written straight to their place.
        self._destinations: dict[Tensor, Join] = {}

    def plan_joins(self, nodes: Sequence[Node], readers: Counter[Tensor]) -> None:
        """These concatenations are to be views."""
        self._joins = find_joins(nodes, self.requires_gradient)
        joined = Counter(x for node in nodes if node.outputs[0] in self._joins for x in node.inputs)
        for join, pieces in self._joins.values():
            self._destinations |= {x: join for x in pieces if joined[x] == readers[x]}

    def locate(self, x: Tensor) -> Located:
        return self._views.get(x) or Located(self.slots[x])

    def spec(self, x: Tensor) -> Spec:
        slot, view = self.locate(x)
        return (view or slot).spec

    def as_view(self, node: Node) -> bool:
        """Make the node's output a view, if it can be one."""
        if node.outputs[0] in self._joins:
            found = self._joined(node)
        elif type(node.op) in MOVES and len(node.inputs) == 1:
            slot, view = self.locate(node.inputs[0])
            view = MOVES[type(node.op)](node.op, view or View.of(slot.spec))
            # A weight's packed forms are known by its slot, so a kernel must see the weight itself there.
            if not view or slot.role not in (ACTIVATION, INPUT):
                return False
            found = Located(slot, view)
        else:
            return False
        self._views[node.outputs[0]] = found
        self.add(node, Unmoved(Problem(node.op, (), (), (), ()), self.home), [node])
        return True

    def _joined(self, node: Node) -> Located:
        join, pieces = self._joins[node.outputs[0]]
        for x in pieces:
            if x not in join.filled:
                join.filled.add(x)
                place, wanted = (
                    join.locate([x], self.spec(x).order),
                    join.wanted and x in self.requires_gradient,
                )
                self._copy(self.locate(x), place, wanted, node.layer)
        return join.locate(pieces, None)

    def read(self, node: Node, kernel: Kernel, shared: bool) -> list[Located]:
        """Each input where it is, or else a copy as the kernel needs it, which may be ``shared``."""
        found = [(x and self.locate(x)) or Located(None) for x in node.inputs]
        for i, (source, spec, wanted) in enumerate(zip(found, kernel.inputs, kernel.problem.wanted)):
            slot, view = source
            fits = slot is None or (view or slot).spec.same_layout(spec)
            if fits and view and not view.whole:
                # The gradient of a part is added to that of the whole, where others may have put theirs.
                adds = i in kernel.accumulates and [own.slot for own in found].count(slot) == 1
                fits = (view.dense or kernel.reads_view(i, view)) and (adds or not wanted)
            if not fits:
                if not shared or (source, spec, wanted) not in self._copies:
                    name = node.inputs[i].name
                    copy = self._copies[source, spec, wanted] = Slot(f"{name}'", spec, ACTIVATION)
                    self._copy(source, Located(copy), wanted, node.layer)
                found[i] = Located(self._copies[source, spec, wanted])
        return found

    def write(self, node: Node, kernel: Kernel) -> list[Located]:
        """A place for each output: in a concatenation if the kernel can write there, or else a new slot."""
        for i, (y, spec) in enumerate(zip(node.outputs, kernel.outputs)):
            if y in self._destinations and y not in self.slots:
                join = self._destinations[y]
                view: Any = (place := join.locate([y], spec.order)).view
                if view.spec.same_layout(spec) and (view.dense or kernel.writes_view(i, view)):
                    self._views[y] = place
                    join.filled.add(y)
                    continue
            self.slots.setdefault(y, Slot(y.name, spec, ACTIVATION))
        return list(map(self.locate, node.outputs))

    def add(
        self,
        node: Node,
        kernel: Kernel,
        parts: Sequence[Node],
        inputs: Sequence[Located] = (),
        outputs: Sequence[Located] = (),
    ) -> None:
        """Append a task."""
        saved = {name: Slot(f"{node.layer}:{name}", spec, SAVED) for name, spec in kernel.saved.items()}
        read, written = (tuple(own.slot for own in side) for side in (inputs, outputs))
        views = (tuple(own.view for own in side) for side in (inputs, outputs))
        self.tasks.append(Task(node, kernel, tuple(parts), read, written, saved, *views))

    def _copy(self, source: Located, target: Located, wanted: bool, layer: str) -> None:
        old, new = ((own.view or own.slot).spec for own in (source, target))
        problem = Problem(ops.Identity(), (old,), (new,), (wanted,), (wanted,))
        node = Node(problem.op, (), (), layer)
        self.add(node, Reorder(problem, self.home), [node], [source], [target])
