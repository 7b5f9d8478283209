import importlib
import os

import numpy as np
import pytest


def optional(module):
    """Import an optional dependency. Users may lack it; CI may not."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


@pytest.fixture(scope="session")
def torch():
    return optional("torch")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
