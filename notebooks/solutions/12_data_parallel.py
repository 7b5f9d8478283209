import numpy as np


def least_squares_gradient(comm, x, y, w):
    # A mean of the ranks' means would give more weight to the samples of a short shard.
    return comm.allreduce(x.T @ (x @ w - y)) / comm.allreduce(len(x))


def bucketed_allreduce(comm, gradients):
    total = comm.allreduce(np.concatenate([gradient.ravel() for gradient in gradients]))
    pieces = np.split(total, np.cumsum([gradient.size for gradient in gradients])[:-1])
    return [piece.reshape(gradient.shape) for piece, gradient in zip(pieces, gradients)]


def sharded_momentum(comm, w, term, velocity):
    velocity = 0.9 * velocity + comm.reduce_scatter(term)
    mine = np.array_split(w, comm.size)[comm.rank] - 0.1 * velocity
    return np.concatenate(comm.allgather(mine)), velocity
