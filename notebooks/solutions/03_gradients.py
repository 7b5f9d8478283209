import numpy as np


def numerical_gradient(f, x):
    h, gradient = 1e-5, np.zeros(x.shape)  # about the cube root of float64's epsilon
    for index in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[index] = h
        gradient[index] = (f(x + nudge) - f(x - nudge)) / (2 * h)
    return gradient


def channelwise_backward(dy, x, scale):
    shared = (0, 2, 3)  # samples, rows and columns all use the same weights
    return scale[:, None, None] * dy, (x * dy).sum(axis=shared), dy.sum(axis=shared)


def centring_backward(dy, x, scale):
    # Every sample moves the mean, and through it every output. The bug took the mean for a constant.
    centred = x - x.mean(axis=0)
    return scale * (dy - dy.mean(axis=0)), (centred * dy).sum(axis=0)
