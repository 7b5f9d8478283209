"""A model that does not fit one process is trained by four, each under the same limit."""

import gc
import sys

import numpy as np
import psutil
import pytest

import lbref as lb

#: With Adam, the 25 million weights below need 400 MB.
ALLOWED = 250 << 20


def losses(**keywords):
    gpt = lb.zoo.gpt(width=512, depth=8, length=16)
    model, optimizer = gpt.model(**keywords), lb.Adam(1e-4)
    return [model.train_step(gpt.random_batch(4, seed, steps=16), optimizer) for seed in range(3)]


def under_the_limit(comm):
    import resource

    warm_up = lb.zoo.gpt(width=32, depth=1, length=16)  # so that the libraries are loaded
    warm_up.model(comm=comm).train_step(warm_up.random_batch(4), lb.Adam())
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + ALLOWED, -1))
    if comm.rank == 0:
        with pytest.raises(MemoryError):
            losses()
    found = []
    for strategy in ({"zero_stage": 3}, {"pipeline_groups": 4}, {"tensor_groups": 4}):
        gc.collect()
        found.append(losses(comm=comm, parallel_strategy=strategy, micro_batches=2))
    return found


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts all memory towards RLIMIT_DATA")
def test_four_ranks_train_what_one_cannot(mpiexec):
    expected = losses()
    with lb.Cluster(4) as cluster:
        found = cluster.run(under_the_limit)
    np.testing.assert_allclose(found, np.broadcast_to(expected, (4, 3, 3)), rtol=1e-5)
