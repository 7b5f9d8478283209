"""Every backend on every case. Listing a case in lbref/verify/cases is all it takes to be run here."""

import os

import pytest

from lbref import ops
from lbref.backend import BackendUnavailable, get_backend
from lbref.verify import records, verify


@pytest.mark.parametrize("record", sorted(records()))
@pytest.mark.parametrize("backend", ["reference", "onednn", "cudnn"])
def test_backend_agrees_with_the_float64_reference(backend, record):
    try:
        get_backend(backend)
    except BackendUnavailable as reason:
        if os.environ.get("CI") and backend != "cudnn":
            raise
        pytest.skip(str(reason))
    # Only cuDNN has float64 kernels of its own.
    table = verify(backend, only=record, dtypes=["float32", "float64"] if backend == "cudnn" else ["float32"])
    assert not table.failures, table
    if not table.passed:
        pytest.skip(f"{backend} has no twin of this op or fusion")


def test_every_op_has_a_record():
    def concrete(kind):
        return isinstance(kind, type) and issubclass(kind, ops.Op) and hasattr(kind, "forward")

    names = {name for name, kind in vars(ops).items() if concrete(kind)} - {"Chain", "Recurrent"}
    assert len(names) > 40
    assert not names - {name for name, record in records().items() if record.cases}


def test_case_names_are_unique():
    ids = [case.id for record in records().values() for case in record.cases]
    assert sorted(ids) == sorted(set(ids))
