"""Distributed models on the stand-in: device arrays cross MPI through the host, between captured graphs."""

import pytest

import lbref as lb
from tests.parallel.conftest import mpiexec  # noqa: F401
from tests.parallel.sweep import assert_same, results


def on_the_stand_in(comm, seed):
    from tests.cudnn import stand_in

    with pytest.MonkeyPatch.context() as patch:
        stand_in.install(patch.setitem)
        found = results(comm, seed, comm.size, "cudnn")
    assert not stand_in.state.misuses, stand_in.state.misuses[0]
    return found


def test_every_strategy_gives_the_serial_result(stand_in, mpiexec):  # noqa: F811
    with lb.Cluster(2) as cluster:
        for seed in range(3):
            for got in cluster.run(on_the_stand_in, seed):
                assert_same(got, results(None, seed, 2))
