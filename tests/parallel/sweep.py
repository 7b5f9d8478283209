"""Random networks with random strategies, each determined by a seed and a number of ranks."""

import numpy as np

import lbref as lb
from lbref.layers.strategy import AXES
from lbref.parallel.layout import layer_axes


class Builder:
    """Grows a network layer by layer. With ``mixed``, most layers get a strategy of their own."""

    def __init__(self, seed, size):
        self.rng, self.size = np.random.default_rng([seed, size]), size
        self.mixed, self.rank, self.inputs = seed % 2, self.pick(1, 2, 2, 3), {}
        self.samples = self.pick(1, 2, 3, 5)
        self.default = self.strategy(
            ["sample", "channel", "filter", "tensor", *AXES[4 - self.rank : 4] * 3], size
        )

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def each(self, *choices):
        return tuple(self.pick(*choices) for _ in range(self.rank))

    def strategy(self, axes, size, **more):
        """Deal the prime factors of ``size`` to the axes. Now and then, two ranks share a piece."""
        groups = dict.fromkeys(axes, 1)
        for prime in (2, 3, 5, 7, 11, 13):
            while size % prime == 0:
                groups[self.pick(*axes)] *= prime
                size //= prime
        fields = {f"{axis}_groups": count for axis, count in groups.items() if count > 1}
        shared = [axis for axis, count in groups.items() if count % 2 == 0 and self.rng.random() < 0.1]
        fields |= {f"{axis}_splits": groups[axis] // 2 for axis in shared if axis in AXES}
        return lb.ParallelStrategy(**fields, zero_stage=self.pick(0, 0, 1, 2, 3), **more)

    def add(self, kind, *arguments, **keywords):
        layer = kind(*arguments, **keywords)
        if self.mixed and self.rng.random() < 0.7 and not layer.parallel_strategy:
            layer.parallel_strategy = self.strategy(sorted(layer_axes(layer)), self.size)
        return layer

    def input(self, name, dims, classes=None):
        shape = (self.samples, *dims)
        self.inputs[name] = self.rng.integers(classes, size=shape) if classes else self.rng.normal(size=shape)
        return self.add(lb.Input, dims, dtype="int64" if classes else None, name=name)

    def window(self):
        padding = self.pick(0, 1, "same", "same", tuple(zip(self.each(0, 1, 2, 5), self.each(0, 1, 3))))
        return {
            "kernel_size": self.each(1, 2, 3, 3, 4, 5),
            "stride": self.pick(1, self.each(1, 1, 2, 3)),
            "dilation": self.pick(1, self.each(1, 2)),
            "padding": padding,
        }

    def convolution(self, x, kind=lb.Convolution, **more):
        groups = self.pick(1, 1, *[count for count in (2, 3, x.dims[0]) if x.dims[0] % count == 0])
        settings = {"groups": groups, "has_bias": self.pick(True, True, False), **self.window(), **more}
        return self.add(kind, x, groups * self.pick(1, 2, 3), **settings)

    def deconvolution(self, x):
        return self.convolution(x, lb.Deconvolution, output_padding=self.each(0, 0, 1))

    def pooling(self, x):
        mode = self.pick("max", "average", "average_no_pad")
        return self.add(lb.Pooling, x, mode, ceil_mode=self.pick(False, True), **self.window())

    def normalization(self, x):
        return self.add(lb.BatchNormalization, x, epsilon=0.1, variance=self.pick("standard", "lbann"))

    def group_norm(self, x):
        if self.pick(False, True):
            return self.add(lb.InstanceNorm, x, epsilon=0.1)
        return self.add(lb.GroupNorm, x, self.pick(1, x.dims[0]), epsilon=0.1)

    def upsampling(self, x):
        return self.add(lb.Upsample, x, self.pick(2, 1.5), self.pick("nearest", "linear"))

    def entrywise(self, x):
        kinds = (lb.Tanh, lb.Elu, lb.Dropout, lb.EntrywiseScaleBias, lb.ChannelwiseScaleBias, lb.Softmax)
        return self.add(self.pick(*kinds), x)

    def residual(self, x):
        branch = self.add(lb.Convolution, x, x.dims[0], 3, padding=1)
        return self.add(self.pick(lb.Sum, lb.Multiply), x, self.add(lb.Tanh, branch))

    def splice(self, x):
        axis = self.pick(*range(self.rank + 1))
        start, stop = sorted(self.rng.choice(x.dims[axis] + 1, 2, replace=False))
        return self.add(lb.Concatenation, self.add(lb.Slice, x, axis, start, stop), x, axis=axis)

    def branches(self, x):
        """Two convolutions with a batch norm each, on halves of the ranks."""
        arms = []
        for tag in (1, 2):
            half = self.size // 2 if self.size % 2 == 0 else 1
            strategy = self.strategy(["sample", "width", "filter"], half, sub_branch_tag=tag)
            arm = lb.Convolution(x, 2, 3, padding=1, parallel_strategy=strategy)
            arms.append(lb.Tanh(lb.BatchNormalization(arm, epsilon=0.1)))
        join = lb.ParallelStrategy(collective_join=self.pick(False, True))
        return self.pick(lb.Sum, lb.Concatenation)(*arms, parallel_strategy=join)

    def loss(self, x):
        kind = self.pick("positions", "squares", "probabilities", "classifier")
        if kind == "classifier":
            strategy = self.pick(None, lb.ParallelStrategy(replications=1))
            x = self.add(lb.FullyConnected, x, 5, parallel_strategy=strategy)
        if kind in ("positions", "classifier"):
            return self.add(lb.SoftmaxCrossEntropy, x, self.input("label", x.dims[1:], classes=x.dims[0]))
        truth = self.input("truth", x.dims)
        if kind == "squares":
            return self.add(lb.MeanSquaredError, x, truth)
        return self.add(lb.CrossEntropy, self.add(lb.Sigmoid, x), truth)

    def network(self):
        sizes = {1: range(3, 40), 2: range(3, 14), 3: range(3, 8)}[self.rank]
        x = self.input("x", (self.pick(1, 2, 3, 4), *self.each(*sizes)))
        blocks = [self.convolution] * 3 + [self.deconvolution, self.pooling] * 2
        blocks += [self.normalization, self.entrywise, self.residual, self.splice, self.branches]
        blocks += [self.group_norm, self.upsampling]
        for _ in range(5):
            try:
                y = self.pick(*blocks)(x)
            except ValueError:  # the window does not fit
                continue
            x = y if np.prod(y.dims) < 5000 else x
        return x, [self.loss(x), lb.L2WeightRegularization(0.01)]


def results(comm, seed, size, backend="reference", dtype="float64", kind=Builder):
    """All that can be computed from one case, by name. Without ``comm``, serially."""
    builder = kind(seed, size)
    output, loss = builder.network()
    split = {"comm": comm, "parallel_strategy": builder.default} if comm else {}
    model = lb.Model(output, loss, backend=backend, dtype=dtype, seed=seed, **split)
    rng = np.random.default_rng(seed)
    for key, weight in model.gather_weights().items():  # so that no bias is 0 and no scale is 1
        model.weights[key] = weight + rng.uniform(0, 0.2, weight.shape)

    run = model.forward(builder.inputs)
    gradients = run.backward()
    (name,) = run.outputs
    seeded = run.backward({name: rng.normal(size=run.outputs[name].shape)})
    optimizer = lb.SGD(learn_rate=0.01, momentum=0.9, clip_norm=2.0)
    groups = {
        "output": run.outputs,
        "loss": {"forward": run.loss, **{step: model.train_step(builder.inputs, optimizer) for step in "12"}},
        "gradient": gradients.weights | gradients.inputs,
        "seeded gradient": seeded.weights | seeded.inputs,
        "running": gradients.running,
        "trained": model.gather_weights(),
        "prediction": model.predict(builder.inputs),
    }
    return {f"{group} {key}": value for group, values in groups.items() for key, value in values.items()}


def assert_same(got, expected, tolerance=1e-10):
    assert got.keys() == expected.keys()
    for key, value in expected.items():
        assert np.isfinite(value).all(), key
        scale = max(np.abs(value).max(), 1)
        np.testing.assert_allclose(got[key], value, rtol=0, atol=tolerance * scale, err_msg=key, strict=True)
