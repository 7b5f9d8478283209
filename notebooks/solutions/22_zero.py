import numpy as np


def mixed_precision_bytes(count, ranks, stage):
    weights, gradients, state = (
        nbytes / ranks if stage >= first else nbytes for nbytes, first in ((2, 3), (2, 2), (12, 1))
    )
    return count * (weights + gradients + state)


def sharded_backward(comm, dy, x, shard):
    w = np.concatenate(comm.allgather(shard)).reshape(x.shape[1], dy.shape[1])
    return dy @ w.T, comm.reduce_scatter((x.T @ dy).ravel())


def clip_shards(comm, shard, copied, limit):
    # Inside the allreduce, the copies' squares would count once for every rank.
    length = np.sqrt(comm.allreduce((shard**2).sum()) + (copied**2).sum())
    scale = min(1, limit / length)
    return scale * shard, scale * copied
