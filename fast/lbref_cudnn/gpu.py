"""One GPU: CuPy, the two libraries' handles, and calls into them that take CuPy arrays."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lbref.backend import BackendUnavailable, Call, Spec
from lbref.backend.foreign import Handle

from . import libraries, native

#: What NVIDIA recommends for Hopper. With a workspace of its own, cuBLAS allocates nothing inside a graph.
CUBLAS_WORKSPACE = 32 << 20


class Pointer:
    """A device array as a C argument. It keeps the array alive."""

    def __init__(self, array: Any) -> None:
        self.array, self._as_parameter_ = array, ctypes.c_void_p(array.data.ptr)


class Gpu:
    """Everything runs on CuPy's current stream, so it is in order with the user's own CuPy code."""

    def __init__(self) -> None:
        self.cupy = cupy = libraries.import_cupy()
        self.name = libraries.gpu_name(cupy)
        self.cudnn = libraries.load_cudnn()
        self.cublas = libraries.load_cublas(self.cudnn)
        self.index = cupy.cuda.runtime.getDevice()
        try:
            with self.in_use():
                self._workspace = cupy.empty(CUBLAS_WORKSPACE, np.uint8)
            cupy.ones(1).get()  # compiles a kernel, which takes NVRTC and the CUDA headers
            self.handle = self.cudnn.create("cudnnCreate", "cudnnDestroy")
            self._blas_handle = self.cublas.create("cublasCreate_v2", "cublasDestroy_v2")
        except MemoryError:
            raise
        except Exception as error:  # CuPy's errors share no narrower class
            raise BackendUnavailable(
                f"CUDA cannot start on the {self.name} ({error}). Check with `nvidia-smi` that it has memory "
                f"to spare, and that the driver suits the libraries: {libraries.GET_CUPY}"
            ) from error
        self._stream: Any = None  # kept alive while the handles point at it

    def follow_stream(self) -> None:
        """Point both handles at CuPy's current stream, which they know nothing about."""
        stream = self.cupy.cuda.get_current_stream()
        if self._stream is None or stream.ptr != self._stream.ptr:
            self.cudnn.cudnnSetStream(self.handle, stream.ptr)
            self.cublas.cublasSetStream_v2(self._blas_handle, stream.ptr)  # which forgets the workspace
            self.cublas.cublasSetWorkspace_v2(self._blas_handle, Pointer(self._workspace), CUBLAS_WORKSPACE)
            self._stream = stream

    def bind(self, name: str, *arguments: Any) -> Call:
        """A call of the C function ``name``, with its library's handle before ``arguments``."""
        blas = name.startswith("cublas")
        function = getattr(self.cublas if blas else self.cudnn, name)
        converted = [Pointer(a) if isinstance(a, self.cupy.ndarray) else a for a in arguments]
        converted.insert(0, self._blas_handle if blas else self.handle)

        def call() -> None:
            self.follow_stream()
            function(*converted)

        return call

    def call(self, name: str, *arguments: Any) -> None:
        self.bind(name, *arguments)()

    def descriptor(self, kind: str) -> Handle:
        return self.cudnn.create(f"cudnnCreate{kind}Descriptor", f"cudnnDestroy{kind}Descriptor")

    def tensor(self, spec: Spec) -> Handle:
        descriptor = self.descriptor("Tensor")
        self.cudnn.cudnnSetTensorNdDescriptor(
            descriptor, native.data_type(spec.dtype), spec.ndim, *map(native.ints, (spec.shape, spec.strides))
        )
        return descriptor

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around all work. A kernel launched on another GPU than its arrays' would ruin the CUDA context."""
        current = self.cupy.cuda.runtime.getDevice()
        if current != self.index:
            raise RuntimeError(
                f"this backend was made on GPU {self.index}, but CuPy is now on GPU {current}: "
                f"run it inside `with cupy.cuda.Device({self.index}):`"
            )
        try:
            yield
        except self.cupy.cuda.memory.OutOfMemoryError as error:
            raise native.out_of_memory(error) from None
