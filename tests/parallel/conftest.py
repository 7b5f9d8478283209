import os

import pytest

from lbref.parallel.cluster.launch import find_mpiexec


@pytest.fixture(scope="session")
def mpiexec():
    """The launcher's command. Users may lack MPI; CI may not."""
    try:
        return find_mpiexec()
    except RuntimeError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
