"""The ctypes declarations against NVIDIA's headers, and the stand-in's CuPy against the real one."""

import ctypes
import enum
import inspect

import numpy as np
import pytest

from lbref.backend import Spec
from lbref_cudnn import backend, libraries, native


@pytest.fixture
def headers(stand_in):
    return stand_in.headers


def declared(headers, name):
    result, parameters = headers.prototype(name)
    return result, [headers.ctype(kind) for kind in parameters.values()]


@pytest.mark.parametrize(("functions", "status"), [("CUDNN", "cudnnStatus_t"), ("CUBLAS", "cublasStatus_t")])
def test_signatures(headers, functions, status):
    ours = {name: (status, list(arguments)) for name, arguments in getattr(native, functions).items()}
    assert ours == {name: declared(headers, name) for name in ours}


@pytest.mark.parametrize("name", native.QUERIES)
def test_signatures_of_queries(headers, name):
    result, arguments = declared(headers, name)
    assert native.QUERIES[name] == (
        ctypes.c_char_p if result == "char*" else headers.ctype(result),
        arguments,
    )


def test_enums(headers):
    ours = {
        kind.__doc__.format(name): member.value
        for kind in vars(native).values()
        if isinstance(kind, enum.EnumType)
        for name, member in kind.__members__.items()
    }
    assert len(ours) > 50
    assert ours == headers.evaluate(list(ours))


@pytest.mark.parametrize(("kind", "name"), [("Forward", "Fwd"), ("Data", "BwdData"), ("Filter", "BwdFilter")])
def test_no_algorithm_is_missing_and_results_have_the_headers_layout(headers, kind, name):
    struct = f"cudnnConvolution{name}AlgoPerf_t"
    ours = {
        f"CUDNN_CONVOLUTION_{name.replace('Bwd', 'Bwd_').upper()}_ALGO_COUNT": len(
            getattr(native, f"{kind}Algo")
        ),
        f"sizeof({struct})": ctypes.sizeof(native.AlgoPerf),
    }
    for field, _ in native.AlgoPerf._fields_:
        place = getattr(native.AlgoPerf, field)
        ours |= {f"offsetof({struct}, {field})": place.offset, f"sizeof((({struct}*)0)->{field})": place.size}
    assert ours == headers.evaluate(list(ours))


def test_the_real_libraries_load_and_name_their_versions(headers):
    for name, found in libraries.status().items():
        prefix, last = {"cuDNN": ("CUDNN_", "PATCHLEVEL"), "cuBLAS": ("CUBLAS_VER_", "PATCH")}.get(
            name, (0, 0)
        )
        if prefix:
            numbers = headers.evaluate([prefix + part for part in ("MAJOR", "MINOR", last)])
            assert found == ".".join(map(str, numbers.values()))


def test_the_real_library_says_what_it_refused(stand_in):
    cudnn = libraries.load_cudnn()
    tensor = cudnn.create("cudnnCreateTensorDescriptor", "cudnnDestroyTensorDescriptor")
    with pytest.raises(native.NativeError, match=r"cudnnSetTensorNdDescriptor: CUDNN_STATUS_BAD_PARAM \S"):
        cudnn.cudnnSetTensorNdDescriptor(tensor, 0, 4, native.ints([1, 0, 1, 1]), native.ints([1] * 4))
    with pytest.raises(native.NotSupported):
        cudnn.cudnnSetTensorNdDescriptor(tensor, 0, 9, native.ints([1] * 9), native.ints([1] * 9))


def test_the_stand_in_offers_nothing_that_cupy_lacks(stand_in):
    import cupy

    def missing(ours, real):
        for name, value in vars(ours).items():
            if not name.startswith("_") and (inspect.isclass(ours) <= callable(value)):
                yield from [name] * (not hasattr(real, name))
                if hasattr(real, name) and hasattr(value, "__dict__") and not inspect.isroutine(value):
                    yield from missing(value, getattr(real, name))

    assert sorted(missing(stand_in.CuPy.cuda, cupy.cuda)) == ["touch"]  # its own bookkeeping
    assert not list(missing(stand_in.device.Graph, cupy.cuda.Graph))


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4, 5)])
def test_tensors_are_views_of_real_cupy_arrays(stand_in, shape):
    """Making views is all that CuPy can do without a device."""
    import cupy

    address, spec = 1 << 20, Spec(shape, np.float32).channels_last()
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 4096, None, 0), 0)
    tensor = spec.view(cupy.ndarray(4096, np.uint8, pointer), 256)
    assert tensor.shape == shape
    assert backend._in_memory_order(tensor)[0].flags.c_contiguous
    assert not spec.size or (tensor.data.ptr, tensor.strides) == (
        address + 256,
        tuple(4 * s for s in spec.strides),
    )
