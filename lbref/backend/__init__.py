"""What a backend and its kernels are, and the adapters between ops and kernels."""

from .adapter import ReferenceKernel
from .base import Backend, Partner, Redirect, Reference, Twins
from .direct import Binding, Twin
from .kernel import Buffers, Call, HostCall, Kernel, Pack, Problem, Unsupported
from .native_call import NativeCall
from .recent import Recent
from .select import BackendUnavailable, get_backend
from .spec import Order, Spec, channels_last
from .view import View

__all__ = [
    "Backend",
    "BackendUnavailable",
    "Binding",
    "Buffers",
    "Call",
    "HostCall",
    "Kernel",
    "NativeCall",
    "Order",
    "Pack",
    "Partner",
    "Problem",
    "Recent",
    "Redirect",
    "Reference",
    "ReferenceKernel",
    "Spec",
    "Twin",
    "Twins",
    "Unsupported",
    "View",
    "channels_last",
    "get_backend",
]
