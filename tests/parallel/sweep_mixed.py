"""Random networks of all kinds of layer, under every kind of strategy at once."""

import numpy as np

import lbref as lb
from tests.parallel.sweep import Builder
from tests.parallel.sweep_sequences import SequenceBuilder


class AnyLayers:
    """Blocks that keep their input's dims, so that they can follow any other."""

    def axis(self, x):
        return int(self.rng.integers(len(x.dims)))

    def formula(self, x):
        gate = self.add(self.pick(lb.Silu, lb.Sin, lb.Softplus, lb.Mish, lb.StopGradient), x)
        shift = self.add(lb.WeightsLayer, tuple(self.pick(1, n) for n in x.dims))
        return self.pick(x * gate - shift, self.add(lb.Select, x > shift, x / (1 + gate**2), shift))

    def noise(self, x):
        dims = tuple(self.pick(1, n, n) for n in x.dims)
        return x + x * self.add(self.pick(lb.Gaussian, lb.Uniform, lb.Bernoulli), dims=dims)

    def norm(self, x):
        return self.add(self.pick(lb.LayerNorm, lb.RMSNorm), x, self.pick(-1, self.axis(x)), epsilon=0.1)

    def reduction(self, x):
        axis = self.axis(x)
        total = self.add(lb.Reduction, x, self.pick("sum", "mean", "max"), (axis,), keepdims=True)
        return x - 0.3 * self.pick(total, self.add(lb.CumulativeSum, x, axis, reverse=self.pick(False, True)))

    def lookup(self, x):
        size = x.dims[axis := self.axis(x)]
        indices = self.input(f"indices{len(self.inputs)}", (size,), classes=size)
        kind = self.pick(lb.Take, lb.Gather, lb.Scatter)
        if kind is lb.Take:
            return self.add(kind, x, self.rng.integers(size, size=size), axis)
        return self.add(kind, x, indices, *[size] * (kind is lb.Scatter), axis)

    def shift(self, x):
        padded = self.add(lb.Pad, x, [(0, 2)], self.pick("constant", "edge", "wrap"))
        return self.pick(padded[..., 2:], padded[..., :-2][..., ::-1])

    def view(self, x):
        axes = self.rng.permutation(len(x.dims))
        turned = self.add(lb.Transpose, x, axes.tolist())
        return self.add(lb.Reshape, self.add(lb.Tanh, turned), x.dims)

    def product(self, x):
        return x + 0.1 * self.add(lb.MatMul, x, self.add(lb.WeightsLayer, (x.dims[-1],) * 2))

    def place(self, x):
        return x + 0.1 * self.add(
            lb.Cast, self.add(self.pick(lb.MiniBatchIndex, lb.MiniBatchSize)), "float32"
        )

    def entrywise(self, x):
        blocks = [self.formula, self.noise, self.norm, self.reduction, self.lookup, self.shift, self.view]
        return self.pick(*blocks, self.product, self.place)(super().entrywise(x))

    def residual(self, x):
        return self.entrywise(super().residual(self.entrywise(x)))

    def perceptron(self, x):
        return self.entrywise(super().perceptron(self.entrywise(x)))

    branches = residual  # a pipeline's stages are the only sub-grids that it allows


class Images(AnyLayers, Builder):
    pass


class Sequences(AnyLayers, SequenceBuilder):
    pass


class Case:
    """A network, a batch and a mix of strategies for ``size`` ranks, all determined by ``seed``."""

    def __init__(self, seed, size):
        rng = np.random.default_rng([seed, size, 1])
        stages = int(rng.choice([n for n in (1, 2, 3, 4) if size % n == 0]))
        builder = (Images, Sequences)[rng.integers(2)](seed, size // stages)
        self.seed, (self.output, self.loss) = seed, builder.network()
        self.layers = lb.layers.ancestry(self.loss[:1])
        self.batch = {x.name: builder.inputs[x.name] for x in self.layers if isinstance(x, lb.Input)}
        schedule = str(rng.choice(["gpipe", "1f1b", "interleaved"]))
        self.strategy = vars(builder.default) | {"pipeline_groups": stages, "pipeline_schedule": schedule}
        self.options = {"micro_batches": int(rng.integers(1, 5)), "micro_batch_statistics": True}
        self.recompute = bool(rng.integers(2))

    def keywords(self, comm, backend="reference"):
        """The serial model takes its batch whole, unless a batch norm would make that another result."""
        has_batch_norm = any(isinstance(x, lb.BatchNormalization) for x in self.layers)
        options = self.options if comm or has_batch_norm else {}
        split = {"comm": comm, "parallel_strategy": self.strategy, "recompute": self.recompute}
        return {"backend": backend, **options, **(split if comm else {})}

    def model(self, comm, backend="reference", dtype="float64"):
        model = lb.Model(self.output, self.loss, dtype=dtype, seed=self.seed, **self.keywords(comm, backend))
        rng = np.random.default_rng(self.seed)
        for key, weight in model.gather_weights().items():  # so that no bias is 0 and no scale is 1
            model.weights[key] = weight + rng.uniform(0, 0.2, weight.shape)
        return model


def trained(comm, seed, size, *settings):
    """What two clipped steps leave behind, by name. Without ``comm``, serially."""
    case = Case(seed, size)
    model, optimizer = case.model(comm, *settings), lb.SGD(0.05, momentum=0.9, clip_norm=0.5)
    found = {f"loss {step}": model.train_step(case.batch, optimizer) for step in range(2)}
    found |= {"evaluated": model.evaluate(case.batch)["loss"], "studied": model.forward(case.batch).loss}
    return found | model.gather_weights() | optimizer.state(model) | model.predict(case.batch)
