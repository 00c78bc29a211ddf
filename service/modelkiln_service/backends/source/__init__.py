"""Plan -> the Python source that a person would write. Every format that holds code is made from this one file."""

from modelkiln_service.backends.source.file import lower
from modelkiln_service.backends.source.names import input_names

__all__ = ["input_names", "lower"]
