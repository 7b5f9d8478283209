import numpy as np


def with_corners(comm, block, columns):
    padded = np.pad(block, 1)
    row, column = divmod(comm.rank, columns)
    if row > 0:
        padded[0, 1:-1] = comm.sendrecv(block[0], comm.rank - columns)
    if row < comm.size // columns - 1:
        padded[-1, 1:-1] = comm.sendrecv(block[-1], comm.rank + columns)
    # These columns include the rows that have just arrived, so the corners take two hops.
    if column > 0:
        padded[:, 0] = comm.sendrecv(padded[:, 1], comm.rank - 1)
    if column < columns - 1:
        padded[:, -1] = comm.sendrecv(padded[:, -2], comm.rank + 1)
    return padded


def read_slab(path, rank, size):
    return np.array(np.array_split(np.load(path, mmap_mode="r"), size)[rank])


def overlap_score(comm, guess, truth):
    # Counts add up over the ranks, and ratios do not.
    both, either = comm.allreduce(np.array([(guess & truth).sum(), (guess | truth).sum()]))
    return both / either
