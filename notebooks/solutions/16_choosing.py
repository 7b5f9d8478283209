import numpy as np

import lbref as lb


def rows_from_samples(comm, x):
    return np.concatenate(comm.alltoall(np.split(x, comm.size, axis=1)))


def hybrid_gradient(comm, x, dy, filter_groups):
    # A row of the grid has the same samples. It is a column that has the same shard.
    same_shard = range(comm.rank % filter_groups, comm.size, filter_groups)
    return comm.group(same_shard).allreduce(dy.T @ x)


def cheapest_chain(seconds, shuffle):
    best = seconds[0]
    for layer in seconds[1:]:
        best = (best[:, None] + shuffle).min(axis=0) + layer
    return best.min()


def frugal_strategy(samples, channels, side):
    if 9 * channels**2 > samples * channels * side**2:
        return lb.ParallelStrategy(filter_groups=4)
    return lb.ParallelStrategy() if samples >= 4 else lb.ParallelStrategy(height_groups=4)
