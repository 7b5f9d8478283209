"""The oneDNN backend. Importing a module of kernels registers its twins."""

from .backend import Backend

__all__ = ["Backend"]
