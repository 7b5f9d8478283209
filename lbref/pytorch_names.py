"""What to write in place of PyTorch's names, for the errors that meet someone who types them."""

import functools
import inspect
import re
from collections.abc import Iterable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

#: By the name in ``torch.nn`` or ``torch.optim``, without its "1d", "2d" or "3d".
CLASSES = {
    "Linear": "FullyConnected(x, num_neurons), or ChannelwiseFullyConnected for each step of a sequence",
    "Conv": "Convolution(x, out_channels, kernel_size)",
    "ConvTranspose": "Deconvolution(x, out_channels, kernel_size)",
    "MaxPool": 'Pooling(x, "max", kernel_size)',
    "AvgPool": 'Pooling(x, "average", kernel_size)',
    "AdaptiveAvgPool": 'Resize(x, size, mode="area"), or Reduction(x, "mean", axes) for a global average',
    "MaxUnpool": "Unpooling(x, original, kernel_size)",
    "BatchNorm": "BatchNormalization(x)",
    "SyncBatchNorm": "BatchNormalization(x), whose statistics span all ranks",
    "InstanceNorm": "InstanceNorm(x)",
    "LocalResponseNorm": "LocalResponseNormalization(x, size)",
    "MultiheadAttention": "MultiHeadAttention(x, num_heads)",
    "Flatten": "Reshape(x, -1). FullyConnected flattens its input by itself",
    "Unflatten": "Reshape(x, dims)",
    "ZeroPad": "Pad(x, padding)",
    "ConstantPad": "Pad(x, padding, value=value)",
    "ReflectionPad": 'Pad(x, padding, "reflect")',
    "ReplicationPad": 'Pad(x, padding, "edge")',
    "CircularPad": 'Pad(x, padding, "wrap")',
    "ReLU6": "Clamp(x, 0, 6)",
    "Hardtanh": "Clamp(x, -1, 1)",
    "CrossEntropyLoss": "SoftmaxCrossEntropy(scores, labels)",
    "NLLLoss": "SoftmaxCrossEntropy(scores, labels), on the scores before the softmax",
    "MSELoss": "MeanSquaredError(prediction, truth)",
    "L1Loss": "MeanAbsoluteError(prediction, truth)",
    "BCELoss": "BinaryCrossEntropy(probabilities, truth)",
    "BCEWithLogitsLoss": "SigmoidBinaryCrossEntropy(logits, truth)",
    "Parameter": "WeightsLayer(dims)",
    "Sequential": "Model(last), where each layer was given its parent",
    "Module": "Model(outputs, loss=loss)",
    "AdamW": "Adam(learn_rate, adamw_weight_decay=0.01)",
    "cat": "Concatenation(a, b, axis=0) for dim=1, since axis does not count the batch",
    "where": "Select(condition, a, b)",
    "interpolate": "Resize(x, size)",
}

#: By the name of a tensor's attribute or method. These are also functions of ``torch``.
METHODS = {
    **dict.fromkeys(["shape", "size"], "x.dims, which leaves out the batch axis"),
    **dict.fromkeys(["view", "reshape", "flatten"], "lb.Reshape(x, dims), without the batch axis"),
    **dict.fromkeys(["T", "mT", "transpose", "permute"], "lb.Transpose(x, axes), without the batch axis"),
    **{name: f'lb.Reduction(x, "{name}", axes)' for name in ("sum", "mean", "max", "min")},
    **dict.fromkeys(["squeeze", "unsqueeze", "chunk", "split"], "an index, as in x[:, 0] or x[:, None]"),
    **dict.fromkeys(["repeat", "expand", "tile"], "lb.Tessellate(x, dims)"),
    "masked_fill": "lb.Select(mask, value, x)",
    "detach": "lb.StopGradient(x)",
}

#: Our keywords for each of PyTorch's. Each applies to the classes that have the keyword that it starts with.
KEYWORDS = {
    "bias": "has_bias",
    "out_features": "num_neurons",
    "eps": "epsilon",
    "momentum": "decay=1 - momentum",
    "p": "keep_prob=1 - p",
    "dim": "axis, which does not count the batch: dim=1 is axis=0",
    "keepdim": "keepdims",
    "affine": "has_scale and has_bias",
    "elementwise_affine": "has_scale",
    "is_causal": "causal",
    "dropout_p": "dropout",
    "attn_mask": "mask, or bias for one that is added",
    "key_padding_mask": "lengths",
    "normalized_shape": "start_dim=-len(normalized_shape)",
    "proj_size": "projection_size",
    "lr": "learn_rate",
    "alpha": "decay_rate",
    "betas": "beta1 and beta2",
}
INFERRED = {"in_channels", "in_features", "num_features", "input_size", "num_channels", "embed_dim"}


def class_hint(name: str, ours: Iterable[str]) -> str:
    """For a name that ``lbref`` lacks. Many of ``ours`` differ from PyTorch's only in their capitals."""
    spellings = {own.lower(): own for own in ours if own[0].isupper()}
    if found := CLASSES.get(re.sub(r"[123]d$", "", name)):
        return f". That is PyTorch's name: write lb.{found}"
    found = spellings.get(name.lower().replace("_", ""))
    return attribute_hint(name) or (f". That is PyTorch's name: write lb.{found}" if found else "")


def attribute_hint(name: str) -> str:
    return f". That is PyTorch's name: write {METHODS[name]}" if name in METHODS else ""


def keyword_hint(kind: type, keyword: str) -> str:
    constructors = [vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)]
    taken = {name for init in constructors for name in inspect.signature(init).parameters}
    if keyword in INFERRED:
        return ": leave it out, since a layer reads its input's dims from its parent"
    if keyword == "batch_first":
        return ": leave it out, since the batch axis is always the first"
    ours = KEYWORDS.get(keyword, "")
    if keyword in ("dim", "axis") and "axes" in taken:
        ours = KEYWORDS["dim"].replace("axis", "axes")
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
