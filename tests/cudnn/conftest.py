"""These tests need NVIDIA's wheels but no GPU. `.ci/cudnn` installs the wheels; without them, most skip."""

import gc
import importlib
import importlib.util
import shutil
from pathlib import Path

import pytest

from lbref.backend import get_backend
from lbref_cudnn import libraries


@pytest.fixture(scope="session")
def stand_in():
    cudnn, cublas = (Path(libraries.locate(name)) for name in ("libcudnn.so.9", "libcublas.so.13"))
    wheels = cudnn.is_absolute() and (cublas.parent.parent / "include/crt").exists()
    if not (wheels and shutil.which("g++") and all(map(importlib.util.find_spec, ("cupy", "torch")))):
        pytest.skip("needs g++, PyTorch and the wheels that .ci/cudnn installs")
    return importlib.import_module("tests.cudnn.stand_in")


@pytest.fixture
def device(stand_in, monkeypatch):
    """Puts the stand-in in the GPU's place, and gives its state."""
    stand_in.install(monkeypatch.setitem)
    yield stand_in.state
    gc.collect(1)
    assert not stand_in.state.misuses, stand_in.state.misuses[0]


@pytest.fixture
def backend(device):
    return get_backend("cudnn")
