"""From a Plan to files. Importing this package imports neither torch nor NumPy."""

from modelkiln_service.backends.formats import FORMATS, Format, versions, warm_up

__all__ = ["FORMATS", "Format", "versions", "warm_up"]
