"""Code generation: from a Plan to model.py, as a person would write it. Every format with code is made from it."""

from modelkiln_service.backends.source.file import lower

__all__ = ["lower"]
