"""Attention, with and without its four projections."""

from math import inf
from typing import Any

from .. import ops
from ..ops.base import require
from .base import Layer, Lowering, stream
from .entrywise import Select
from .graph import Tensor
from .initializers import GlorotUniformInitializer


class AttentionLayer(Layer):
    """What both layers share."""

    num_heads: int
    causal: bool
    rotary: bool
    dropout: float
    scale: float | None = None

    def setup(self) -> None:
        require(0 <= self.dropout < 1, f"dropout must be at least 0 and below 1, got {self.dropout}")

    def attend(
        self, emit: Lowering, q: Tensor, k: Tensor, v: Tensor, lengths: Any, bias: Any = None
    ) -> Tensor:
        # Under a causal mask the queries are the last of the keys' steps, as they are in cached decoding.
        start = k.shape[1] - q.shape[1] if self.causal and min(len(q.shape), len(k.shape)) > 1 else 0
        if self.rotary:
            q, k = emit(ops.Rotary(self.num_heads, start), q), emit(ops.Rotary(self.num_heads), k)
        drops = emit.training and self.dropout > 0
        keep_prob, own = (1 - self.dropout, stream(emit.name)) if drops else (1.0, 0)
        op = ops.Attention(self.num_heads, self.causal, self.scale, keep_prob, own, (0, 0, start, 0))
        return emit(op, q, k, v, lengths, bias, emit.graph.counter if drops else None)


class MultiHeadAttention(AttentionLayer):
    """Dims (T, D) in and out. Keys and values come from ``memory``, of dims (S, M), or else from the input.

    ``lengths`` is an integer layer of dims (): how many of the keys are valid. ``causal`` hides the keys
    after each query, and takes the last query and the last key to be the same step. ``rotary`` gives queries
    and keys rotary positions. ``dropout`` is the share of the probabilities that is dropped in training.

    Weights: ``query_matrix`` and ``output_matrix`` (D, D), ``key_matrix`` and ``value_matrix`` (D, M), and
    ``query_bias`` and so on, (D,). Head i has the rows from i * D / num_heads, as in PyTorch.
    """

    def __init__(
        self,
        parent: Layer,
        num_heads: int,
        memory: Layer | None = None,
        causal: bool = False,
        lengths: Layer | None = None,
        rotary: bool = False,
        dropout: float = 0,
        has_bias: bool = True,
        **options: Any,
    ) -> None:
        self.num_heads, self.causal, self.rotary = num_heads, bool(causal), bool(rotary)
        self.dropout, self.has_bias = float(dropout), bool(has_bias)
        super().__init__(parent, memory, lengths, **options)

    def setup(self) -> None:
        super().setup()
        x, memory, _ = self.operands
        memory = x if memory is None else memory
        for name, dims in {"the input": x.dims, "memory": memory.dims}.items():
            require(len(dims) == 2 and dims[1], f"{name} must have dims (time, a fixed width), got {dims}")
        width, source = x.dims[1], memory.dims[1]
        for role, inputs in {"query": width, "key": source, "value": source, "output": width}.items():
            self.declare(f"{role}_matrix", (width, inputs), GlorotUniformInitializer(), (inputs, width))
            if self.has_bias:
                self.declare(f"{role}_bias", (width,), 0)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        def project(role: str, x: Tensor) -> Tensor:
            weights = emit.weight(f"{role}_matrix"), emit.weight(f"{role}_bias")
            return emit(ops.ChannelwiseFullyConnected(), x, *weights)

        x, memory, lengths = parents
        q, k, v = project("query", x), project("key", memory or x), project("value", memory or x)
        return project("output", self.attend(emit, q, k, v, lengths))


class ScaledDotProductAttention(AttentionLayer):
    """Attention alone, without weights: dims (T, H d), (S, H d) and (S, H e) give (T, H e), with H heads.

    ``bias`` is added to the scores, and its dims broadcast to (H, T, S). Where it is -inf, the key is hidden.
    So it is where ``mask``, of such dims too, is 0. A query that sees no key gives 0. ``scale`` multiplies
    q . k, and defaults to 1 / sqrt(d). The other arguments are ``MultiHeadAttention``'s.
    """

    shorthands = ("mask",)

    def __init__(
        self,
        query: Layer,
        key: Layer,
        value: Layer,
        num_heads: int = 1,
        causal: bool = False,
        lengths: Layer | None = None,
        bias: Layer | None = None,
        scale: float | None = None,
        rotary: bool = False,
        dropout: float = 0,
        mask: Layer | None = None,
        **options: Any,
    ) -> None:
        if mask is not None:
            bias = Select(mask, 0.0 if bias is None else bias, -inf)
        self.num_heads, self.causal, self.rotary = num_heads, bool(causal), bool(rotary)
        self.scale, self.dropout = None if scale is None else float(scale), float(dropout)
        super().__init__(query, key, value, lengths, bias, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        return self.attend(emit, *parents)
