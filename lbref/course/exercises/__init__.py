"""The judges, one module for each notebook or week. Importing a module lists its exercises."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
