"""Scripts under mpiexec, and GPUs as far as a stand-in for CuPy can show."""

import os
import subprocess
import sys
import textwrap

import pytest

from lbref.ranks.cluster.launch import LOCAL_MPI

FAKE_CUPY = '''
"""Arrays that refuse to be read as host memory, and a record of the calls made."""
from types import SimpleNamespace as Space
import numpy as np

calls = []

class ndarray:
    def __init__(self, host): self._host = host
    @property
    def __cuda_array_interface__(self): return self._host.__array_interface__
    def __getattr__(self, name):
        if name in ("shape", "dtype", "size", "nbytes", "flags"): return getattr(self._host, name)
        raise AttributeError(name)
    def __getitem__(self, index): return ndarray(self._host[index])
    def reshape(self, shape): return ndarray(self._host.reshape(shape))
    def view(self, dtype): return ndarray(self._host.view(dtype))
    def get(self): calls.append("get"); return self._host.copy()
    def set(self, host): calls.append("set"); self._host[...] = host

def empty_like(a): return ndarray(np.empty_like(a._host))
def add(a, b, out): np.add(a._host, b._host, out=out._host)

cuda = Space(get_current_stream=lambda: Space(synchronize=lambda: calls.append("sync")))
'''


@pytest.fixture
def launch(mpiexec, tmp_path):
    def launch(body, **variables):
        script = tmp_path / "script.py"
        script.write_text(
            "import sys\nfrom lbref.parallel import world\ncomm = world()\n" + textwrap.dedent(body)
        )
        environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
        command = [mpiexec[0].removesuffix(".gforker"), "-n", "3", sys.executable, script]
        return subprocess.run(
            command, env=LOCAL_MPI | environment | variables, capture_output=True, text=True, timeout=60
        )

    return launch


@pytest.mark.parametrize(
    ("action", "expected"),
    [("1 / 0", "ZeroDivisionError"), ("sys.exit()", "waits for rank 1 in allreduce")],
)
def test_one_ranks_mistake_ends_the_job(launch, action, expected):
    done = launch(f"if comm.rank == 1: {action}\ncomm.allreduce(1)")
    assert done.returncode and expected in done.stderr


@pytest.mark.parametrize(("aware", "calls"), [("0", ["get", "set", "sync"]), ("1", ["sync"])])
def test_ranks_share_cores_and_exchange_device_arrays(launch, tmp_path, aware, calls):
    (tmp_path / "cupy.py").write_text(FAKE_CUPY)
    body = f"""
        import os, cupy, numpy, threadpoolctl
        from lbref.ranks.comm.process import rank_on_node
        share = max(1, len(os.sched_getaffinity(0)) // 3)
        assert {{pool["num_threads"] for pool in threadpoolctl.threadpool_info()}} == {{share}}
        host = numpy.arange(7.0) * comm.rank
        for algorithm in "native", "direct":
            comm.using(algorithm).plan_allreduce(cupy.ndarray(host)).start().wait()
        assert (host == 9 * numpy.arange(7)).all()
        assert rank_on_node() == comm.rank and sorted(set(cupy.calls)) == {calls}
    """
    done = launch(body, LBREF_CUDA_AWARE_MPI=aware)
    assert done.returncode == 0, done.stderr


def test_a_world_smaller_than_its_launch_is_an_error(mpiexec):
    command, srun = [sys.executable, "-c", "import lbref; lbref.world()"], {"SLURM_STEP_NUM_TASKS": "4"}
    done = subprocess.run(command, env=os.environ | srun, capture_output=True, text=True, timeout=60)
    assert done.returncode and "4 ranks were launched, but this one is in a world of 1" in done.stderr
