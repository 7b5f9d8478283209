"""The maths: arrays in, arrays out. Each op here is the definition that every fast kernel is held to."""

from .activations import Elu, Gelu, LeakyRelu, LogSoftmax, Relu, Sigmoid, Softmax, Tanh
from .arithmetic import Add, Entrywise, Multiply, Scale, Sum
from .attention import Attention, Rotary
from .axes import Signature
from .base import Array, Op, Shape
from .calls import CheckedOp
from .chain import Chain
from .convolution import Convolution, Deconvolution
from .dropout import Dropout, DropoutMask
from .group_norm import GroupMean, GroupMoments, GroupNorm, GroupNormalize
from .indexing import Arange, Gather, Resample, Scatter, TopK
from .layer_norm import LayerNorm, RMSNorm
from .linear import ChannelwiseFullyConnected, Embedding, FullyConnected, MatMul
from .losses import (
    ArgMax,
    BinaryCrossEntropy,
    CategoricalAccuracy,
    CrossEntropy,
    MeanAbsoluteError,
    MeanSquaredError,
    NegativeLogLikelihood,
    Objective,
    SigmoidBinaryCrossEntropy,
    SoftmaxCrossEntropy,
    SquaredNorm,
)
from .normalization import BatchNormalization, CorrectVariance, Moments, Normalize, RunningAverage
from .pooling import Pooling
from .recurrent import GRU, LSTM, RNN
from .reductions import BatchSum, CumulativeSum, Reduce
from .response_norm import LocalResponseNormalization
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
from .updates import AdaGradUpdate, AdamUpdate, RMSpropUpdate, SGDUpdate

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AdaGradUpdate",
    "AdamUpdate",
    "Add",
    "Arange",
    "ArgMax",
    "Array",
    "Attention",
    "BatchNormalization",
    "BatchSum",
    "BinaryCrossEntropy",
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
    "CumulativeSum",
    "Deconvolution",
    "Dropout",
    "DropoutMask",
    "Elu",
    "Embedding",
    "Entrywise",
    "EntrywiseScaleBias",
    "FullyConnected",
    "Gather",
    "Gelu",
    "GroupMean",
    "GroupMoments",
    "GroupNorm",
    "GroupNormalize",
    "Identity",
    "LayerNorm",
    "LeakyRelu",
    "LocalResponseNormalization",
    "LogSoftmax",
    "MatMul",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Moments",
    "Multiply",
    "NegativeLogLikelihood",
    "Normalize",
    "Objective",
    "Op",
    "Pooling",
    "RMSNorm",
    "RMSpropUpdate",
    "Recurrent",
    "Reduce",
    "Relu",
    "Resample",
    "Reshape",
    "Rotary",
    "RunningAverage",
    "SGDUpdate",
    "Scale",
    "Scatter",
    "Shape",
    "Sigmoid",
    "SigmoidBinaryCrossEntropy",
    "Signature",
    "Slice",
    "Softmax",
    "SoftmaxCrossEntropy",
    "SquaredNorm",
    "StopGradient",
    "Sum",
    "Tanh",
    "TopK",
    "Transpose",
]
