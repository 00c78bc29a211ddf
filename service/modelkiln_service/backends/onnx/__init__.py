"""The `onnx` format."""

from modelkiln_service.backends.onnx.writer import build

__all__ = ["build"]
