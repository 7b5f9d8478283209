"""Layer and response norm, and batch norm with the batch's statistics or with given ones."""

from math import prod
from typing import Any

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec, Unsupported
from lbref.ops.normalization import bessel, count_per_channel

from .. import native
from ..kernel import FLOAT32, Float32Kernel, Pass, scratch_for, twins
from ..primitive import primitive


class Norm(Float32Kernel):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + shift. ``name`` is also that of the primitives."""

    flags = native.USE_SCALE | native.USE_SHIFT
    #: oneDNN's name for each of the op's inputs.
    arguments: tuple[str, ...] = "src", "scale", "shift"

    def plan(self, x: Spec, statistic: Spec, *more: Spec) -> None:
        """``x`` is in oneDNN's axes, with the features second. ``more`` follows it in the constructors."""
        given, settings = self.flags & native.USE_GLOBAL_STATS, (*more, float(self.op.epsilon), self.flags)
        # Only the primitive for training hands out the statistics that it has measured.
        mode = self.propagation if given else native.FORWARD_TRAINING
        self.ahead = Pass(primitive(f"{self.name}_forward", mode, x, x, *settings))
        self.forward_scratch = scratch_for(self.ahead)
        self.saved = {} if given else {"mean": statistic, "variance": statistic}
        self.needs_inputs = range(self.arguments.index("shift"))
        if self.problem.training:
            hint = self.ahead.primitive
            self.back = Pass(primitive(f"{self.name}_backward", native.BACKWARD, x, x, x, *settings, hint))
            # It computes all three gradients, wanted or not.
            wanted, vector = dict(zip(self.arguments, self.problem.wanted)), Spec(x.shape[1:2], FLOAT32)
            gradients = {"src": x, "scale": vector, "shift": vector}
            unwanted = {f"diff_{name}": spec for name, spec in gradients.items() if not wanted[name]}
            self.backward_scratch = scratch_for(self.back) | unwanted

    def forward(self, buffers: Buffers) -> list[Call]:
        tensors = dict(zip(self.arguments, buffers.inputs))
        return self.ahead.bind(buffers.scratch, **tensors, **buffers.saved, dst=buffers.outputs[0])

    def backward(self, buffers: Buffers) -> list[Call]:
        tensors = {name: buffers.inputs[i] for i, name in enumerate(self.arguments) if i in self.needs_inputs}
        tensors |= {name: array for name, array in buffers.scratch.items() if name.startswith("diff_")}
        tensors |= {f"diff_{name}": dx for name, dx in zip(self.arguments, buffers.dinputs) if dx is not None}
        return self.back.bind(buffers.scratch, **tensors, **buffers.saved, diff_dst=buffers.doutputs[0])


@twins.of(ops.LayerNorm)
class LayerNorm(Norm):
    name = "layer_normalization"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        if None in self.inputs:
            raise Unsupported("its twin needs both a scale and a bias")
        self.inputs = [spec.ordered() for spec in self.inputs]
        x, scale, _ = self.inputs
        rows = Spec((x.size // scale.size,), FLOAT32)
        self.plan(Spec((rows.size, scale.size), FLOAT32), rows, rows)
        self.needs_inputs = range(3)  # version 3.2 insists on being given the shift too


class PerChannel(Norm):
    name = "batch_normalization"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.inputs[0] = self.outputs[0] = x = self.inputs[0].channels_last()
        image = Spec((*x.shape[:2], 1, prod(x.shape[2:])), FLOAT32).channels_last()
        self.plan(image, Spec(x.shape[1:2], FLOAT32))


@twins.of(ops.Normalize)
class Normalize(PerChannel):
    """With given statistics, which the primitive takes to be constants."""

    flags = Norm.flags | native.USE_GLOBAL_STATS
    arguments = "src", "mean", "variance", "scale", "shift"

    def __init__(self, problem: Problem, backend: Any) -> None:
        if any(problem.wanted[1:3]):
            raise Unsupported("its batch norm has no gradient for statistics that it was given")
        super().__init__(problem, backend)


@twins.of(ops.BatchNormalization)
class BatchNormalization(PerChannel):
    """oneDNN measures the statistics, and leaves their running averages to its caller."""

    def forward(self, buffers: Buffers) -> list[Call]:
        average = ops.RunningAverage(self.op.decay, bessel(count_per_channel(self.inputs[0].shape)))

        def move_averages() -> None:
            values, _ = average.compute(buffers.saved["mean"], buffers.saved["variance"], *buffers.inputs[3:])
            for output, value in zip(buffers.outputs[1:], values):
                output[...] = value

        return super().forward(buffers) + [move_averages] * (len(self.outputs) > 1)

    def backward(self, buffers: Buffers) -> list[Call]:
        """The running statistics neither have a gradient nor pass one on."""
        seeded = buffers.doutputs[0] is not None
        zeros = [dx for dx in buffers.dinputs[3 if seeded else 0 :] if dx is not None]
        calls = [call for dx in zeros for call in self.backend.fill(dx, 0)]
        return calls + (super().backward(buffers) if seeded else [])


@twins.of(ops.LocalResponseNormalization)
class LocalResponseNormalization(Float32Kernel):
    name = "lrn"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        if (op := self.op).size % 2 == 0:
            raise Unsupported("its window has as many channels before as after")
        self.inputs[0] = self.outputs[0] = x = self.inputs[0].channels_last()
        image = Spec((*x.shape[:2], 1, prod(x.shape[2:])), FLOAT32).channels_last()
        settings = int(op.size), float(op.alpha), float(op.beta), float(op.k)
        ahead = primitive(
            "lrn_forward", self.propagation, native.LRN_ACROSS_CHANNELS, image, image, *settings
        )
        self.ahead, self.forward_scratch = Pass(ahead), scratch_for(Pass(ahead))
        if problem.training:
            back = primitive(
                "lrn_backward", native.LRN_ACROSS_CHANNELS, image, image, image, *settings, ahead
            )
            self.back, self.backward_scratch = Pass(back), scratch_for(Pass(back))
            self.saved = {"workspace": ahead.layout("workspace").spec}

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.ahead.bind(
            buffers.scratch, src=buffers.inputs[0], dst=buffers.outputs[0], **buffers.saved
        )

    def backward(self, buffers: Buffers) -> list[Call]:
        (x,), (dy,), (dx,) = buffers.inputs, buffers.doutputs, buffers.dinputs
        return self.back.bind(buffers.scratch, src=x, diff_dst=dy, diff_src=dx, **buffers.saved)
