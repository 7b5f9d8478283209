"""Every case of every op, forward and backward, against PyTorch's float64 and its autograd."""

import functools

import numpy as np
import pytest

from lbref import ops
from lbref.ops.base import as_tuple
from lbref.verify import Case, records, select
from lbref.verify.cases.base import weight
from tests.conftest import optional

torch = optional("torch")
F = torch.nn.functional


def each(value, rank):
    return list(value) if np.iterable(value) else [value] * rank


def pairs(op, rank, same):
    """(before, after) for each axis. ``same`` is the total that "same" padding needs along each."""
    if op.padding == "same":
        return [(max(total, 0) // 2, max(total, 0) - max(total, 0) // 2) for total in same]
    return [each(pair, 2) for pair in each(op.padding, rank)]


def pad(x, amounts):
    return F.pad(x, [amount for pair in reversed(amounts) for amount in pair])


def geometry(op, x, kernel):
    rank = x.ndim - 2
    dilation = each(op.dilation, rank)
    return (
        rank,
        each(op.stride, rank),
        dilation,
        [(k - 1) * d + 1 for k, d in zip(kernel.shape[2:], dilation)],
    )


def convolution(op, x, kernel, bias):
    rank, stride, dilation, spans = geometry(op, x, kernel)
    same = [span - (n % s or s) for n, s, span in zip(x.shape[2:], stride, spans)]
    return getattr(F, f"conv{rank}d")(
        pad(x, pairs(op, rank, same)), kernel, bias, stride, 0, dilation, op.groups
    )


def deconvolution(op, x, kernel, bias):
    rank, stride, dilation, spans = geometry(op, x, kernel)
    extra = each(op.output_padding, rank)
    y = getattr(F, f"conv_transpose{rank}d")(x, kernel, bias, stride, 0, extra, op.groups, dilation)
    return pad(y, [(-a, -b) for a, b in pairs(op, rank, [span - s for span, s in zip(spans, stride)])])


def torch_pools(op, rank):
    symmetric = op.padding != "same" and not any(map(np.iterable, each(op.padding, rank)))
    return rank <= 3 and symmetric and (op.mode == "max" or op.dilation == 1)


def pooling(op, x):
    rank, window = x.ndim - 2, (op.kernel_size, op.stride or op.kernel_size, op.padding)
    if op.mode == "max":
        return getattr(F, f"max_pool{rank}d")(x, *window, op.dilation, op.ceil_mode)
    return getattr(F, f"avg_pool{rank}d")(x, *window, op.ceil_mode, op.mode == "average")


def over_classes(function):
    return lambda op, x: (
        function(x.flatten(1), 1).reshape(x.shape)
        if op.axis is None
        else function(x, op.axis + (op.axis >= 0))
    )


def labelled(measure):
    """Each sample alone, cut to its length."""

    def per_sample(op, scores, labels, lengths):
        scores = scores.movedim(op.axis + (op.axis >= 0), -1)
        results = [scores[:0].flatten()]
        for n, (own, truth) in enumerate(zip(scores, labels.long())):
            own, truth = (own, truth) if lengths is None else (own[: lengths[n]], truth[: lengths[n]])
            kept = truth.flatten() != (-1 if op.ignore_index is None else op.ignore_index)
            total = measure(op, own.reshape(-1, scores.shape[-1])[kept], truth.flatten()[kept])
            results.append(total[None] / (max(int(kept.sum()), 1) if op.reduction == "mean" else 1))
        return torch.cat(results)

    return per_sample


def top_k_hits(op, scores, labels):
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : op.top_k]
    return (best == labels[:, None]).double().sum()


def affine(y, scale, bias):
    return y * (1 if scale is None else scale) + (0 if bias is None else bias)


def layer_norm(norm):
    return lambda op, x, *weights: affine(norm(x, x.shape[1:][op.start_dim :], eps=op.epsilon), *weights)


def channel_affine(y, scale, bias):
    return affine(y.movedim(1, -1), scale, bias).movedim(-1, 1)


def grouped(op, x):
    return x.unflatten(1, (x.shape[1] // op.group_size, op.group_size)).flatten(2)


def group_normalize(op, x, centre, offset, square, *weights):
    y = (grouped(op, x) - (centre + offset)[..., None]) * (square - offset**2 + op.epsilon).rsqrt()[..., None]
    return channel_affine(y.reshape(x.shape), *weights)


def sample_mean(loss):
    return lambda op, a, b: loss(a, b, reduction="none").flatten(1).mean(1)


def batch_normalization(op, x, scale, bias, mean, variance):
    running = [None, None] if mean is None else [mean.detach().clone(), variance.detach().clone()]
    y = F.batch_norm(x, *running, scale, bias, True, 1 - op.decay, op.epsilon)
    return y if mean is None else (y, *running)


def moments(op, x):
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    return mean, variance


def channels(x, *vectors):
    return [vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]


def normalize(op, x, *vectors):
    mean, variance, scale, bias = channels(x, *vectors)  # batch_norm gives no gradient for the statistics
    return (x - mean) * torch.rsqrt(variance + op.epsilon) * scale + bias


def recurrent(op, x, ih_matrix, hh_matrix, ih_bias, hh_bias, hidden, lengths, cell=None, projection=None):
    """``torch.nn``'s layer on each sample alone, cut to its length."""
    (batch, steps, features), size, width = x.shape, len(hh_matrix) // op.num_gates, hh_matrix.shape[1]
    weights = {
        "weight_ih_l0": ih_matrix,
        "weight_hh_l0": hh_matrix,
        "bias_ih_l0": ih_bias,
        "bias_hh_l0": hh_bias,
    }
    settings = {"nonlinearity": op.nonlinearity} if isinstance(op, ops.RNN) else {}
    if projection is not None:
        weights["weight_hr_l0"], settings["proj_size"] = projection, width
    layer = getattr(torch.nn, type(op).__name__)(features, size, dtype=torch.float64, **settings)
    states = [x.new_zeros(batch, width) if hidden is None else hidden]
    if isinstance(op, ops.LSTM):
        states += [x.new_zeros(batch, size) if cell is None else cell]
    samples = []
    for n in range(batch):
        own, state = x[n, : steps if lengths is None else lengths[n]], tuple(s[n : n + 1] for s in states)
        y = x.new_zeros(0, width)
        if len(own):
            arguments = own.flip(0) if op.reverse else own, state if len(state) > 1 else state[0]
            y, state = torch.func.functional_call(layer, weights, arguments)
        y = F.pad(y.flip(0) if op.reverse else y, [0, 0, 0, steps - len(y)])
        samples.append((y[None], *as_tuple(state)))
    return tuple(map(torch.cat, zip(*samples)))


def chain(op, *inputs):
    rest, y, others = iter(inputs), None, []
    for part, arity, link in zip(op.ops, op.arities, op.links):
        own = [y if y is not None and i == link else next(rest, None) for i in range(arity)]
        y, *more = as_tuple(ORACLES[type(part)](part, *own))
        others += more
    return y, *others


def sample_sum(x):
    return x.flatten(1).sum(1)


def formula(op, *inputs):
    from lbref.bench.torch_formulas import in_torch

    return in_torch(op)(*inputs)


def composite(op, *inputs):
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in inputs])
    known = {f"x{i}": x.to(dtype) for i, x in enumerate(inputs)}
    for i, (step, *operands) in enumerate(op.steps):
        own = [known[x] if x in known else torch.tensor([x], dtype=dtype) for x in operands]
        y = known[f"t{i}"] = formula(step, *own)
    return y


def dim(op):
    return op.axis + (op.axis >= 0)


def reduce(op, x):
    dims = sorted(range(1, x.ndim) if op.axes is None else [a % (x.ndim - 1) + 1 for a in each(op.axes, 1)])
    if not dims:  # to PyTorch, that means all of them
        return x.clone()
    if op.mode == "product":
        return functools.reduce(lambda y, d: y.prod(d, op.keepdims), reversed(dims), x)
    return {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[op.mode](
        x, dims, op.keepdims
    )


def cumulative_sum(op, x):
    y = x.flip(dim(op)).cumsum(dim(op)).flip(dim(op)) if op.reverse else x.cumsum(dim(op))
    return y - x if op.exclusive else y


def resample(op, x):
    """By dense matrices. tests/layers/test_shapes.py holds the tables to PyTorch's padding and resizing."""
    read = torch.ones_like(x)
    for axis, table in enumerate(op.tables, 1):
        if table is not None:
            matrix = torch.zeros(table.outputs, table.inputs, dtype=x.dtype)
            places = torch.tensor(table.rows), torch.tensor(table.columns)
            matrix.index_put_(places, torch.tensor(table.weights).to(x.dtype), accumulate=True)
            x, read = (
                (a.movedim(axis, -1) @ m.T).movedim(-1, axis) for a, m in [(x, matrix), (read, matrix.abs())]
            )
    return x.masked_fill(read == 0, op.value)


ORACLES = {
    **dict.fromkeys(ops.FORMULAS, formula),
    ops.Composite: composite,
    ops.LayerNorm: layer_norm(F.layer_norm),
    ops.RMSNorm: layer_norm(F.rms_norm),
    ops.GroupNorm: lambda op, x, *w: channel_affine(
        F.group_norm(x, x.shape[1] // op.group_size, eps=op.epsilon), *w
    ),
    ops.GroupMean: lambda op, x: grouped(op, x).mean(2),
    ops.GroupMoments: lambda op, x, c: tuple(((grouped(op, x) - c[..., None]) ** p).mean(2) for p in (1, 2)),
    ops.GroupNormalize: group_normalize,
    ops.LocalResponseNormalization: lambda op, x: F.local_response_norm(x[..., None], *vars(op).values())[
        ..., 0
    ],
    ops.MeanAbsoluteError: sample_mean(F.l1_loss),
    ops.BinaryCrossEntropy: sample_mean(F.binary_cross_entropy),
    ops.SigmoidBinaryCrossEntropy: sample_mean(F.binary_cross_entropy_with_logits),
    ops.MatMul: lambda op, a, b: torch.vmap(torch.matmul)(a, b) if len(a) else a @ b,
    ops.NegativeLogLikelihood: lambda op, x, truth: -torch.xlogy(truth, x.exp()).flatten(1).sum(1),
    ops.Softmax: over_classes(F.softmax),
    ops.LogSoftmax: over_classes(F.log_softmax),
    ops.Dropout: lambda op, x, mask: x.masked_fill(~mask, 0) / op.keep_prob,
    ops.Convolution: convolution,
    ops.Deconvolution: deconvolution,
    ops.Pooling: pooling,
    ops.FullyConnected: lambda op, x, matrix, bias: F.linear(x.flatten(1), matrix, bias),
    ops.ChannelwiseFullyConnected: lambda op, x, matrix, bias: F.linear(x.flatten(2), matrix, bias),
    ops.Embedding: lambda op, indices, table: F.embedding(indices, table, op.padding_idx),
    ops.EntrywiseScaleBias: lambda op, x, scale, bias: torch.addcmul(bias, x, scale),
    ops.ChannelwiseScaleBias: lambda op, x, scale, bias: torch.addcmul(*channels(x, bias, scale), x),
    ops.SoftmaxCrossEntropy: labelled(
        lambda op, *x: F.cross_entropy(*x, reduction="sum", label_smoothing=op.label_smoothing)
    ),
    ops.CategoricalAccuracy: labelled(top_k_hits),
    ops.ArgMax: lambda op, x: x.argmax(op.axis + (op.axis >= 0)),
    ops.MeanSquaredError: sample_mean(F.mse_loss),
    ops.CrossEntropy: lambda op, prediction, truth: -sample_sum(torch.xlogy(truth, prediction)),
    ops.SquaredNorm: lambda op, x: x.square().sum(),
    ops.Objective: lambda op, *terms: sum(scale * term.sum() for scale, term in zip(op.scales, terms)),
    ops.Moments: moments,
    ops.Normalize: normalize,
    ops.BatchNormalization: batch_normalization,
    ops.CorrectVariance: lambda op, variance: (variance * op.correction).clamp(min=op.floor),
    ops.RNN: recurrent,
    ops.GRU: recurrent,
    ops.LSTM: recurrent,
    ops.Chain: chain,
    ops.Identity: lambda op, x: x.clone(),
    ops.StopGradient: lambda op, x: x.detach(),
    ops.Cast: lambda op, x: x.to(getattr(torch, op.dtype)),
    ops.Reshape: lambda op, x: x.reshape(len(x), *op.dims),
    ops.Transpose: lambda op, x: x.permute(0, *[axis + 1 for axis in op.axes]),
    ops.Slice: lambda op, x: x.transpose(0, d := op.axis + (op.axis >= 0))[op.start : op.stop].transpose(
        0, d
    ),
    ops.Concatenation: lambda op, *parts: torch.cat(parts, op.axis + (op.axis >= 0)),
    ops.Broadcast: lambda op, x: x.expand(op.batch, *x.shape),
    ops.Constant: lambda op: torch.full(op.shape, op.value),
    ops.Arange: lambda op: torch.tensor(op.start + np.indices(op.shape)[op.axis]),
    ops.BatchSum: lambda op, x: x.sum(0),
    ops.Reduce: reduce,
    ops.CumulativeSum: cumulative_sum,
    ops.TopK: lambda op, x: x.sort(dim=dim(op), descending=True, stable=True)[1].narrow(dim(op), 0, op.k),
    ops.Resample: resample,
}


def torch_has(case):
    """The others are held to onnxruntime, SciPy or their equations in the files beside this one."""
    x = next(iter(case.draw()), np.ones(1))
    for op in case.op.ops if isinstance(case.op, ops.Chain) else [case.op]:
        lacks = [
            type(op) not in ORACLES,
            isinstance(op, ops.Convolution | ops.Deconvolution) and x.ndim > 5,
            isinstance(op, ops.Pooling) and not torch_pools(op, x.ndim - 2),
            isinstance(op, ops.Recurrent | ops.Moments | ops.BatchNormalization) and not len(x),
            getattr(op, "cell_clip", None) or not getattr(op, "linear_before_reset", True),
        ]
        if any(lacks):
            return False
    return not case.options


def assert_close(got, expected):
    expected = expected.detach().numpy()
    assert np.shape(got) == expected.shape
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-10 * np.abs(expected).max(initial=1))


def assert_matches(case, rng):
    op, inputs = case.op, case.draw()
    tensors = [x if x is None else torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    outputs, saved = op.forward(*inputs)
    expected = as_tuple(ORACLES[type(op)](op, *tensors))
    for got, right in zip(as_tuple(outputs), expected, strict=True):
        assert_close(got, right)
    if not (case.training and op.differentiable and expected[0].requires_grad):
        return
    dys = [rng.standard_normal(y.shape) * y.requires_grad for y in expected]
    sum((y * torch.as_tensor(dy)).sum() for y, dy in zip(expected, dys)).backward()
    for tensor, got in zip(tensors, op.backward(saved, *dys)):
        if tensor is not None and tensor.grad is not None:
            assert_close(got, tensor.grad)
        elif tensor is not None:
            assert got is None or not np.any(got)


@pytest.mark.parametrize("case", [case for case in select() if torch_has(case)], ids=lambda case: case.id)
def test_case(case, rng):
    assert_matches(case, rng)


def test_every_op_has_an_oracle():
    elsewhere = {
        "DropoutMask",
        "RandomUniform",
        "RunningAverage",
        "SGDUpdate",
        "AdamUpdate",
        "AdaGradUpdate",
        "RMSpropUpdate",
        "InBFloat16",
        "Quantize",
        "CarryNaNs",
        "Int8LSTM",
    }
    elsewhere |= {"Attention", "Rotary", "Gather", "Scatter"}  # in tests/attention and tests/layers
    assert {part for name in records() for part in name.split("+")} - {
        k.__name__ for k in ORACLES
    } <= elsewhere


@pytest.mark.parametrize("seed", range(40))
def test_random_geometry(seed):
    rng = np.random.default_rng(seed)
    rank, groups, channels, filters = rng.integers(1, 4, 4).tolist()
    size, stride, dilation = map(tuple, rng.integers(1, 4, (3, rank)).tolist())
    padding = rng.integers(0, 3, (rank, 2)).tolist()
    x = (2, groups * channels, *rng.integers(7, 10, rank).tolist())
    bias, extra = (groups * filters,), rng.integers(0, stride).tolist()
    half = [k // 2 for k in size]
    for op, *weights in [
        (ops.Convolution(stride, padding, dilation, groups), weight(*bias, channels, *size), bias),
        (ops.Convolution(stride, "same", dilation, groups), weight(*bias, channels, *size), None),
        (ops.Deconvolution(stride, padding, dilation, groups, extra), weight(x[1], filters, *size), bias),
        (ops.Pooling("max", size, stride, half, dilation, ceil_mode=seed % 2 == 0),),
        (ops.Pooling("average", size, stride, half, ceil_mode=seed % 2 == 0),),
        (ops.Pooling("average_no_pad", size, stride, half, ceil_mode=seed % 2 == 0),),
    ]:
        assert_matches(Case(str(seed), op, x, *weights), rng)


@pytest.mark.parametrize(
    ("op", "kind", "settings"),
    [
        (ops.SGDUpdate(), "SGD", {}),
        (ops.SGDUpdate(0.9, weight_decay=0.1), "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        (ops.SGDUpdate(0.8, nesterov=True), "SGD", {"momentum": 0.8, "nesterov": True}),
        (ops.AdamUpdate(), "Adam", {}),
        (ops.AdamUpdate(0.8, 0.9, 0.1, 0.2), "Adam", {"betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.2}),
        (ops.AdamUpdate(adamw_weight_decay=0.3), "AdamW", {"weight_decay": 0.3}),
    ],
)
def test_optimizer_steps(op, kind, settings, rng):
    state = [rng.standard_normal(7), *np.zeros((2 if "Adam" in kind else int("momentum" in settings), 7))]
    parameter = torch.tensor(state[0], requires_grad=True)
    optimizer = getattr(torch.optim, kind)([parameter], lr=0.1, **settings)
    betas = np.array(settings.get("betas", (0.9, 0.999)))
    for step in range(1, 6):
        gradient = rng.standard_normal(7)
        state, _ = op.forward(gradient, [0.1, 0.5, *1 - betas**step], *state)
        parameter.grad = torch.tensor(0.5 * gradient)
        optimizer.step()
        assert_close(state[0], parameter)
