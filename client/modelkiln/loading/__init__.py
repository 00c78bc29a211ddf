"""From a build to a live module. This is the only part of the client that needs torch."""

from importlib.util import find_spec

from modelkiln.errors import LoadError

if find_spec("torch") is None:
    raise LoadError("loading a model needs PyTorch, which is not installed; `compile` saves its files without it")
