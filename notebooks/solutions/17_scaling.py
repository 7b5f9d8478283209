import numpy as np


def serial_fraction(alone, together, ranks):
    return (together / alone - 1 / ranks) / (1 - 1 / ranks)


def most_ranks(work, nbytes, alpha, beta, efficiency):
    def seconds(ranks):
        return work / ranks + 2 * (ranks - 1) * (alpha + beta * nbytes / ranks)

    ranks = 1
    while work / ((ranks + 1) * seconds(ranks + 1)) >= efficiency:
        ranks += 1
    return ranks


def typical_step(comm, seconds):
    # Every step waits for its slowest rank, and that need not be the same rank each time.
    return np.median(comm.allreduce(seconds, op="max"))
