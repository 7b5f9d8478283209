"""Random transformers under random mixes of ZeRO, tensor, sequence, sample and channel splits."""

import lbref as lb
from tests.parallel.sweep import Builder


class SequenceBuilder(Builder):
    axes = ("sample", "channel", "width", *("tensor", "sequence") * 3)

    def __init__(self, seed, size):
        super().__init__(seed, size)
        self.mixed, self.default = seed % 3 == 0, self.strategy(self.axes, size)
        self.length, self.heads, self.classes = (
            self.pick(1, 3, 4, 7, 8),
            self.pick(1, 2, 3),
            self.pick(2, 7, 8),
        )
        self.width, self.lengths = self.heads * self.pick(2, 4) + 2 * self.heads * (self.heads == 1), None

    def dense(self, x, width, **more):
        return self.add(lb.ChannelwiseFullyConnected, x, width, self.pick(True, True, False), **more)

    def attention(self, x):
        settings = {
            "causal": self.pick(False, True),
            "rotary": self.pick(False, True),
            "dropout": self.pick(0, 0.3),
        }
        y = self.add(lb.LayerNorm, x, epsilon=0.1)
        memory = self.pick(None, None, x)
        return self.add(
            lb.Sum,
            x,
            self.add(lb.MultiHeadAttention, y, self.heads, memory, lengths=self.lengths, **settings),
        )

    def perceptron(self, x):
        inner = self.pick(1, 5, 8)
        y = self.add(self.pick(lb.Gelu, lb.Dropout, lb.Softmax), self.dense(x, inner))
        y = self.pick(y, self.add(lb.Multiply, y, self.dense(x, inner)))
        return self.add(lb.Sum, x, self.dense(y, self.width))

    def recurrence(self, x):
        return self.add(lb.GRU, x, self.width)

    def network(self):
        if self.pick(False, False, True):
            self.lengths = self.input("lengths", (), classes=self.length + 1)
        text = self.input("x", (self.length,), classes=self.classes)
        x = table = self.add(lb.Embedding, text, self.classes, self.width, self.pick(None, self.classes - 1))
        x = self.add(lb.Sum, x, self.add(lb.WeightsLayer, x.dims))
        for _ in range(3):
            x = self.pick(*[self.attention, self.perceptron] * 3, self.recurrence, self.entrywise)(x)
        scores = self.dense(x, self.classes, weights=self.pick({}, {"matrix": table.weights["embeddings"]}))
        settings = {
            "ignore_index": self.pick(None, 1),
            "label_smoothing": self.pick(0, 0.2),
            "reduction": self.pick("mean", "mean", "sum"),
        }
        labels = self.input("label", (self.length,), classes=self.classes)
        loss = self.add(lb.SoftmaxCrossEntropy, scores, labels, -1, self.lengths, **settings)
        return scores, [loss, lb.L2WeightRegularization(0.01)]
