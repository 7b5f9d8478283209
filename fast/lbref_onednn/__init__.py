"""The oneDNN backend. Importing a module of kernels registers its twins."""

from . import activations, arithmetic, dropout, embedding, losses, normalization, pooling, scale_bias, updates  # noqa: F401
from . import recurrent  # noqa: F401
from .backend import Backend

__all__ = ["Backend"]
