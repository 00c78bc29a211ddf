"""Capture: runs a torch module on fake tensors, and records what it does as plain data for the server to read."""
