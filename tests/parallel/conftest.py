import functools
import os
import signal

import pytest

from lbref.parallel import Cluster, simulate
from lbref.ranks.cluster.launch import find_mpiexec


@pytest.fixture(scope="session")
def mpiexec():
    """The launcher's command. Users may lack MPI; CI may not."""
    try:
        return find_mpiexec()
    except RuntimeError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module", params=["threads", "mpi"])
def run(request):
    """Runs a function on three ranks."""
    if request.param == "threads":
        yield functools.partial(simulate, 3, timeout=60)
    else:
        request.getfixturevalue("mpiexec")
        with Cluster(3) as cluster:
            yield functools.partial(cluster.run, timeout=60)


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell starts background jobs with SIGINT ignored, and some of these tests press Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
