"""The oneDNN backend. Every module here is imported, which registers the twins that it defines."""

import importlib
import pkgutil

from .backend import Backend

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

__all__ = ["Backend"]
