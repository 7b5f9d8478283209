"""An example of each layer, for the layer reference. They are run to get the shapes and values shown."""

import ast
import inspect

import numpy as np

import lbref as lb

#: The inputs that examples may name: the arguments of ``lb.Input``, and one sample if it is small enough.
INPUTS = {
    "image": ("(4, 8, 8)", None),
    "sequence": ("(None, 16)", None),
    "features": ("16", None),
    "tokens": ('(None,), dtype="int64"', [7, 0, 7, 2]),
    "x": ("3", [-1.5, 0.0, 2.5]),
    "b": ("3", [2.0, 1.0, 2.5]),
    "p": ("3", [0.2, 0.3, 0.5]),
    "matrix": ("(2, 3)", [[1.0, 5.0, 3.0], [4.0, 2.0, 6.0]]),
    "row": ("(1, 4)", [[1.0, 5.0, 3.0, 2.0]]),
    "indices": ('2, dtype="int64"', [2, 0]),
    "label": ('(), dtype="int64"', 2),
}

#: By section of the reference. A bare name is called on ``x``, or on ``x`` and ``b``.
SECTIONS = {
    "sources": """
        Input((3, None), name="signal")
        Constant(0.5, dims=3)
        WeightsLayer((1, 16), weights={"values": lb.NormalInitializer(0, 0.02)})
        Positions(tokens)
        MiniBatchSize()
        MiniBatchIndex()
        Gaussian(mean=0, stdev=0.1, dims=3)
        Uniform(min=-1, max=1, dims=3)
        Bernoulli(prob=0.5, dims=6)
    """,
    "weights": """
        Convolution(image, out_channels=16, kernel_size=3, stride=2, padding=1)
        Deconvolution(image, out_channels=16, kernel_size=4, stride=2, padding=1)
        FullyConnected(image, num_neurons=10)
        ChannelwiseFullyConnected(sequence, num_neurons=64)
        Embedding(tokens, num_embeddings=100, embedding_dim=16)
        EntrywiseScaleBias(image)
        ChannelwiseScaleBias(image)
        Apply(lb.ops.EntrywiseScaleBias(), features, weights={"a": np.ones(16), "b": np.zeros(16)})
    """,
    "sequences": """
        GRU(sequence, hidden_size=32)
        LSTM(sequence, hidden_size=32, projection_size=8)
        RNN(sequence, hidden_size=32, bidirectional=True)
        MultiHeadAttention(sequence, num_heads=4, causal=True)
        ScaledDotProductAttention(matrix, matrix, matrix, causal=True, scale=0.1)
    """,
    "norms": """
        BatchNormalization(image, decay=0.9)
        EntrywiseBatchNormalization(image)
        LayerNorm(sequence)
        RMSNorm(sequence)
        GroupNorm(image, num_groups=2)
        InstanceNorm(image, has_scale=True)
        LocalResponseNormalization(matrix, size=3, alpha=1.0)
        Softmax(x)
        LogSoftmax(x)
        Dropout(image, keep_prob=0.9)
    """,
    "shapes": """
        Identity(x)
        StopGradient(x)
        IdentityZero(x)
        Reshape(matrix, (3, -1))
        Transpose(matrix, (1, 0))
        Slice(matrix, axis=1, step=2)
        Concatenation(x, b)
        Pad(x, [(2, 1)], mode="reflect")
        Crop(row, size=2)
        Tessellate(x, dims=(2, 4))
        Pooling(row, "max", kernel_size=2)
        Unpooling(lb.Pooling(row, "max", 2), original=row, kernel_size=2)
        Resize(row, size=3, mode="linear")
        Upsample(row, scale_factor=2)
    """,
    "indices": """
        Take(matrix, [2, 2, 0], axis=1)
        Gather(x, indices)
        Scatter(x[:, 1:], indices, size=4)
        OneHot(indices, size=3)
        Argmax(matrix, axis=1)
        Argmin(matrix, axis=1)
        TopK(x, k=2)
        InTopK(x, k=2)
    """,
    "reductions": """
        Reduction(matrix, "mean", axes=1)
        CumulativeSum(x)
        BatchwiseReduceSum(features)
        MatMul(matrix, x)
        Sum(x, b, p)
    """,
    "losses": """
        SoftmaxCrossEntropy(x, label)
        CrossEntropy(p, lb.OneHot(label, 3))
        BinaryCrossEntropy(p, x > 0)
        SigmoidBinaryCrossEntropy(x, p)
        MeanSquaredError(x, b)
        MeanAbsoluteError(x, b)
        Accuracy(x, label)
        CategoricalAccuracy(x, label, top_k=2)
    """,
    "activations": """
        Relu; LeakyRelu; PRelu(x, slope=p); Elu; Selu; Gelu; Silu; Mish; HardSwish
        Sigmoid; LogSigmoid; HardSigmoid; Tanh; Softplus; Softsign
    """,
    "arithmetic": """
        Add; Subtract; Multiply; Divide; SafeDivide(b, x); FloorDivide; Mod; Fmod; Pow; Maximum; Minimum
        Scale(x, 2); Clamp(x, -1, 1); Negative; Abs; Square; Reciprocal(p); Sign; Floor; Ceil; Round
        Sqrt(p); Rsqrt(p); Exp; Expm1; Log(p); Log1p(p); Erf; ErfInv(p)
        Sin; Cos; Tan; Asin(p); Acos(p); Atan; Sinh; Cosh; Asinh; Acosh(b); Atanh(p)
    """,
    "logic": """
        Equal; NotEqual; Less; LessEqual; Greater; GreaterEqual; IsNaN(lb.Sqrt(x))
        LogicalNot; LogicalAnd; LogicalOr; LogicalXor; Select(x > 0, b, -1); Cast(x, "int64")
    """,
}


def calls(section: str) -> dict[str, str]:
    """By the layer's name."""
    found = {}
    for call in map(str.strip, SECTIONS[section].strip().replace(";", "\n").splitlines()):
        name = call.partition("(")[0]
        binary = "b" in inspect.signature(getattr(lb, name)).parameters
        found[name] = "lb." + (call if call != name else f"{name}(x, b)" if binary else f"{name}(x)")
    return found


CALLS = {name: call for section in SECTIONS for name, call in calls(section).items()}


def session(name: str) -> list[str]:
    """The example as lines of an interactive session, with what each statement printed."""
    named = {node.id for node in ast.walk(ast.parse(CALLS[name])) if isinstance(node, ast.Name)}
    used = {key: given for key, given in INPUTS.items() if key in named}
    statements = [f'{key} = lb.Input({dims}, name="{key}")' for key, (dims, _) in used.items()]
    statements.append(f"y = {CALLS[name]}")
    scope = {"lb": lb, "np": np}
    exec("\n".join(statements), scope)
    lines = [f">>> {statement}" for statement in statements] + [">>> y.dims", repr(scope["y"].dims)]
    if weights := scope["y"].weights:
        lines.append(">>> for key, weight in y.weights.items(): print(key, weight.shape)")
        return lines + [f"{key} {weight.shape}" for key, weight in weights.items()]
    if name != "Input" and all(sample is not None for _, sample in used.values()):
        batch = {key: [sample] for key, (_, sample) in used.items()}
        statement = f'lb.Model(lb.Identity(y, name="y"), backend="reference").predict({batch})["y"][0]'
        with np.printoptions(precision=3, suppress=True), np.errstate(invalid="ignore"):
            lines += [f">>> print({statement})".replace("'", '"'), *str(eval(statement, scope)).splitlines()]
    return lines
