"""Convolution and deconvolution: the same three passes, with the roles of x and y swapped."""

from typing import Any

from lbref import ops
from lbref.backend import Call, Unsupported
from lbref.ops import Array

from ...gemm.macrokernel import NO_EPILOGUE, Epilogue
from ..affine import WEIGHTS, Affine, X, twin_of
from ..passes import Product, WeightGradient
from .choice import choose, for_images
from .geometry import Geometry


@twin_of(ops.Convolution)
class Convolution(Affine):
    def choose_layouts(self) -> None:
        x, kernel, y = self.inputs[X], self.inputs[WEIGHTS], self.outputs[0]
        if x.ndim > 5:
            raise Unsupported(f"it convolves in 1 to 3 dimensions, not {x.ndim - 2}")
        window = self.op.window(x.shape, kernel.shape)
        groups = self.op.groups
        self.shape = Geometry(x.shape[0], kernel.shape[1] * groups, kernel.shape[0], groups, window)
        if type(self.op) is ops.Convolution and not self.problem.wanted[X] and x.same_layout(x.ordered()):
            self.shape = for_images(self.shape, self.problem.training, self.backend)
        self.inputs[X] = x if self.shape.nchw else x.channels_last()
        self.inputs[WEIGHTS] = kernel.ordered(self.shape.kernel.order)
        self.outputs[0] = y.channels_last()

    def choose(self, role: str, epilogue: Epilogue = NO_EPILOGUE) -> Any:
        return choose(self.shape, role, epilogue, self.problem.training, self.backend)

    def plan_forward(self, epilogue: Epilogue) -> Product:
        return self.choose("forward", epilogue)

    def plan_input_gradient(self) -> Product:
        return self.choose("adjoint")

    def plan_weight_gradient(self) -> WeightGradient:
        return self.choose("gradient")


@twin_of(ops.Deconvolution)
class Deconvolution(Convolution):
    def plan_forward(self, epilogue: Epilogue) -> Product:
        return self.choose("adjoint", epilogue)

    def plan_input_gradient(self) -> Product:
        return self.choose("forward")

    def plan_weight_gradient(self) -> WeightGradient:
        return Swapped(self.choose("gradient"))

    def scale_outputs(self, weights: Array, gain: Array) -> Array:
        groups = self.op.groups
        per_input = gain.reshape(groups, -1).repeat(len(weights) // groups, axis=0)
        return weights * per_input.reshape(*weights.shape[:2], *[1] * (weights.ndim - 2))


class Swapped(WeightGradient):
    """A deconvolution's kernel gradient is a convolution's, with x and dy in each other's place."""

    def __init__(self, inner: WeightGradient) -> None:
        self.inner, self.name, self.scratch = inner, inner.name, inner.scratch
        self.error_bound = inner.error_bound

    def bind(self, x: Array, dy: Array, dweights: Array, scratch: Array) -> list[Call]:
        return self.inner.bind(dy, x, dweights, scratch)
