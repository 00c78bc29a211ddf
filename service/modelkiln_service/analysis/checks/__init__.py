"""Checks beyond shape rules, and the hints that diagnostics carry."""
