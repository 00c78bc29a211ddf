"""Probing: running a Python plugin, in a build worker, to find its shapes, weights and size constraints."""
