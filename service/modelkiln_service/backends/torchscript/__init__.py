"""The `torchscript` format."""

from modelkiln_service.backends.torchscript.writer import build, check_torch

__all__ = ["build", "check_torch"]
