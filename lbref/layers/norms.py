"""Normalization layers."""

from math import prod
from typing import Any

import numpy as np

from .. import ops
from ..ops import Shape
from ..ops.base import array_axis, require, require_count
from ..ops.normalization import bessel, count_per_channel
from .base import Layer, Lowering
from .graph import Tensor


class BatchNormalization(Layer):
    """Weights, each (C,): ``scale``, ``bias``, ``running_mean`` and ``running_variance``.

    Training normalizes with the batch's biased variance, and averages the unbiased one. Inference, and a
    frozen layer, use the running statistics. ``variance`` selects LBANN's rules instead: "unbiased"
    normalizes with the unbiased variance, "lbann" floors that at epsilon, and "lbann_biased" the biased one.
    ``statistics_group_size`` keeps statistics within groups of that many ranks; by default they are global.
    """

    def __init__(
        self,
        parent: Layer,
        decay: float = 0.9,
        epsilon: float = 1e-5,
        variance: str = "standard",
        statistics_group_size: int | None = None,
        **options: Any,
    ) -> None:
        self.decay, self.epsilon, self.variance = float(decay), float(epsilon), variance
        self.statistics_group_size = statistics_group_size
        super().__init__(parent, **options)

    def setup(self) -> None:
        rules = ("standard", "unbiased", "lbann", "lbann_biased")
        require(self.variance in rules, f"variance must be one of {rules}, got {self.variance!r}")
        require(0 <= self.decay <= 1, f"decay must be between 0 and 1, got {self.decay}")
        require(self.epsilon >= 0, f"epsilon must not be negative, got {self.epsilon}")
        if self.statistics_group_size is not None:
            require_count("statistics_group_size", self.statistics_group_size)
        size, values = self.initial_weights()
        for key, value in values.items():
            self.declare(key, (size,), value, trainable=not key.startswith("running"))

    def initial_weights(self) -> tuple[int, dict[str, int]]:
        """Their length, and the value of each."""
        require(self.operands[0].dims, "the input needs a channel axis, but it is a scalar")
        return self.fixed_dims(slice(1))[0], {"scale": 1, "bias": 0, "running_mean": 0, "running_variance": 1}

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        return self.normalize(emit, parents[0], emit.weight("scale"), emit.weight("bias"))

    def normalize(self, emit: Lowering, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        running = emit.weight("running_mean"), emit.weight("running_variance")
        if not emit.training or emit.frozen:
            return emit(ops.Normalize(self.epsilon), x, *running, scale, bias)
        mean, variance = emit.outputs(ops.Moments(), x)
        count = count_per_channel(x.shape)
        correction = 1.0 if self.variance == "lbann_biased" else bessel(count)
        if self.variance != "standard":
            floor = 0.0 if self.variance == "unbiased" else self.epsilon
            variance, correction = emit(ops.CorrectVariance(correction, floor), variance), 1.0
        if count > 1:  # one value says nothing about a variance
            averaged = emit.outputs(ops.RunningAverage(self.decay, correction), mean, variance, *running)
            emit.update("running_mean", averaged[0])
            emit.update("running_variance", averaged[1])
        return emit(ops.Normalize(self.epsilon), x, mean, variance, scale, bias)


class EntrywiseBatchNormalization(BatchNormalization):
    """Normalizes each entry over the batch: ``BatchNormalization`` of the flattened input, without its scale
    and bias. Weights: ``running_mean`` and ``running_variance``, each (the size of a sample,).
    """

    def initial_weights(self) -> tuple[int, dict[str, int]]:
        return prod(self.fixed_dims()), {"running_mean": 0, "running_variance": 1}

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        flat = emit(ops.Reshape((-1,)), *parents)
        scale, bias = (emit(ops.Constant(value, flat.shape[1:], emit.dtype.name)) for value in (1.0, 0.0))
        return emit(ops.Reshape(parents[0].shape[1:]), self.normalize(emit, flat, scale, bias))


class SampleNorm(Layer):
    """A norm whose moments are each sample's own, with a ``scale`` and a ``bias`` if it asks for them."""

    epsilon: Any
    has_scale: bool
    has_bias: bool

    def declare_affine(self, shape: Shape) -> None:
        require((self.epsilon or 0) >= 0, f"epsilon must not be negative, got {self.epsilon}")
        for key, value, wanted in ("scale", 1, self.has_scale), ("bias", 0, self.has_bias):
            if wanted:
                require(None not in shape, f"its weights cannot depend on a free axis of the dims {shape}")
                self.declare(key, shape, value)


class LayerNorm(SampleNorm):
    """Normalizes over the dims from ``start_dim`` on. Weights: ``scale`` and ``bias``, each of those dims."""

    def __init__(
        self,
        parent: Layer,
        start_dim: int = -1,
        epsilon: float = 1e-5,
        has_scale: bool = True,
        has_bias: bool = True,
        **options: Any,
    ) -> None:
        self.op, self.epsilon = ops.LayerNorm(start_dim, float(epsilon)), float(epsilon)
        self.has_scale, self.has_bias = bool(has_scale), bool(has_bias)
        super().__init__(parent, **options)

    def setup(self) -> None:
        dims: Any = self.operands[0].dims
        self.declare_affine(dims[array_axis(self.op.start_dim, len(dims) + 1) - 1 :])

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        return emit(self.op, *parents, emit.weight("scale"), emit.weight("bias"))


class RMSNorm(SampleNorm):
    """Divides by the root mean square over the dims from ``start_dim`` on. Weight: ``scale``, of those dims.

    As in PyTorch, ``epsilon`` defaults to the machine epsilon of the dtype in which the layer computes.
    """

    has_bias = False

    def __init__(
        self,
        parent: Layer,
        start_dim: int = -1,
        epsilon: float | None = None,
        has_scale: bool = True,
        **options: Any,
    ) -> None:
        self.start_dim, self.has_scale = start_dim, bool(has_scale)
        self.epsilon = None if epsilon is None else float(epsilon)
        super().__init__(parent, **options)

    def setup(self) -> None:
        dims: Any = self.operands[0].dims
        self.declare_affine(dims[array_axis(self.start_dim, len(dims) + 1) - 1 :])

    def epsilon_in(self, dtype: Any) -> float:
        return float(np.finfo(dtype).eps) if self.epsilon is None else self.epsilon

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        return emit(ops.RMSNorm(self.start_dim, self.epsilon_in(emit.dtype)), *parents, emit.weight("scale"))


class GroupNorm(SampleNorm):
    """Normalizes each of ``num_groups`` runs of channels of an input (C, ...), over all its positions.

    Weights: ``scale`` and ``bias``, each (C,).
    """

    def __init__(
        self,
        parent: Layer,
        num_groups: int,
        epsilon: float = 1e-5,
        has_scale: bool = True,
        has_bias: bool = True,
        **options: Any,
    ) -> None:
        self.num_groups, self.epsilon = num_groups, float(epsilon)
        self.has_scale, self.has_bias = bool(has_scale), bool(has_bias)
        super().__init__(parent, **options)

    def setup(self) -> None:
        dims: Any = self.operands[0].dims
        require(dims and dims[0], f"the input needs a fixed number of channels, got dims {dims}")
        groups = require_count("num_groups", self.num_groups)
        require(dims[0] % groups == 0, f"num_groups={groups} must divide the {dims[0]} channels")
        self.group_size = dims[0] // groups
        self.declare_affine(dims[:1])

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        """In three parts, between which ranks can average. A backend runs them as one ``ops.GroupNorm``."""
        (x,), size = parents, self.group_size
        x = x if x.dtype == emit.dtype else emit(ops.Cast(emit.dtype.name), x)
        centre = emit(ops.GroupMean(size), x)
        moments = emit.outputs(ops.GroupMoments(size), x, centre)
        weights = emit.weight("scale"), emit.weight("bias")
        return emit(ops.GroupNormalize(size, self.epsilon), x, centre, *moments, *weights)


class InstanceNorm(GroupNorm):
    """Normalizes each channel of an input (C, ...) over its positions, in training and in inference alike.

    As in PyTorch it has no weights, unless it is asked for a ``scale`` or a ``bias``, each (C,).
    """

    def __init__(
        self,
        parent: Layer,
        epsilon: float = 1e-5,
        has_scale: bool = False,
        has_bias: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(parent, 1, epsilon, has_scale, has_bias, **options)

    def setup(self) -> None:
        dims: Any = self.operands[0].dims
        require(len(dims) > 1, f"the input needs a channel axis and at least one more, got dims {dims}")
        self.group_size = 1
        self.declare_affine(dims[:1])


class LocalResponseNormalization(Layer):
    """x / (k + alpha / size * sum(x^2))^beta for an input (C, ...), over windows of ``size`` channels."""

    def __init__(
        self,
        parent: Layer,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        **options: Any,
    ) -> None:
        self.op = ops.LocalResponseNormalization(size, float(alpha), float(beta), float(k))
        super().__init__(parent, **options)
