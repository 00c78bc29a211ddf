"""Differential testing of a compiled file against the eager model: sizes, sample inputs, and comparing results."""
