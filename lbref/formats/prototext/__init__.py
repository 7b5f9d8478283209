"""LBANN's prototext, out (``write``) and in (``parse``, then ``read``)."""

from .reader import read, read_optimizer
from .text import parse
from .writer import write

__all__ = ["parse", "read", "read_optimizer", "write"]
