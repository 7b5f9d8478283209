import numpy as np


def lstm_step(z, cell):
    input, forget, _, output = np.hsplit(1 / (1 + np.exp(-z)), 4)
    cell = forget * cell + input * np.tanh(np.hsplit(z, 4)[2])
    return output * np.tanh(cell), cell


def leaky_backward(dh, u, c):
    before = np.zeros_like(c)  # the state that each step starts from
    for t in range(1, len(c)):
        before[t] = u[t - 1] * before[t - 1] + (1 - u[t - 1]) * c[t - 1]
    total = dh.copy()
    for t in reversed(range(len(c) - 1)):
        total[t] += u[t + 1] * total[t + 1]
    return total * (before - c), total * (1 - u)


def rnn_backward(dh, h, W):
    da, dW, carried = np.zeros_like(h), np.zeros_like(W), 0
    for t in reversed(range(len(h))):
        da[t] = (dh[t] + carried) * (1 - h[t] ** 2)
        if t > 0:  # the first step starts from zeros, but Python's h[-1] is the last state
            dW += np.outer(da[t], h[t - 1])
        carried = W.T @ da[t]
    return da, dW
