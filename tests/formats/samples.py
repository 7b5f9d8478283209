"""A small network for every kind of layer, with awkward settings, and data for any network."""

import dataclasses

import numpy as np

import lbref as lb
from lbref.layers.base import fill


def x(*dims, **options):
    return lb.Input(dims, name=options.pop("name", "x"), **options)


def integers(*dims, name):
    return lb.Input(dims, dtype="int64", name=name)


def stack(kind, states=True, lengths=True, layers=2, **settings):
    rows = layers * (1 + settings.get("bidirectional", 0))
    if states:
        settings["initial_hidden"] = x(rows, settings.get("projection_size", 4), name="hidden")
    if states and kind is lb.LSTM:
        settings["initial_cell"] = x(rows, 4, name="cell")
    counts = integers(name="lengths") if lengths else None
    layer = kind(x(None, 3), 4, layers, lengths=counts, name="stack", **settings)
    return [layer, *layer.parts.values()]


def tied():
    embedding = lb.Embedding(integers(4, name="tokens"), 3, 5, padding_idx=1, name="embedding")
    shared = {"matrix": embedding.weights["embeddings"]}
    first = lb.FullyConnected(lb.Slice(embedding, 0, 1, 2), 3, weights=shared)
    second = lb.FullyConnected(first, 3, name="second")
    return lb.FullyConnected(lb.Tanh(second), 3, weights=second)


def joined():
    a, b = x(2, 3), x(2, 3, name="b")
    both = lb.Multiply(lb.Sum(a, b, a), lb.Sum(lb.WeightsLayer((2, 3)), lb.Constant(2.5, hint_layer=a)))
    return lb.Concatenation(both, lb.Multiply(a, a), lb.Scale(lb.StopGradient(b), -0.5), axis=-1)


def activations():
    a = lb.Identity(x(2, 3, 4))
    simple = [kind(a) for kind in (lb.Relu, lb.Sigmoid, lb.Tanh)]
    return [
        *simple,
        lb.Elu(a, 0.5),
        lb.LeakyRelu(a, 0.25),
        lb.Dropout(a, 0.75),
        lb.Softmax(a, -1),
        lb.Softmax(a),
    ]


def formulas():
    """Each function that has no settings, on parents inside its domain."""
    a, b = lb.Sigmoid(x(2, 3)), lb.Sigmoid(x(3, name="b"))
    plain = [getattr(lb, kind.__name__) for kind in lb.ops.FORMULAS if not dataclasses.fields(kind)]
    unary, binary = ([kind for kind in plain if len(kind.arguments()[0]) == n] for n in (1, 2))
    return [kind(a + 1.0 if kind is lb.Acosh else a) for kind in unary] + [kind(a, b) for kind in binary]


def with_numbers():
    a, b = x(None, 3), x(3, name="b")
    settings = lb.Clamp(a, -0.5, 0.25), lb.Clamp(a, max=0.5), lb.HardSigmoid(a, 0.25, 0.75), lb.Round(4 * a)
    chosen = lb.Select(a > 0, b, -2.0), lb.Select(b <= a, 1.5, a)
    return [1 - a, a / 4, 2 / (a**2 + 1), lb.Maximum(a, 0.5), a * np.array([1, 2, 3]), *settings, *chosen]


def integer_arithmetic():
    a, b = integers(3, name="a"), x(3)
    counts = (2 * a - 3) // 2, (a - 2) % 3, lb.Select(lb.Equal(a, 1), -100, a), lb.Clamp(a, 0, 1)
    return [
        *counts,
        a / 2,
        (1 - a) * -1e9 + b,
        lb.Cast(4 * b, "int64"),
        lb.Cast(a, "float32"),
        lb.Cast(b, bool),
    ]


def sequence_scores(kind):
    return kind(x(None, 3), integers(None, name="labels"), axis=-1, lengths=integers(name="lengths"))


#: Those that LBANN has too.
COMMON = {
    "convolution": lambda: lb.Convolution(x(4, 7, 6), 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2),
    "convolution_3d": lambda: lb.Convolution(x(1, 4, 5, 3), 2, 3, padding="same", has_bias=False),
    "deconvolution": lambda: lb.Deconvolution(x(4, 3, 5), 2, 3, (2, 3), (1, 0), output_padding=(1, 2)),
    "max_pooling": lambda: lb.Pooling(x(2, 7, 6), "max", (3, 2), 2, (1, 0)),
    "average_pooling": lambda: [
        lb.Pooling(a, m, 3, 2, 1) for a in [x(2, 6)] for m in ("average", "average_no_pad")
    ],
    "fully_connected": lambda: lb.FullyConnected(lb.FullyConnected(x(2, 3), 5, has_bias=False), (2, 2)),
    "channelwise": lambda: lb.ChannelwiseFullyConnected(
        lb.ChannelwiseFullyConnected(x(None, 2, 3), 5), (2, 2)
    ),
    "scale_bias": lambda: lb.EntrywiseScaleBias(lb.Tanh(lb.ChannelwiseScaleBias(x(2, 3, 4)))),
    "batch_normalization": lambda: lb.BatchNormalization(x(3, 4, 2), 0.5, 0.125, "lbann"),
    "layer_norm": lambda: lb.LayerNorm(lb.LayerNorm(x(None, 2, 3), 1, 0.125)),
    "approximate_gelu": lambda: lb.Gelu(x(2, 3), approximate=True),
    "matrix_products": lambda: (x(2, 3, 4) @ x(2, 4, 2, name="b"), x(None, 3, name="c") @ x(3, 2, name="d")),
    "broadcast_sum": lambda: [x(2, 1, 3) + x(4, 1, name="b") + 1.5, (a := x(3, name="c")) + a],
    "gru": lambda: stack(lb.GRU, lengths=False)[0],
    "gru_final": lambda: lb.GRU(x(5, 3), 4).final_hidden,
    "tied": tied,
    "joined": joined,
    "activations": activations,
    "moves": lambda: lb.Slice(lb.Transpose(lb.Reshape(x(4, 6), (2, -1, 3)), (2, 0, 1)), -1, 1, -1),
    "whole_softmax": lambda: [kind(a, None) for a in [x(2, 3)] for kind in (lb.Softmax, lb.LogSoftmax)],
    "cross_entropy": lambda: lb.CrossEntropy(lb.Softmax(x(3)), lb.Relu(x(3, name="truth"))),
    "labelled": lambda: lb.SoftmaxCrossEntropy(x(3), integers(name="labels")),
    "labelled_pixels": lambda: lb.SoftmaxCrossEntropy(x(2, 3, 4), integers(2, 4, name="labels"), axis=1),
    "squared_error": lambda: lb.MeanSquaredError(x(2, 3), x(2, 3, name="truth")),
    "one_hot_accuracy": lambda: lb.Accuracy(x(2), x(2, name="truth")),
}
SAMPLES = COMMON | {
    "uneven_convolution": lambda: lb.Convolution(x(2, None), 3, 3, 2, ((2, 0),)),
    "same_convolution": lambda: lb.Convolution(x(2, None, 6), 3, (3, 2), 2, "same", 2),
    "same_deconvolution": lambda: lb.Deconvolution(x(4, None), 2, 3, 2, "same", 2, groups=2),
    "ceil_pooling": lambda: lb.Pooling(x(2, 8, 7), "average", 3, 2, 1, (1, 2), ceil_mode=True),
    "same_pooling": lambda: lb.Pooling(x(2, None), "max", 3, 2, "same"),
    "log_softmax": lambda: lb.LogSoftmax(x(None, 3), -1),
    "cropped_deconvolution": lambda: lb.Deconvolution(x(2, 5), 3, 4, padding=((2, 1),)),
    "formulas": formulas,
    "with_numbers": with_numbers,
    "integer_arithmetic": integer_arithmetic,
    "random": lambda: [
        lb.Gaussian(1, 2, hint_layer=x(None, 3), training_only=True),
        lb.Uniform(-1, 3, (2, 3), training_only=True),
        lb.Bernoulli(0.25, (), training_only=True),
    ],
    "gelu": lambda: lb.Gelu(x(None, 3)),
    "free_sum": lambda: x(None, 3) + x(3, name="b"),
    "broadcast_products": lambda: [
        y for v, m in [(x(3), x(2, 3, 3, name="m"))] for y in (v @ m, m @ v, v @ v, m @ x(3, 2, name="b"))
    ],
    "float_indices": lambda: lb.Apply(lb.ops.Cast("int64"), lb.Scale(x(3), 4)),
    "reductions": lambda: [
        lb.Reduction(a, mode, axes, keepdims)
        for a in [x(2, None, 3)]
        for mode, axes, keepdims in zip(
            ("sum", "mean", "max", "min", "product"), (None, (1, 2), 1, (0, -1), -1), (0, 1, 0, 1, 0)
        )
    ],
    "running_sums": lambda: [
        lb.CumulativeSum(x(None, 3), 1, True, True),
        lb.CumulativeSum(integers(None, name="a")),
    ],
    "ranks": lambda: [
        y
        for a in [x(3, 4)]
        for y in (lb.Argmax(a, None), lb.Argmin(a, 1, True), lb.TopK(a, 2, 1, False), lb.InTopK(a, 5, None))
    ],
    "picks": lambda: [
        y
        for a, rows, entries in [(x(3, 4), integers(2, name="rows"), integers(3, 4, name="entries"))]
        for y in (
            lb.Gather(a, rows),
            lb.Gather(a, entries, 1),
            lb.Gather(a, entries, 1, elementwise=True),
            lb.Gather(a, rows[:, 0], -1),
            lb.Scatter(a, entries, 2, 0, True, "zero"),
            lb.OneHot(rows, 3),
            lb.Take(a, [[3, -1], [0, 1]], 1),
        )
    ],
    "crops": lambda: [lb.Crop(a := x(2, 5, 6), (2, 3)), lb.Crop(a, 3, lb.Sigmoid(x(2, name="at")))],
    "positions": lambda: lb.Positions(x(2, None), 1, start=2),
    "pads": lambda: [
        lb.Pad(a, [(2, -1), 1], m, 0.5) for a in [x(2, None, 3)] for m in ("constant", "reflect", "wrap")
    ],
    "tiles": lambda: [
        y
        for a, b in [(x(1, 3), x(None, 7, name="b"))]
        for y in (lb.Tessellate(a, (2, 4, 5)), lb.Tessellate(a, like=b), lb.Tessellate(b, repeats=(2, 1)))
    ],
    "resizes": lambda: [
        y
        for a in [x(2, None, 4)]
        for y in (
            lb.Upsample(a),
            lb.Upsample(a, (2, 1.5), "bilinear", True),
            lb.Resize(a, (3, 7), mode="linear"),
        )
    ],
    "unpooling": lambda: lb.Unpooling(lb.Tanh(lb.Pooling(a := x(2, 5, 4), "max", 3, 2, 1)), a, 3, 2, 1),
    "subscripts": lambda: [
        y for a in [x(None, None, 4)] for y in (a[..., ::-2], a[:, None, :, 1:, 0], a[:, -1])
    ],
    "over_the_batch": lambda: [lb.BatchwiseReduceSum(x(2, 3)), lb.MiniBatchSize(), lb.MiniBatchIndex()],
    "last_step": lambda: lb.Slice(x(None, 3), 0, -1),
    "time_major": lambda: lb.Identity(lb.GRU(x(None, 3, batch_axis=1), 2), batch_axis=1),
    "integers": lambda: [
        y for a in [integers(3, name="a")] for y in (lb.Slice(a, 0, 1), lb.Tanh(a), lb.Dropout(a, 1))
    ],
    "bidirectional_gru": lambda: stack(lb.GRU, bidirectional=True, layers=3, dropout=0.25),
    "textbook_gru": lambda: stack(lb.GRU, states=False, reverse=True, linear_before_reset=False),
    "lstm": lambda: stack(lb.LSTM, bidirectional=True),
    "plain_lstm": lambda: stack(lb.LSTM, states=False, lengths=False, layers=1),
    "projected_lstm": lambda: stack(lb.LSTM, bidirectional=True, projection_size=2, cell_clip=(-0.2, 0.4)),
    "clipped_lstm": lambda: stack(lb.LSTM, states=False, lengths=False, cell_clip=0.1, reverse=True),
    "rnn": lambda: stack(lb.RNN, bidirectional=True, nonlinearity="relu"),
    "sequence_loss": lambda: sequence_scores(lb.SoftmaxCrossEntropy),
    "sequence_accuracy": lambda: sequence_scores(lb.Accuracy),
    "self_attention": lambda: lb.MultiHeadAttention(
        x(None, 4), 2, causal=True, lengths=integers(name="lengths"), rotary=True, dropout=0.25
    ),
    "cross_attention": lambda: lb.MultiHeadAttention(x(2, 6), 3, x(None, 4, name="memory"), has_bias=False),
    "attention_alone": lambda: lb.ScaledDotProductAttention(
        x(2, 4), x(3, 4, name="k"), x(3, 6, name="v"), 2, causal=True, bias=x(2, 1, 3, name="b"), scale=0.5
    ),
    "rms_norm": lambda: lb.RMSNorm(lb.RMSNorm(x(None, 2, 3), 1, 0.125), has_scale=False),
    "bare_layer_norm": lambda: lb.LayerNorm(lb.LayerNorm(x(2, 3), has_bias=False), 0, has_scale=False),
    "group_norm": lambda: lb.GroupNorm(lb.GroupNorm(x(6, None, 2), 3, 0.125), 2, has_bias=False),
    "instance_norm": lambda: lb.InstanceNorm(lb.InstanceNorm(x(3, 4, 2), 0.125, True, True)),
    "entrywise_batch_norm": lambda: lb.EntrywiseBatchNormalization(x(2, 3), 0.5, 0.125, "unbiased"),
    "response_norm": lambda: lb.LocalResponseNormalization(x(6, 2, 3), 3, 0.5, 0.625, 2),
    "absolute_error": lambda: lb.MeanAbsoluteError(x(2, 3), x(2, 3, name="truth")),
    "binary_cross_entropy": lambda: [
        y
        for z, t in [(x(2, 3), lb.Sigmoid(x(2, 3, name="truth")))]
        for y in (lb.SigmoidBinaryCrossEntropy(z, t), lb.BinaryCrossEntropy(lb.Sigmoid(z), t))
    ],
    "smoothed_loss": lambda: [
        lb.SoftmaxCrossEntropy(z, t, -1, ignore_index=1, reduction=reduction, label_smoothing=0.25)
        for z, t in [(x(4, 3), integers(4, name="labels"))]
        for reduction in ("mean", "sum")
    ],
    "top_k_accuracy": lambda: lb.Accuracy(x(5, 4), integers(4, name="labels"), ignore_index=0, top_k=2),
    "switch": lambda: lb.IdentityZero(x(None, 3)),
    "lenient_embedding": lambda: lb.Embedding(3 * integers(None, name="tokens") - 2, 3, 2, outside="zero"),
    "whole_ranks": lambda: [y for a in [x(3, 4)] for y in (lb.Argmin(a, None, True), lb.InTopK(a, 5, None))],
    "applied": lambda: lb.Apply(lb.ops.LeakyRelu(0.5), x(3)),
}


def randomized(outputs, **keywords):
    """A model in which no weight is left at 0 or 1, where a mix-up would not show."""
    model, rng = lb.Model(outputs, **{"backend": "reference", **keywords}), np.random.default_rng(0)
    for key, values in model.weights.items():
        model.weights[key] = rng.uniform(0.5 if "variance" in key else -1, 1, values.shape)
    return model


def batch_for(model, count=3, steps=5):
    rng, batch = np.random.default_rng(1), {}
    for name, layer in sorted(model.network.inputs.items()):
        shape = (count, *fill(layer.dims, steps))
        values = rng.integers(3, size=shape) if layer.integer else rng.normal(size=shape).astype(model.dtype)
        batch[name] = np.moveaxis(values, 0, layer.batch_axis)
    if "lengths" in batch:
        batch["lengths"] = np.resize([steps - 1, 0, steps], count)
    return batch
