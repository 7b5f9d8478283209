"""LBANN's prototext, out (``write``) and in (``parse``, then ``read``)."""

from .reader import read
from .text import parse
from .training import read_optimizer
from .writer import WRITTEN, write

__all__ = ["WRITTEN", "parse", "read", "read_optimizer", "write"]
