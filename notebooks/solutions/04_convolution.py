import numpy as np


def im2col(x, k, stride, dilation):
    outputs = (x.shape[1] - dilation * (k - 1) - 1) // stride + 1
    taps = [x[:, u * dilation :: stride][:, :outputs] for u in range(k)]
    return np.stack(taps, axis=1).reshape(-1, outputs)


def receptive_field(layers):
    field = 1
    for k, stride, dilation in reversed(layers):
        field = (field - 1) * stride + dilation * (k - 1) + 1
    return field


def input_gradient(dy, kernel, stride, length):
    dx = np.zeros(length)
    positions = stride * np.arange(len(dy))[:, None] + np.arange(len(kernel))
    np.add.at(dx, positions, np.outer(dy, kernel))  # += writes a repeated index once, and windows overlap
    return dx
