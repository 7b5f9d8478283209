"""Layers of random numbers. Each is a function of uniform numbers, and so is the same under any split."""

from math import isfinite, sqrt
from typing import Any

from .. import ops
from ..ops.base import require
from .base import Layer, Lowering, stream
from .graph import Tensor, blame
from .sources import as_dims


class Random(Layer):
    """Its dims are ``dims``, or those of ``hint_layer``, which may be free. It has no weights.

    The numbers are new at each step, and for each sample that is predicted or evaluated. They follow from
    the model's seed, its step count, the layer's name and how many samples came before since the last step.
    """

    shorthands = ()

    def __init__(self, dims: Any, hint_layer: Layer | None, training_only: bool, **options: Any) -> None:
        with blame(options.get("name") or type(self).__name__):
            given = as_dims(dims, hint_layer, free=hint_layer is not None)
        self.fixed, self.training_only = None if None in given else given, bool(training_only)
        super().__init__(hint_layer if self.fixed is None else None, **options)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"dims": self.fixed}

    def steps(self) -> tuple[tuple[Any, ...], ...]:
        """Those of the ``ops.Composite`` that turns a uniform number between 0 and 1 into the layer's."""
        raise NotImplementedError

    @property
    def resting(self) -> float:
        """What it gives outside training, if it is ``training_only``."""
        raise NotImplementedError

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        shape = parents[0].shape if self.fixed is None else (emit.batch, *self.fixed)
        if self.training_only and not emit.training:
            return emit(ops.Constant(self.resting, shape, emit.dtype.name))
        uniform = emit(ops.RandomUniform(stream(emit.name), shape, emit.dtype.name), emit.graph.counter)
        return emit(ops.Composite(self.steps()), uniform)


class Gaussian(Random):
    """Normal numbers, with ``dims`` or those of ``hint_layer``.

    ``training_only`` gives ``mean`` in inference.
    """

    def __init__(
        self,
        mean: float = 0.0,
        stdev: float = 1.0,
        dims: Any = None,
        hint_layer: Layer | None = None,
        training_only: bool = False,
        **options: Any,
    ) -> None:
        self.mean, self.stdev = float(mean), float(stdev)
        super().__init__(dims, hint_layer, training_only, **options)

    def setup(self) -> None:
        require(self.stdev >= 0, f"stdev must be at least 0, got {self.stdev}")

    def steps(self) -> tuple[tuple[Any, ...], ...]:
        """The inverse of the distribution function: mean + stdev sqrt(2) erfinv(2 u - 1)."""
        return (
            (ops.Scale(2.0), "x0"),
            (ops.Subtract(), "t0", 1),
            (ops.ErfInv(), "t1"),
            (ops.Scale(sqrt(2) * self.stdev), "t2"),
            (ops.Add(), "t3", self.mean),
        )

    @property
    def resting(self) -> float:
        return self.mean


class Uniform(Random):
    """Numbers between ``min`` and ``max``, with ``dims`` or those of ``hint_layer``.

    ``training_only`` gives the midpoint in inference.
    """

    def __init__(
        self,
        min: float = 0.0,
        max: float = 1.0,
        dims: Any = None,
        hint_layer: Layer | None = None,
        training_only: bool = False,
        **options: Any,
    ) -> None:
        self.min, self.max = float(min), float(max)
        super().__init__(dims, hint_layer, training_only, **options)

    def setup(self) -> None:
        ordered = self.min <= self.max and isfinite(self.max - self.min)
        require(ordered, f"min and max must be finite and in order, got {self.min} and {self.max}")

    def steps(self) -> tuple[tuple[Any, ...], ...]:
        return (ops.Scale(self.max - self.min), "x0"), (ops.Add(), "t0", self.min)

    @property
    def resting(self) -> float:
        return (self.min + self.max) / 2


class Bernoulli(Random):
    """1 with probability ``prob`` and else 0, with ``dims`` or those of ``hint_layer``.

    ``training_only`` gives 0 in inference, as in LBANN.
    """

    def __init__(
        self,
        prob: float = 0.5,
        dims: Any = None,
        hint_layer: Layer | None = None,
        training_only: bool = False,
        **options: Any,
    ) -> None:
        self.prob = float(prob)
        super().__init__(dims, hint_layer, training_only, **options)

    def setup(self) -> None:
        require(0 <= self.prob <= 1, f"prob must be between 0 and 1, got {self.prob}")

    def steps(self) -> tuple[tuple[Any, ...], ...]:
        # On the grid of the uniform numbers, the comparison is the same in float32 and in float64.
        return ((ops.Less(), "x0", round(self.prob * 2**23) / 2**23),)

    @property
    def resting(self) -> float:
        return 0.0
