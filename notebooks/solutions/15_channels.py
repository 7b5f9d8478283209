import numpy as np


def stationary_y_backward(comm, x, w, dy):
    return comm.reduce_scatter(np.split(dy @ w, comm.size, axis=1)), dy.T @ x


def paired_layers(comm, x, w1, w2):
    return comm.allreduce(np.maximum(x @ w1.T, 0) @ w2.T)


def stationary_x_with_bias(comm, x, w, bias):
    # Added before the sum, the bias would be counted once for each rank.
    y = comm.reduce_scatter(np.split(x @ w.T, comm.size, axis=1))
    return y + np.split(bias, comm.size)[comm.rank]
