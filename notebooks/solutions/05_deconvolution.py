import numpy as np


def deconvolve(x, kernel, stride, padding):
    y = np.zeros((len(x) - 1) * stride + len(kernel))
    for i, value in enumerate(x):
        y[i * stride : i * stride + len(kernel)] += value * kernel
    return y[padding : len(y) - padding]


def edge_padding_adjoint(y, width):
    x = y[width:-width].copy()
    x[0] += y[:width].sum()
    x[-1] += y[-width:].sum()
    return x


def deconvolve_by_zeros(x, kernel, stride):
    spread = np.zeros((len(x) - 1) * stride + 1)
    spread[::stride] = x
    padded = np.pad(spread, len(kernel) - 1)
    # A window that slides to the right meets an input with its last tap first, so the kernel is mirrored.
    return np.lib.stride_tricks.sliding_window_view(padded, len(kernel)) @ kernel[::-1]
