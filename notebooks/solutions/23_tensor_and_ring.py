import numpy as np


def split_mlp_backward(comm, dy, x, a, b):
    h = np.tanh(x @ a)
    dz = dy @ b.T * (1 - h**2)
    return comm.allreduce(dz @ a.T), x.T @ dz, h.T @ dy


def window_attention(comm, q, k, v, reach):
    pairs = np.stack([k, v])
    if comm.rank < comm.size - 1:
        comm.send(pairs[:, -reach:], comm.rank + 1)
    if comm.rank > 0:
        k, v = np.concatenate([comm.recv(comm.rank - 1), pairs], axis=1)
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    scores = np.where((distance >= 0) & (distance <= reach), q @ k.T / np.sqrt(q.shape[1]), -np.inf)
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True) @ v


def causal_ring(comm, q, k, v):
    total, weighted, offsets = 0, 0, np.arange(len(q))
    for turn in range(comm.size):
        if turn:
            k, v = comm.sendrecv(np.stack([k, v]), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size)
        owner = (comm.rank - turn) % comm.size  # on two ranks, the rank before is also the rank after
        visible = owner * len(q) + offsets <= comm.rank * len(q) + offsets[:, None]
        powers = visible * np.exp(q @ k.T / np.sqrt(q.shape[1]))
        total, weighted = total + powers.sum(axis=1, keepdims=True), weighted + powers @ v
    return weighted / total
