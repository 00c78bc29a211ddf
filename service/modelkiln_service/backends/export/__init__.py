"""What pt2 and ONNX share: the torch.export capture, its assumptions about sizes, and verifying the result."""
