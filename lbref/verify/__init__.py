"""Proof that gradients are right, and that fast kernels agree with the reference.

To test a backend's twin of one op, on every case in ``lbref/verify/cases``::

    from lbref.verify import verify
    print(verify("onednn", only="Convolution", dtypes=["float32"]))

``only`` takes a record ("GRU", "Sum+Relu"), one case ("GRU/lengths"), a wildcard ("Convolution*") or a list.
Further keywords are the backend's options. The same runs as a test::

    pytest tests/verify/test_conformance.py -k "onednn and Convolution"

For inputs of your own, ``compare(op, x, kernel, backend="onednn")``. A kernel with other arithmetic sets
``error_bound`` or ``precision``: see ``lbref.verify.tolerance``.
"""

from .cases import Case, records
from .conformance import compare, verify
from .report import Check, Report, Table

__all__ = ["Case", "Check", "Report", "Table", "compare", "records", "verify"]
