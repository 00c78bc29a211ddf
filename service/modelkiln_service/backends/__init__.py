"""The backends, which write a Plan as the files of each format. Importing this imports neither torch nor NumPy."""

from modelkiln_service.backends.formats import FORMATS, Format, versions, warm_up

__all__ = ["FORMATS", "Format", "versions", "warm_up"]
