"""A workload is a network, a batch and something to do with them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import layers as L
from ..ops import Array
from ..schedule.compile.backward import requiring_gradients
from ..training import SGD, Adam, Optimizer
from ..zoo import Blueprint

#: Small, so that thousands of steps on one batch do not drive the gradients into slow subnormal numbers.
LEARN_RATE, MOMENTUM = 1e-3, 0.9
#: AdamW's. With a smaller eps, a gradient that is only rounding error would move its weight by a whole step.
ADAMW_RATE, EPS, DECAY = 1e-5, 1e-6, 0.01

Step = Callable[[], Any]
#: A step that is ready to time, and arrays that show what its first call computed.
Entry = tuple[Step, dict[str, Array]]


@dataclass(frozen=True)
class Workload:
    """task: "train" is ``train_step`` with SGD and momentum, and "predict" is ``predict``. "run" is
    ``forward`` and ``backward`` of the network's one layer, and "kernel" the same on buffers that are ready.
    precision: None, "bfloat16" or "int8".
    targets: the ratio aimed for against the best of the peers whose names start with each key.
    """

    build: Callable[[], Blueprint]
    batch_size: int
    task: str = "train"
    targets: Mapping[str, float] = field(default_factory=dict)
    precision: str | None = None
    #: False where torch.compile would only add minutes of compiling: it leaves recurrent layers as they are.
    compiles: bool = True
    #: Whether "train" uses AdamW, as transformers do.
    adamw: bool = False

    @property
    def one_layer(self) -> bool:
        return self.task in ("run", "kernel")

    def optimizer(self) -> Optimizer:
        if self.adamw:
            return Adam(ADAMW_RATE, eps=EPS, adamw_weight_decay=DECAY)
        return SGD(LEARN_RATE, momentum=MOMENTUM)

    def batch(self, batches: int = 1) -> dict[str, Array]:
        return self.build().random_batch(batches * self.batch_size)

    def has_images(self) -> bool:
        layers = self.build().network.names
        return not self.one_layer and any(isinstance(x, L.Convolution) and len(x.dims) > 2 for x in layers)

    def flops(self) -> float:
        """Multiplications and additions in a step's matrix products, with convolutions as direct ones."""
        network, training = self.build().network, self.task != "predict"
        shapes = {name: x.shape for name, x in self.batch().items()}
        graph = L.lower(network, shapes, network.outputs, training and bool(network.terms), training)
        required = requiring_gradients(graph, graph.weights.values(), graph.goals())
        return float(sum(node.flops() + training * node.flops(required) for node in graph.nodes))
