"""Convolutions. ``kernels.py`` has the twins, and ``choice.py`` picks the algorithm of each pass."""

from . import bands, kernels

__all__ = ["bands", "kernels"]
