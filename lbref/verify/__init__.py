"""Proof that gradients are right, and that fast kernels agree with the reference.

To test a backend's twin of one op, on every case in ``lbref/verify/cases``::

    from lbref.verify import verify
    print(verify("numba", only="Convolution", dtypes=["float32"]))

``only`` takes a record ("GRU", "Sum+Relu"), one case ("GRU/lengths"), a wildcard ("Convolution*") or a list.
Further keywords are the backend's options. The same runs as a test::

    pytest tests/verify/test_conformance.py -k "numba and Convolution"

For inputs of your own, ``compare(op, x, kernel, backend="numba")``. A kernel with other arithmetic sets
``error_bound`` or ``precision``: see ``lbref.verify.kernels.tolerance``.
"""

from .api import compare, gradcheck
from .cases import Case, records, select
from .export import export_vectors, pytest_cases
from .functions import Functions
from .kernels.conformance import verify
from .kernels.twins import register_twin
from .report.checks import Check, Report, Table
from .simple import simple_gradcheck

__all__ = [
    "Case",
    "Check",
    "Functions",
    "Report",
    "Table",
    "compare",
    "export_vectors",
    "gradcheck",
    "pytest_cases",
    "records",
    "register_twin",
    "select",
    "simple_gradcheck",
    "verify",
]
