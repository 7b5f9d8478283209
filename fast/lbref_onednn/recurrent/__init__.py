"""Recurrent layers: one compiled scan that serves every case, and oneDNN's own RNN primitives."""

from . import int8, scan, stack

__all__ = ["int8", "scan", "stack"]
