"""Where a module keeps the initial values of its non-persistent buffers, for `fill`."""

KEPT_ATTRIBUTE = "_modelkiln_buffers"
"""On the module that holds the buffers: a dict of tensors, by name."""
