"""Test cases for the families of functions that need a module of their own.

Each module may define `POOLS` and `TABLE` as in `cases.py`, `ORACLES` (plain implementations, by name) and
`NEVER_EMPTY` (a dict from a function that takes no empty axis to the reason).
"""

from importlib import import_module
from pkgutil import iter_modules


def gathered(table):
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    return {key: value for module in modules for key, value in getattr(module, table, {}).items()}
