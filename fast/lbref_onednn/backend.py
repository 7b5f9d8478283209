"""The backend object: its options, and how it moves memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lbref import backend, ops
from lbref.backend import Call, Order, Redirect
from lbref.ops import Array, Shape
from lbref.ops.bfloat16 import InBFloat16

from . import addresses, native
from .affine import WEIGHTS
from .convolution.geometry import kernel_order
from .linear import MATRIX_ORDER
from .movement import copy_in_runs
from .primitive import copy
from .twins import twins

#: From this many entries, it pays to bind a single copy so that all threads share it.
SHARED_COPY, SHARED_TRANSPOSE = 1 << 17, 1 << 15


class Backend(backend.Backend):
    """oneDNN's primitives, and compiled loops where it has none or they are faster.

    ``fusion=False`` gives each op a kernel of its own. ``winograd=False`` keeps to direct convolution.
    ``autotune=True`` times the algorithms that fit each convolution, so results can differ between runs.
    ``rnn_primitives=True`` prefers oneDNN's RNN primitives to the compiled scan, wherever they can serve.
    """

    name = "onednn"
    twins = twins

    def __init__(
        self,
        *,
        fusion: bool = True,
        winograd: bool = True,
        autotune: bool = False,
        rnn_primitives: bool = False,
    ) -> None:
        super().__init__(fusion=fusion)
        self.winograd, self.autotune = winograd, autotune
        self.rnn_primitives = rnn_primitives
        native.library()

    def fuses(self, types: tuple[type, ...]) -> bool:
        # In its three parts, a batch norm makes no more passes, and its last part takes in a Sum and a Relu.
        return types != (ops.BatchNormalization,) and super().fuses(types)

    def weight_order(self, op: ops.Op, position: int, shape: Shape) -> Order | None:
        op = op.op if isinstance(op, InBFloat16) else op
        if position == WEIGHTS and isinstance(op, ops.Convolution | ops.Deconvolution):
            return kernel_order(len(shape))
        return MATRIX_ORDER if position == WEIGHTS and isinstance(op, ops.FullyConnected) else None

    def about(self) -> dict[str, str]:
        version = ".".join(map(str, native.library().version))
        return {"onednn": version, "isa": native.isa(), "threads": str(native.threads())}

    def copy(self, target: Array, source: Array) -> list[Call]:
        return [copy_in_runs(target, source) or copy(target, source)]

    def add(self, target: Array, source: Array) -> list[Call]:
        return [copy_in_runs(target, source, adding=True) or copy(target, source, add=True)]

    def redirect(self, calls: Sequence[Call], home: Array) -> Redirect | None:
        return addresses.redirect(calls, home)

    def upload(self, target: Array, source: Any) -> None:
        if _shared(target, source):
            self.replay(self.copy(target, source))()
        else:
            super().upload(target, source)

    def download(self, source: Array) -> Array:
        self.upload(result := np.empty(source.shape, source.dtype), source)
        return result


def _shared(target: Array, source: Any) -> bool:
    if target.size < SHARED_TRANSPOSE or not isinstance(source, np.ndarray):
        return False
    large = target.size >= SHARED_COPY or target.strides != source.strides
    return large and target.dtype == source.dtype == np.float32
