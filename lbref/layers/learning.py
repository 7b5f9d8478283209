"""Layers with weights, apart from the norms and the recurrent ones."""

from dataclasses import replace
from math import prod
from typing import Any, ClassVar

import numpy as np

from .. import ops
from ..ops import Shape
from ..ops.base import require, require_count
from ..ops.calls import Adopted
from ..ops.window import Ints, Padding, per_axis
from .base import Layer, Lowering, Part, Weight
from .graph import Tensor
from .initializers import HeNormalInitializer, Initializer, NormalInitializer, ValueInitializer, WithZeroRow
from .sources import as_dims


class Convolution(Layer):
    """Weights: ``kernel`` (F, C / groups, *kernel_size) and ``bias`` (F,).

    Each setting is an integer or one for each spatial axis. ``padding`` may also hold (before, after)
    pairs, or be "same", which gives ceil(input / stride) outputs and puts the odd zero after.
    """

    def __init__(
        self,
        parent: Layer,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        has_bias: bool = True,
        **options: Any,
    ) -> None:
        self.out_channels, self.kernel_size, self.has_bias = out_channels, kernel_size, has_bias
        self.op = self.make_op(stride, padding, dilation, groups)
        super().__init__(parent, **options)

    def make_op(self, *settings: Any) -> ops.Op:
        return ops.Convolution(*settings)

    def kernel_channels(self, channels: int, filters: int) -> Shape:
        return filters, channels // self.op.groups

    def setup(self) -> None:
        dims = self.operands[0].dims
        require(
            len(dims) > 1, f"the input needs a channel axis and at least one spatial axis, got dims {dims}"
        )
        (channels,), groups = self.fixed_dims(slice(1)), require_count("groups", self.op.groups)
        filters = require_count("out_channels", self.out_channels)
        for count, what in (
            (channels, "input"),
            (filters, "output"),
        ):  # before the kernel's shape rounds down
            require(count % groups == 0, f"groups={groups} must divide the {count} {what} channels")
        size = per_axis("kernel_size", self.kernel_size, len(dims) - 1)
        fans = channels // groups * prod(size), filters // groups * prod(size)
        self.declare("kernel", (*self.kernel_channels(channels, filters), *size), HeNormalInitializer(), fans)
        if self.has_bias:
            self.declare("bias", (filters,), 0)


class Deconvolution(Convolution):
    """Weights: ``kernel`` (C, F / groups, *kernel_size) and ``bias`` (F,).

    It takes a ``Convolution``'s arguments. ``padding`` crops the output, "same" to input * stride, and
    ``output_padding`` extends it at the end.
    """

    def __init__(self, parent: Layer, *settings: Any, output_padding: Ints = 0, **keywords: Any) -> None:
        self.output_padding = output_padding
        super().__init__(parent, *settings, **keywords)

    def make_op(self, *settings: Any) -> ops.Op:
        return ops.Deconvolution(*settings, output_padding=self.output_padding)  # type: ignore[misc]

    def kernel_channels(self, channels: int, filters: int) -> Shape:
        return channels, filters // self.op.groups


class FullyConnected(Layer):
    """An affine map of the flattened input. Weights: ``matrix`` (out, in) and ``bias`` (out,).

    The output has dims ``num_neurons``, which may be a tuple, or those of ``hint_layer``.
    """

    op = ops.FullyConnected()

    def __init__(
        self,
        parent: Layer,
        num_neurons: Any = None,
        has_bias: bool = True,
        hint_layer: Layer | None = None,
        **options: Any,
    ) -> None:
        self.num_neurons, self.has_bias, self.hint_layer = num_neurons, has_bias, hint_layer
        super().__init__(parent, **options)

    def setup(self) -> None:
        self.neurons = as_dims(self.num_neurons, self.hint_layer, what="num_neurons")
        self.num_neurons, self.hint_layer = self.neurons, None
        inputs, outputs = prod(self.fixed_dims(slice(self.op.kept_axes - 1, None))), prod(self.neurons)
        self.declare("matrix", (outputs, inputs), HeNormalInitializer(), (inputs, outputs))
        if self.has_bias:
            self.declare("bias", (outputs,), 0)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        y = emit(self.op, *parents, emit.weight("matrix"), emit.weight("bias"))
        return y if len(self.neurons) == 1 else emit(ops.Reshape((*y.shape[1:-1], *self.neurons)), y)


class ChannelwiseFullyConnected(FullyConnected):
    """One affine map for every slice along the first dim: the per-step head of a sequence.

    Each slice's output has dims ``output_channel_dims``, for which ``num_neurons`` is another name.
    """

    op = ops.ChannelwiseFullyConnected()
    shorthands = ("hint_layer", "output_channel_dims")

    def __init__(
        self,
        parent: Layer,
        num_neurons: Any = None,
        *more: Any,
        output_channel_dims: Any = None,
        **keywords: Any,
    ) -> None:
        require(
            None in (num_neurons, output_channel_dims), "give num_neurons or output_channel_dims, not both"
        )
        super().__init__(
            parent, output_channel_dims if num_neurons is None else num_neurons, *more, **keywords
        )


class Embedding(Layer):
    """A vector for each integer. Weight: ``embeddings``, whose row ``padding_idx`` starts and stays at 0.

    An integer that is no row's is an error. With ``outside="zero"``, as in LBANN, it gives zeros.
    """

    def __init__(
        self,
        parent: Layer,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        outside: str = "error",
        **options: Any,
    ) -> None:
        self.num_embeddings, self.embedding_dim, self.outside = num_embeddings, embedding_dim, outside
        self.op = ops.Embedding(padding_idx)
        super().__init__(parent, **options)

    def setup(self) -> None:
        require(self.outside in ("error", "zero"), f'outside must be "error" or "zero", got {self.outside!r}')
        rows = require_count("num_embeddings", self.num_embeddings)
        width = require_count("embedding_dim", self.embedding_dim)
        self.declare("embeddings", (rows, width), NormalInitializer(), (rows, width))
        if "embeddings" not in self.borrowed:
            self.weights["embeddings"] = self.padded(self.weights["embeddings"])

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        (indices,), table = parents, emit.weight("embeddings")
        if self.outside == "error":
            return emit(self.op, indices, table)
        nearest = emit(ops.Composite(((ops.Clamp(0, self.num_embeddings - 1), "x0"),)), indices)
        inside = emit(ops.Composite(((ops.Equal(), "x0", "x1"),)), indices, nearest)
        inside = emit.cast(emit(ops.Reshape((*inside.shape[1:], 1)), inside), emit.dtype)
        return emit(ops.Composite(((ops.Select(), "x1", "x0", 0),)), emit(self.op, nearest, table), inside)

    def padded(self, weight: Weight) -> Weight:
        """``weight``, with its row ``padding_idx`` starting at 0, unless its values were given."""
        if self.op.padding_idx is None or isinstance(weight.initializer, ValueInitializer):
            return weight
        return replace(weight, initializer=WithZeroRow(weight.initializer, self.op.padding_idx))


class EntrywiseScaleBias(Layer):
    """Weights: ``scale`` and ``bias``, each of the input's dims."""

    op = ops.EntrywiseScaleBias()
    covered = slice(None)

    def __init__(self, parent: Layer, **options: Any) -> None:
        super().__init__(parent, **options)

    def setup(self) -> None:
        self.declare("scale", self.fixed_dims(self.covered), 1)
        self.declare("bias", self.fixed_dims(self.covered), 0)


class ChannelwiseScaleBias(EntrywiseScaleBias):
    """Weights: ``scale`` and ``bias``, each (C,)."""

    op = ops.ChannelwiseScaleBias()  # type: ignore[assignment]
    covered = slice(1)


class Apply(Layer):
    """Your own op as a layer. It is called on the parents, then on ``weights``: {key: first value}.

    Further outputs of the op are the layers ``.parts["output1"]`` and so on.
    """

    probes: ClassVar = {1: (240, 480), 2: (24, 48)}  # small, because an op with no shape rule is really run

    def __init__(self, op: Any, *parents: Layer, **options: Any) -> None:
        self.op = op if isinstance(op, ops.Op) else Adopted(op)
        super().__init__(*parents, **options)
        for index in range(1, len(self.output_types)):
            Part(self, f"output{index}", index)

    def setup(self) -> None:
        for key, value in list(self._given.items()):
            value = value.values if isinstance(value, ValueInitializer) else value
            require(not isinstance(value, Initializer), f"{key} must be an array, since that gives its shape")
            self.declare(key, value.shape if isinstance(value, Weight) else np.shape(value), None)

    def settings(self) -> dict[str, Any]:
        return {"op": self.op.op if isinstance(self.op, Adopted) else self.op}

    def lower(self, emit: Lowering, *parents: Any) -> tuple[Tensor, ...]:
        return emit.outputs(self.op, *parents, *map(emit.weight, self.weights))
