import itertools

import numpy as np


def one_f_one_b(stage, stages, micro_batches):
    warm_up = min(stages - stage - 1, micro_batches)
    order = [("forward", i) for i in range(warm_up)]
    for i in range(micro_batches):
        if i + warm_up < micro_batches:
            order.append(("forward", i + warm_up))
        order.append(("backward", i))
    return order


def slowest_stage(seconds, stages):
    ways = itertools.combinations(range(1, len(seconds)), stages - 1)
    return min(max(run.sum() for run in np.split(seconds, cuts)) for cuts in ways)


def gpipe_stage(comm, w, xs):
    first, last, kept, dw = comm.rank == 0, comm.rank == comm.size - 1, [], 0
    for x in xs:
        x = x if first else comm.recv(comm.rank - 1)
        kept.append((x, y := np.tanh(x @ w)))
        if not last:
            comm.send(y, comm.rank + 1)
    for x, y in kept:  # in the same order on every stage, or an error signal meets the wrong activations
        dz = (y if last else comm.recv(comm.rank + 1)) * (1 - y**2)
        if not first:
            comm.send(dz @ w.T, comm.rank - 1)
        dw = dw + x.T @ dz
    return dw
