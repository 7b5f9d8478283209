import numpy as np


def tree_reduce(comm, x):
    for level in reversed(range((comm.size - 1).bit_length())):
        distance = 2**level
        if comm.rank >= distance:
            return comm.send(x, comm.rank - distance)
        if comm.rank + distance < comm.size:
            x = x + comm.recv(comm.rank + distance)
    return x


def doubling_allreduce(comm, x):
    distance = 1
    while distance < comm.size:
        x = x + comm.sendrecv(x, comm.rank ^ distance)
        distance *= 2
    return x


def allgather_backward(comm, dy):
    # Every rank used a copy of this rank's x, so every rank has a term of its gradient.
    return comm.reduce_scatter(np.split(dy, comm.size))
