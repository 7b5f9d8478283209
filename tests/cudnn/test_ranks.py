"""Two processes on one GPU: device arrays cross MPI through the host, between captured graphs."""

import os
import subprocess
import sys
from pathlib import Path

import lbref as lb
import lbref_cudnn.gpu
from lbref.ranks.cluster.launch import LOCAL_MPI, NO_MPI_NETWORK
from tests.parallel.conftest import mpiexec  # noqa: F401

SCRIPT = """
import sys, warnings
import lbref as lb
from tests.parallel.sweep import assert_same, results
from tests.parallel.sweep_sequences import SequenceBuilder

warnings.filterwarnings("error", "cudnn")
comm = lb.world()
assert "cupy" not in sys.modules  # ranks that compute on the CPU leave the GPUs alone
if not {real}:
    from tests.cudnn import stand_in
    stand_in.install()
for seed in range(8 if {real} else 3):
    assert_same(results(comm, seed, 2, "cudnn"), results(None, seed, 2))
for seed in (6, 8):  # ZeRO-3, and a tensor split
    case = "float64", SequenceBuilder
    assert_same(results(comm, seed, 2, "cudnn", *case), results(None, seed, 2, "reference", *case))
assert {real} or not stand_in.state.misuses, stand_in.state.misuses[0]
"""


def test_every_strategy_gives_the_serial_result(gpu, mpiexec):  # noqa: F811
    command = [*mpiexec, "-n", "2", sys.executable, "-c", SCRIPT.format(real=gpu)]
    variables = LOCAL_MPI | NO_MPI_NETWORK | dict(os.environ)
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_ranks_of_a_node_take_its_gpus_in_turn_unless_they_have_chosen(device, monkeypatch):
    for rank, current, expected in (0, 0, 0), (1, 0, 1), (6, 0, 2), (1, 3, 3):
        lbref_cudnn.gpu._take_turn.cache_clear()
        monkeypatch.setattr(lbref_cudnn.gpu, "rank_on_node", lambda rank=rank: rank)
        device.gpu = current
        assert lb.get_backend("cudnn").gpu.index == expected
