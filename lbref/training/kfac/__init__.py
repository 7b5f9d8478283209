"""Kronecker-factored approximate curvature. Read ``blocks``, then ``factors``, then ``optimizer``."""

from .factors import Factors
from .optimizer import KFAC

__all__ = ["KFAC", "Factors"]
