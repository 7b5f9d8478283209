import numpy as np


def finish_time(durations, launch):
    free = 0.0
    for i, duration in enumerate(durations, 1):
        free = max(free, i * launch) + duration
    return free


def implicit_gemm(x, kernel):
    k = kernel.shape[-1]
    m = x.shape[-1] - k + 1
    y = np.zeros((len(kernel), m, m))
    for u, v in np.ndindex(k, k):
        y += np.tensordot(kernel[:, :, u, v], x[:, u : u + m, v : v + m], 1)
    return y


def captured_descent(weights, record):
    buffer = np.zeros_like(weights)
    replay = record(np.subtract, weights, buffer, weights)

    def step(gradient):
        buffer[...] = gradient  # the recording reads this memory, whatever the name refers to later
        replay()

    return step
