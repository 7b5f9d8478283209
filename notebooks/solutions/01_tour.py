import numpy as np

import lbref as lb


def perceptron(x, hidden, classes):
    return lb.FullyConnected(lb.Relu(lb.FullyConnected(x, hidden)), classes)


def cross_entropy(scores, labels):
    shifted = scores - scores.max(axis=1, keepdims=True)  # now the largest exponential is 1
    return np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(labels)), labels]


def descend(w, gradients, learn_rate, momentum):
    # The bug moved w before the velocity had seen the gradient, so every gradient came one step late.
    velocity = np.zeros_like(w)
    for gradient in gradients:
        velocity = momentum * velocity + gradient
        w = w - learn_rate * velocity
    return w
