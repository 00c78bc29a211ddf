"""Meta and fake tensors that a plugin keeps in a cache of its own while it is traced.

Real code that meets one later may not fail: the product of a CPU tensor and a meta one is uninitialised memory.
"""

import functools
import gc
import sys
from collections.abc import Container
from types import FunctionType, ModuleType
from typing import Any, cast

import torch

from modelkiln import torch_compat

_FRAMEWORKS = {*sys.stdlib_module_names, "torch", "sympy", "numpy", "pydantic", "modelkiln", "modelkiln_service"}
"""torch keeps fake tensors after an export, and gives them to nobody."""


def clear_tensor_caches(packages: tuple[str, ...]) -> None:
    """Clears each `functools` cache of these packages that holds a tensor."""
    for cache in _caches(packages, len(sys.modules)):
        if _holds_tensor(gc.get_referents(cache)):
            cache.cache_clear()


def _holds_tensor(value: object) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(map(_holds_tensor, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor | torch.nn.Module)


@functools.lru_cache(maxsize=16)
def _caches(packages: tuple[str, ...], module_count: int) -> list[Any]:
    """They are looked for again whenever a module has been imported."""
    caches = (each for each in gc.get_objects() if type(each) is type(_caches))
    return [each for each in caches if str(each.__module__).partition(".")[0] in packages]


def is_valueless(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, torch_compat.FakeTensor)


def keeps_valueless_tensor(packages: Container[str]) -> bool:
    """Whether these packages, or others that they import, can reach a meta or fake tensor."""
    waiting: list[object] = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] in packages]
    seen = set()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), torch.Tensor) and is_valueless(cast(torch.Tensor, value)):
            return True
        if (package := _defining_package(value)) in packages or package not in _FRAMEWORKS:
            waiting += gc.get_referents(value)
    return False


def _defining_package(value: Any) -> str:
    """Of a module, class or function. `isinstance` is avoided, since it runs code of lazy modules and proxies."""
    if issubclass(type(value), ModuleType):
        return str(vars(value).get("__name__")).partition(".")[0]
    if issubclass(type(value), type | FunctionType):
        return str(getattr(value, "__module__", "")).partition(".")[0]
    return ""
