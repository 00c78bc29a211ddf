"""One spelling for a torch call: its name, whether it is an operator or in place, and the arguments that matter."""

import inspect
import operator
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from modelkiln.capturing.steps import GETITEM

OPERATORS: dict[str, tuple[str, Callable[..., Any]]] = {
    name: (sign, function)
    for sign, function, names in [
        ("+", operator.add, "add"),
        ("-", operator.sub, "sub"),
        ("*", operator.mul, "mul"),
        ("/", operator.truediv, "div truediv true_divide"),
        ("//", operator.floordiv, "floordiv floor_divide"),
        ("%", operator.mod, "mod remainder"),
        ("**", operator.pow, "pow"),
        ("@", operator.matmul, "matmul"),
        ("&", operator.and_, "and bitwise_and"),
        ("|", operator.or_, "or bitwise_or"),
        ("^", operator.xor, "xor bitwise_xor"),
        ("==", operator.eq, "eq"),
        ("!=", operator.ne, "ne"),
        ("<", operator.lt, "lt"),
        ("<=", operator.le, "le"),
        (">", operator.gt, "gt"),
        (">=", operator.ge, "ge"),
    ]
    for name in names.split()
}
_UNARY: dict[str, tuple[str, Callable[..., Any]]] = {"neg": ("-", operator.neg), "invert": ("~", operator.invert)}

_WITHOUT_EFFECT = frozenset(
    ["device", "requires_grad", "layout", "pin_memory", "non_blocking", "memory_format", "copy", "inplace", "out"]
)
_MOVES = frozenset(["Tensor.to", "Tensor.cpu", "Tensor.cuda", "Tensor.type", "torch.as_tensor", "torch.asarray"])
_STAND_INS = {"transformers.grouped_mm_fallback": "torch._grouped_mm"}
"""Custom ops that a library calls in place of one of torch's, for the dtypes in which that cannot be traced."""
_COMPOSITES = re.compile(
    r"multi_head_attention_forward|local_response_norm|lp_pool\dd|upsample.*"
    r"|triplet_margin_with_distance_loss|multilabel_soft_margin_loss"
)


class TorchCall(NamedTuple):
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    function: Callable[..., Any]
    """Gives the result from `args` and `kwargs`, and changes neither."""
    target: torch.Tensor | None = None
    """The tensor that the call overwrites."""


@cache
def name_of(function: Any) -> str:
    """Such as `F.pad`, `Tensor.add_` or `Tensor.shape`. An operator outside torch has its own namespace."""
    name = getattr(function, "__name__", repr(function))
    if name in ("__get__", "__set__"):
        owner = function.__self__
        return f"Tensor.{getattr(owner, 'fget', owner).__name__}{'=' * (name == '__set__')}"
    module = getattr(function, "__module__", None) or ""
    if module.startswith("torch._ops."):
        name = f"{module.removeprefix('torch._ops.')}.{name.partition('.')[0]}".replace("aten.", "torch.", 1)
        return _STAND_INS.get(name, name)
    if getattr(function, "__qualname__", "").startswith(("TensorBase.", "Tensor.")) or module == "torch._tensor":
        return f"Tensor.{name}"
    if module == "torch.nn.init":
        return f"init.{name}"
    is_functional = module in ("torch.nn.functional", "torch._C._nn") or getattr(functional, name, None) is function
    return (
        f"F.{name}"
        if is_functional
        else f"torch.{name}"
        if module.startswith("torch") or not module
        else f"{module}.{name}"
    )


def is_composite(function: Any) -> bool:
    """Whether it is Python code that no formula stands for, so that the calls within it are recorded instead."""
    if not inspect.isfunction(function):
        return False
    namespace, _, name = name_of(function).rpartition(".")
    return bool(_COMPOSITES.fullmatch(name)) if namespace == "F" else function.__module__.partition(".")[0] != "torch"


def spelled(function: Any, args: list[Any], kwargs: dict[str, Any], result: Any) -> TorchCall:
    namespace, _, name = name_of(function).rpartition(".")
    if not args and namespace == "init":
        args, kwargs = [kwargs["tensor"]], {key: value for key, value in kwargs.items() if key != "tensor"}
    is_dunder, bare = name.startswith("__"), name.strip("_") if name.startswith("__") else name.removesuffix("_")
    in_place = kwargs.get("inplace") is True or (name.endswith("_") and not is_dunder)
    if is_dunder and bare[1:] in OPERATORS and bare[0] in "ir":
        in_place, args, bare = bare[0] == "i", args[::-1] if bare[0] == "r" else args, bare[1:]
    target = args[0] if in_place else kwargs.get("out")
    kwargs = {key: value for key, value in kwargs.items() if key not in _WITHOUT_EFFECT}
    if bare == "getitem":
        return TorchCall(GETITEM, args, {}, operator.getitem)
    if bare == "index" and len(args) == 2:
        return TorchCall(
            GETITEM, [args[0], tuple(slice(None) if at is None else at for at in args[1])], {}, operator.getitem
        )
    if not kwargs and (found := (OPERATORS if len(args) == 2 else _UNARY if len(args) == 1 else {}).get(bare)):
        return TorchCall(found[0], args, {}, found[1], target)
    if f"{namespace}.{bare}" in _MOVES and isinstance(args[0], torch.Tensor):
        return _cast(args, kwargs, result)
    return TorchCall(f"{namespace}.{bare}", args, kwargs, _on_a_copy(function) if in_place else function, target)


def _cast(args: list[Any], kwargs: dict[str, Any], result: torch.Tensor) -> TorchCall:
    tensor, *rest = [*args, *kwargs.values()]
    if other := [each for each in rest if isinstance(each, torch.Tensor)]:
        return TorchCall("Tensor.type_as", [tensor, other[0]], {}, torch.Tensor.type_as)
    if result.dtype != tensor.dtype or any(isinstance(each, torch.dtype) for each in rest):
        return TorchCall("Tensor.to", [tensor, result.dtype], {}, torch.Tensor.to)
    return TorchCall("Tensor.contiguous", [tensor], {}, torch.Tensor.contiguous)


def _on_a_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: function(tensor.clone(), *args, **kwargs)
