import copy

import pytest

from lbref.backend import Reference


@pytest.fixture
def own_twins(monkeypatch):
    """What a test registers on the reference backend ends with the test."""
    monkeypatch.setattr(Reference, "twins", copy.deepcopy(Reference.twins))
