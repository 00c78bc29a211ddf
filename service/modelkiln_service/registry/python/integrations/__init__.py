"""Layers from other libraries: torch.nn, Hugging Face transformers and PyTorch Geometric."""
