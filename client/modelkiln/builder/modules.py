"""`nn_module`: a Python class as a layer. Only its name is sent, so the server must have the class and allow it."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

from modelkiln.builder.layers import Layer
from modelkiln.syntax import PLUGIN_LAYER
from modelkiln.values import write_value

Arguments = ParamSpec("Arguments")


class ModuleLayer(Layer):
    """What `nn_module` gives. A capture reads its params."""

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__(PLUGIN_LAYER, **params)
        self.params = params


def nn_module(factory: Callable[Arguments, object], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Layer:
    """The layer that `factory(*args, **kwargs)` makes on the server. The arguments must be plain, finite data."""
    name = _importable_name(factory)
    for argument, value in [*enumerate(args, start=1), *kwargs.items()]:
        write_value(value, f"argument {argument} of {factory.__name__}", finite=True)
    _check_signature(factory, args, kwargs)
    return ModuleLayer({"factory": name, "args": args, "kwargs": kwargs})


def _importable_name(factory: object) -> str:
    if not isinstance(factory, type) and not inspect.isfunction(factory):
        kind = type(factory).__name__
        raise TypeError(
            f"nn_module takes a class or a function, and this is a live {kind}: pass that and its arguments"
        )
    module, name = factory.__module__, factory.__qualname__
    if name.endswith("<lambda>"):
        raise TypeError("nn_module cannot take a lambda, which has no name for a server to find it by")
    if "." in name:
        raise TypeError(f"{name} is local to a function or class, and a server finds only top-level names")
    if module == "__main__":
        raise TypeError(f"{name} is defined in the running script: move it to a module that the server has")
    if getattr(sys.modules.get(module), name, None) is not factory:
        raise TypeError(f"{module}:{name} does not lead back to this object, so a server would find something else")
    return f"{module}:{name}"


def _check_signature(factory: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    try:
        bound = inspect.signature(factory).bind_partial(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{factory.__name__} {error}") from None
    except ValueError:  # A class written in C may have no signature; the server checks the call all the same.
        return
    for name, stage in (("device", "loaded"), ("dtype", "compiled")):
        if bound.get(name, kwargs.get(name)) is not None:
            raise TypeError(f"argument {name} of {factory.__name__} is chosen when the model is {stage}: leave it out")
