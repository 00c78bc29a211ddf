"""Probing: running a Python plugin to find its shapes, weights and size constraints. Only build workers do it."""
