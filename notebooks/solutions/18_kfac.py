import numpy as np


def damped_solve(G, A, gradient, damping):
    (g, U), (a, V) = np.linalg.eigh(G), np.linalg.eigh(A)
    return U @ (U.T @ gradient @ V / (np.outer(g, a) + damping)) @ V.T


def convolution_factor(x, k):
    windows = np.lib.stride_tricks.sliding_window_view(x, k, axis=2)
    a = windows.swapaxes(1, 2).reshape(-1, x.shape[1] * k)
    return a.T @ a / len(a)


def shared_factor(shards):
    # A mean of means gives too much weight to the samples of a rank that has few.
    return sum(a.T @ a for a in shards) / sum(len(a) for a in shards)
