"""The typed spec, and the readers and writers of each notation."""
