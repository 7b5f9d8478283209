import numpy as np


def accumulate(mean_gradient, x, most):
    parts = [x[start : start + most] for start in range(0, len(x), most)]
    return sum(len(part) / len(x) * mean_gradient(part) for part in parts)


def peak_with_cuts(sizes, cuts):
    earlier, peak = 0, 0
    for start, stop in zip([0, *cuts], [*cuts, len(sizes)]):
        peak = max(peak, earlier + sum(sizes[start:stop]))
        earlier += sizes[start]
    return peak


def recomputed_dropout(x, dy, seed):
    def layer():
        mask = 2.0 * (np.random.default_rng(seed).random(x.shape) < 0.5)  # the same draw each time
        return np.tanh(mask * x), mask

    y, _ = layer()
    again, mask = layer()
    return y, dy * (1 - again**2) * mask
