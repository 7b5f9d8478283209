"""ONNX, out (``write``) and in (``read``)."""

from .reader import read
from .writer import write

__all__ = ["read", "write"]
