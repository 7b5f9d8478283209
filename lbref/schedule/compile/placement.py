"""Where tensors and weights live. Here, whole and in this process; ``lbref.parallel`` splits them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...backend import Backend, Kernel, Problem, Spec
from ...layers import Graph, Tensor
from ...ops import Array, Shape
from .kernels import plan_kernel
from .request import Request
from .steps import Passes, Step


class Placement:
    """All that a model needs to know about ranks. A ``whole`` array is global, and a ``part`` is this rank's.

    Every rank calls ``agree``, ``totals`` and the ``gather`` methods together.
    """

    rank, size = 0, 1

    def distribute(self, graph: Graph, specs: Mapping[str, Spec], request: Request) -> Graph:
        """This rank's own graph."""
        return graph

    def plan(self, problem: Problem, chosen: Backend, home: Backend) -> Kernel:
        """The kernel for an op of that graph."""
        return plan_kernel(problem, chosen, home)

    def finish(self, passes: Passes) -> Passes:
        """The last changes to the steps of one micro-batch."""
        return passes

    def interleave(self, micro_batches: Sequence[Passes]) -> list[Step]:
        """The order of their steps. Here each one is finished, and its memory free, before the next."""
        return [step for forward, backward in micro_batches for step in (*forward, *backward)]

    def stage_of(self, layer: str) -> tuple[int, int]:
        """A layer's place in a pipeline, and how many micro-batches are alive there at once."""
        return 0, 1

    def strategy_of(self, layer: str) -> str:
        """How a layer is split, for ``describe()``."""
        return ""

    def agree(
        self, task: Request | str, arrays: Mapping[str, Any], state: Any, optimizer: Any = None
    ) -> None:
        """Raise unless all ranks are about to do the same, to the same arrays, with the same model."""

    def assigned(self, name: str, whole: Array, step: int) -> None:
        """Note what the user has put into the training state, for ``agree`` to compare."""

    def totals(self, terms: Sequence[float]) -> Sequence[float]:
        """Each number, added up over the ranks."""
        return terms

    # Activations and error signals, for tensors of the graph that ``distribute`` returned

    def box(self, name: str, shape: Shape) -> tuple[slice, ...]:
        """The part of an input that this rank reads."""
        return tuple(slice(0, size) for size in shape)

    def select(self, tensor: Tensor, whole: Any, first: int = 0) -> Any:
        """This rank's part of a tensor whose samples are those of ``whole`` from ``first`` on."""
        return whole[first : first + tensor.shape[0]]

    def gather(self, tensor: Tensor, part: Array) -> Array:
        return part

    # Weights, by key. What a rank updates of one, it also has of the gradient and the optimizer's state

    def weight_shape(self, key: str, whole: Shape) -> Shape:
        return whole

    def stored(self, key: str, part: Spec) -> Spec:
        """What this rank updates of its ``part`` of a weight: all of it, or a ``Shard``."""
        return part

    def holds_whole(self, key: str) -> bool:
        """Whether every rank stores the whole weight."""
        return True

    def share_update(self, keys: Collection[str]) -> Graph:
        """The epilogue that tells the other ranks of an update of these weights."""
        return Graph()

    def copies(self, key: str) -> int:
        """How many ranks hold this rank's part of the weight. That is ``size`` if it is not sharded."""
        return 1

    def select_weight(self, key: str, whole: Array, sharded: bool = True) -> Array:
        return whole

    def gather_weight(self, key: str, part: Array) -> Array:
        return part
