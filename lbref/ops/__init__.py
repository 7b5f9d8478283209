"""The maths: arrays in, arrays out. Each op here is the definition that every fast kernel is held to."""

from .activations import Elu, LeakyRelu, LogSoftmax, Relu, Sigmoid, Softmax, Tanh
from .arithmetic import Entrywise, Multiply, Scale, Sum
from .base import Array, CheckedOp, Op, Shape
from .chain import Chain
from .convolution import Convolution, Deconvolution
from .dropout import Dropout, DropoutMask
from .linear import ChannelwiseFullyConnected, Embedding, FullyConnected
from .losses import (
    ArgMax,
    CategoricalAccuracy,
    CrossEntropy,
    MeanSquaredError,
    Objective,
    SoftmaxCrossEntropy,
    SquaredNorm,
)
from .normalization import BatchNormalization, CorrectVariance, Moments, Normalize, RunningAverage
from .pooling import Pooling
from .recurrent import GRU, LSTM, RNN
from .scale_bias import ChannelwiseScaleBias, EntrywiseScaleBias
from .scan import Recurrent
from .transform import (
    Broadcast,
    Cast,
    Concatenation,
    Constant,
    Identity,
    Reshape,
    Slice,
    StopGradient,
    Transpose,
)
from .updates import AdamUpdate, SGDUpdate

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AdamUpdate",
    "ArgMax",
    "Array",
    "BatchNormalization",
    "Broadcast",
    "Cast",
    "CategoricalAccuracy",
    "Chain",
    "ChannelwiseFullyConnected",
    "ChannelwiseScaleBias",
    "CheckedOp",
    "Concatenation",
    "Constant",
    "Convolution",
    "CorrectVariance",
    "CrossEntropy",
    "Deconvolution",
    "Dropout",
    "DropoutMask",
    "Elu",
    "Embedding",
    "Entrywise",
    "EntrywiseScaleBias",
    "FullyConnected",
    "Identity",
    "LeakyRelu",
    "LogSoftmax",
    "MeanSquaredError",
    "Moments",
    "Multiply",
    "Normalize",
    "Objective",
    "Op",
    "Pooling",
    "Recurrent",
    "Relu",
    "Reshape",
    "RunningAverage",
    "SGDUpdate",
    "Scale",
    "Shape",
    "Sigmoid",
    "Slice",
    "Softmax",
    "SoftmaxCrossEntropy",
    "SquaredNorm",
    "StopGradient",
    "Sum",
    "Tanh",
    "Transpose",
]
