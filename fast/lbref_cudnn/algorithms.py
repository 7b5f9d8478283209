"""cuDNN's three passes of a convolution, and the choice of an algorithm for each."""

import ctypes
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from lbref.backend import Call, Spec, Unsupported
from lbref.backend.foreign import Handle
from lbref.ops import Shape

from .kernel import byte_buffer
from .native import (
    AlgoPerf,
    DataAlgo,
    FilterAlgo,
    Flag,
    Format,
    ForwardAlgo,
    NativeError,
    data_type,
    ints,
    scalar,
)

if TYPE_CHECKING:
    from .backend import Backend


class Pass(NamedTuple):
    """In every cuDNN function of a pass come two operands, the convolution, and the result."""

    name: str
    tensors: tuple[str, str, str]
    algorithms: type[IntEnum]
    atomic: tuple[int, ...]  # the algorithms whose sums come out in varying order


FORWARD = Pass("Forward", ("x", "kernel", "y"), ForwardAlgo, ())
INPUT_GRADIENT = Pass("BackwardData", ("kernel", "y", "x"), DataAlgo, (DataAlgo.ALGO_0,))
KERNEL_GRADIENT = Pass(
    "BackwardFilter", ("x", "y", "kernel"), FilterAlgo, (FilterAlgo.ALGO_0, FilterAlgo.ALGO_3)
)


@dataclass(frozen=True)
class Geometry:
    """A convolution from x to y as cuDNN knows them: 2-d or 3-d, with the same padding on both sides."""

    x: Spec
    kernel: Spec
    y: Spec
    padding: Shape
    stride: Shape
    dilation: Shape
    groups: int


class Choice(NamedTuple):
    algorithm: IntEnum
    workspace: int


class Primitive:
    """One pass of one convolution, with its descriptors and its algorithm."""

    def __init__(self, backend: "Backend", which: Pass, geometry: Geometry) -> None:
        self.backend, self.gpu, self.which, self.geometry = backend, backend.gpu, which, geometry
        self.dtype = geometry.x.dtype
        self.tensors = [
            self._filter() if name == "kernel" else self.gpu.tensor(getattr(geometry, name))
            for name in which.tensors
        ]
        self.convolution = self._convolution()
        self.choice: Choice = backend.findings.find((which, geometry), self._choose)

    def __call__(self, first: Any, second: Any, result: Any, workspace: Any, add: bool = False) -> list[Call]:
        call = self.gpu.bind(
            f"cudnnConvolution{self.which.name}",
            scalar(1, self.dtype),
            *(self.tensors[0], first),
            *(self.tensors[1], second),
            self.convolution,
            self.choice.algorithm,
            *(workspace, self.choice.workspace),
            scalar(add, self.dtype),
            *(self.tensors[2], result),
        )
        return [call]

    def _filter(self) -> Handle:
        kernel, descriptor = self.geometry.kernel, self.gpu.descriptor("Filter")
        layout = Format.NCHW if kernel == kernel.ordered() else Format.NHWC
        self.gpu.cudnn.cudnnSetFilterNdDescriptor(
            descriptor, data_type(self.dtype), layout, kernel.ndim, ints(kernel.shape)
        )
        return descriptor

    def _convolution(self) -> Handle:
        cudnn, geometry, descriptor = self.gpu.cudnn, self.geometry, self.gpu.descriptor("Convolution")
        cudnn.cudnnSetConvolutionNdDescriptor(
            descriptor,
            len(geometry.stride),
            *map(ints, (geometry.padding, geometry.stride, geometry.dilation)),
            Flag.CROSS_CORRELATION,
            data_type(self.dtype),
        )
        cudnn.cudnnSetConvolutionGroupCount(descriptor, geometry.groups)
        # A ranking suggests math types too, but those could be less precise than what was asked for.
        cudnn.cudnnSetConvolutionMathType(descriptor, self.backend.math_type(self.dtype))
        return descriptor

    def _choose(self) -> Choice:
        """The first algorithm in cuDNN's ranking that the backend's options allow."""
        backend, which = self.backend, self.which
        results = self._ranking()
        ranking = [result for result in results if not result.status]
        racing = {*which.atomic, *(r.algo for r in ranking if r.determinism != Flag.DETERMINISTIC)}
        # cuDNN may leave out algorithms that work, so those come last.
        unranked = sorted({*which.algorithms} - {result.algo for result in results})
        for algorithm in map(which.algorithms, [result.algo for result in ranking] + unranked):
            if self._allowed(algorithm) and not (backend.deterministic and algorithm in racing):
                workspace = self._workspace(algorithm)
                if workspace is not None and workspace <= backend.workspace_limit:
                    return Choice(algorithm, workspace)
        raise Unsupported(
            f"cuDNN has no {which.name} algorithm for it with deterministic={backend.deterministic} and "
            f"workspace_limit={backend.workspace_limit}"
        )

    def _allowed(self, algorithm: IntEnum) -> bool:
        if "FFT" in algorithm.name:  # it spreads one NaN, or one large entry's error, over the whole image
            return self.backend.math != "exact"
        if "WINOGRAD" in algorithm.name:  # it pays with many channels, and loses digits with larger kernels
            filters, channels, *size = self.geometry.kernel.shape
            return self.backend.winograd and size == [3, 3] and min(filters, channels) >= 32
        return True

    def _ranking(self) -> list[AlgoPerf]:
        """Best first: by cuDNN's heuristics, or by timing each algorithm on zeros."""
        room = 3 * len(self.which.algorithms)  # each may be listed once for each math type
        count, results = ctypes.c_int(), (AlgoPerf * room)()
        first, second, result = self.tensors
        convolution, found = self.convolution, (room, ctypes.byref(count), results)
        if self.backend.measure:
            sizes = [self._workspace(a) or 0 for a in self.which.algorithms if self._allowed(a)]
            nbytes = min(max(sizes), self.backend.workspace_limit)
            specs = [getattr(self.geometry, name) for name in self.which.tensors] + [byte_buffer(nbytes)]
            a, b, c, workspace = (self.backend.allocate(spec.nbytes) for spec in specs)
            a.fill(0)
            b.fill(0)
            arguments = first, a, second, b, convolution, result, c, *found, workspace, nbytes
            self.gpu.call(f"cudnnFindConvolution{self.which.name}AlgorithmEx", *arguments)
        else:
            name = f"cudnnGetConvolution{self.which.name}Algorithm_v7"
            self.gpu.call(name, first, second, convolution, result, *found)
        return results[: count.value]

    def _workspace(self, algorithm: int) -> int | None:
        """The bytes that an algorithm needs, or None if it cannot do this convolution."""
        first, second, result = self.tensors
        nbytes = ctypes.c_size_t()
        try:
            self.gpu.call(
                f"cudnnGetConvolution{self.which.name}WorkspaceSize",
                *(first, second, self.convolution, result),
                algorithm,
                ctypes.byref(nbytes),
            )
        except NativeError:
            return None
        return nbytes.value
