"""Loading a build as a live `nn.Module`, and filling a module's weights. This package needs torch."""

from importlib.util import find_spec

from modelkiln.errors import LoadError

if find_spec("torch") is None:
    raise LoadError("loading a model needs PyTorch, which is not installed; `compile` saves its files without it")
