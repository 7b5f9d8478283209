"""What to write in place of PyTorch's names, for the errors that meet someone who types them."""

import functools
import inspect
import re
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

#: By the name in ``torch.nn`` or ``torch.optim``, without its "1d", "2d" or "3d".
CLASSES = {
    "Linear": "FullyConnected(x, num_neurons), or ChannelwiseFullyConnected for each step of a sequence",
    "Conv": "Convolution(x, out_channels, kernel_size)",
    "ConvTranspose": "Deconvolution(x, out_channels, kernel_size)",
    "MaxPool": 'Pooling(x, "max", kernel_size)',
    "AvgPool": 'Pooling(x, "average", kernel_size)',
    "AdaptiveAvgPool": 'Pooling(x, "average", x.dims[1:]) for a global average',
    "BatchNorm": "BatchNormalization(x)",
    "SyncBatchNorm": "BatchNormalization(x), whose statistics span all ranks",
    "Flatten": "Reshape(x, -1). FullyConnected flattens its input by itself",
    "Unflatten": "Reshape(x, dims)",
    "ReLU": "Relu(x)",
    "LeakyReLU": "LeakyRelu(x)",
    "ELU": "Elu(x)",
    "GELU": "Gelu(x)",
    "CrossEntropyLoss": "SoftmaxCrossEntropy(scores, labels)",
    "MSELoss": "MeanSquaredError(prediction, truth)",
    "Parameter": "WeightsLayer(dims)",
    "Sequential": "Model(last), where each layer was given its parent",
    "Module": "Model(outputs, loss=loss)",
    "Adagrad": "AdaGrad(learn_rate)",
    "AdamW": "Adam(learn_rate, adamw_weight_decay=0.01)",
    "cat": "Concatenation(a, b, axis=0) for dim=1, since axis does not count the batch",
}

#: Our keywords for each of PyTorch's. Each applies to the classes that have the keyword that it starts with.
KEYWORDS = {
    "bias": "has_bias",
    "out_features": "num_neurons",
    "eps": "epsilon",
    "momentum": "decay=1 - momentum",
    "p": "keep_prob=1 - p",
    "dim": "axis, which does not count the batch: dim=1 is axis=0",
    "normalized_shape": "start_dim=-len(normalized_shape)",
    "proj_size": "projection_size",
    "lr": "learn_rate",
    "alpha": "decay_rate",
    "betas": "beta1 and beta2",
}
INFERRED = {"in_channels", "in_features", "num_features", "input_size"}


def class_hint(name: str) -> str:
    ours = CLASSES.get(re.sub(r"[123]d$", "", name))
    return f". That is PyTorch's name: write lb.{ours}" if ours else ""


def keyword_hint(kind: type, keyword: str) -> str:
    constructors = [vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)]
    taken = {name for init in constructors for name in inspect.signature(init).parameters}
    if keyword in INFERRED:
        return ": leave it out, since a layer reads its input's dims from its parent"
    ours = KEYWORDS.get(keyword, "")
    return f". That is PyTorch's name: write {ours}" if re.split(r"\W", ours)[0] in taken else ""


def explains_keywords(kind: Class) -> Class:
    """Has the constructor answer a keyword that it does not know with the one that was probably meant."""
    init = vars(kind)["__init__"]
    known = inspect.signature(init).parameters.keys()

    @functools.wraps(init)
    def checked(self: Any, *arguments: Any, **keywords: Any) -> None:
        if unknown := keywords.keys() - known:
            called = type(self)
            errors = [
                f"{called.__name__} has no argument {k!r}{keyword_hint(called, k)}" for k in sorted(unknown)
            ]
            raise TypeError("\n".join(errors))
        init(self, *arguments, **keywords)

    kind.__init__ = checked  # type: ignore[misc]
    return kind
