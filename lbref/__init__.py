"""LBANN's layer system as readable NumPy, with checked Numba, oneDNN and cuDNN twins, and distconv on MPI."""

import importlib
from typing import Any

from . import ops, pytorch_names
from .backend import BackendUnavailable, Unsupported, get_backend
from .layers import (
    GRU,
    LSTM,
    RNN,
    Accuracy,
    Add,
    Apply,
    Argmax,
    Argmin,
    BatchNormalization,
    BatchwiseReduceSum,
    BinaryCrossEntropy,
    CategoricalAccuracy,
    ChannelwiseFullyConnected,
    ChannelwiseScaleBias,
    Concatenation,
    Constant,
    ConstantInitializer,
    Convolution,
    CrossEntropy,
    CumulativeSum,
    Deconvolution,
    Dropout,
    Elu,
    Embedding,
    EntrywiseBatchNormalization,
    EntrywiseScaleBias,
    FullyConnected,
    Gather,
    Gelu,
    GlorotNormalInitializer,
    GlorotUniformInitializer,
    GroupNorm,
    HeNormalInitializer,
    HeUniformInitializer,
    Identity,
    Initializer,
    Input,
    InstanceNorm,
    InTopK,
    L2WeightRegularization,
    Layer,
    LayerNorm,
    LayerTerm,
    LeakyRelu,
    LeCunNormalInitializer,
    LeCunUniformInitializer,
    LocalResponseNormalization,
    LogSoftmax,
    MatMul,
    MeanAbsoluteError,
    MeanSquaredError,
    MiniBatchIndex,
    MiniBatchSize,
    MultiHeadAttention,
    Multiply,
    NormalInitializer,
    OneHot,
    Pad,
    ParallelStrategy,
    Pooling,
    Positions,
    Reduction,
    Relu,
    Reshape,
    Resize,
    RMSNorm,
    Scale,
    ScaledDotProductAttention,
    Scatter,
    Sigmoid,
    SigmoidBinaryCrossEntropy,
    Slice,
    Softmax,
    SoftmaxCrossEntropy,
    StopGradient,
    Sum,
    Take,
    Tanh,
    Tessellate,
    TopK,
    Transpose,
    UniformInitializer,
    Unpooling,
    Upsample,
    ValueInitializer,
    WeightsLayer,
)
from .model import Model
from .training import (
    SGD,
    AdaGrad,
    Adam,
    Alternate,
    CosineDecay,
    CustomOptimizer,
    Groups,
    Minimize,
    RMSprop,
    StepDecay,
)

__version__ = "0.1.0"

#: What is imported on first use, by module, so that ``import lbref`` stays quick.
_LAZY = {
    "files": ("load", "import_onnx", "export_onnx", "import_prototext", "export_prototext"),
    "parallel": ("Cluster", "Local", "simulate", "world"),
    "quantization": ("quantize",),
    "training.kfac": ("KFAC",),
    "verify": ("compare", "gradcheck", "register_twin"),
}
_HOMES = {name: module for module, names in _LAZY.items() for name in names}
_PACKAGES = ("course", "formats", "parallel", "verify", "zoo")
__all__ = [
    name
    for name in (*globals(), *_HOMES, *_PACKAGES)
    if name[0] != "_" and name not in ("Any", "importlib", "pytorch_names")
]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{pytorch_names.class_hint(name)}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
