"""Stubs generated from proto/modelkiln/v1 by `make stubs`."""
