"""A dispatch mode that adds two checks which real tensors make and fake tensors omit.

One is for mixed dtypes in a matrix product or a convolution. The other is for an index past the end of a table: fake
tensors hold no values, but those of `arange` follow from the sizes. Comparing the highest with the table's length
leaves a guard, which is how a maximum sequence length becomes a constraint.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from modelkiln_service.registry.python.probe.dispatch_mode import TraceMode

_SAME_DTYPE_OPS = frozenset({"addmm", "baddbmm", "bmm", "convolution", "dot", "mm", "mv"})
_VALUE_PRESERVING_OPS = frozenset(
    {"_to_copy", "_unsafe_view", "alias", "clone", "detach", "expand", "permute", "repeat", "squeeze", "t"}
    | {"transpose", "unsqueeze", "view"}
)
# From an operation's arguments to each tensor of indices, with the length of the axis that it indexes.
_LOOKUPS: Mapping[str, Callable[..., list[tuple[Any, Any]]]] = {
    "embedding": lambda table, indices, *_: [(indices, table.shape[0])],
    "index_select": lambda table, axis, indices: [(indices, table.shape[axis])] if table.dim() else [],
    "index": lambda table, indices: [(indices[0], table.shape[0])],
}


class StrictChecks(TraceMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._highest: dict[int, tuple[torch.Tensor, Any]] = {}
        """Each tensor of positions and its highest value, by id. Holding the tensor stops its id being reused."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__ if function.namespace == "aten" else ""
        if name in _SAME_DTYPE_OPS:
            dtypes = dict.fromkeys(str(each.dtype) for each in args if isinstance(each, torch.Tensor))
            if len(dtypes) > 1:
                raise RuntimeError(f"the operands of {name} must have one dtype, and have {' and '.join(dtypes)}")
        for indices, length in _LOOKUPS[name](*args) if name in _LOOKUPS else ():
            highest = self._highest_of(indices)
            if highest is not None and not has_free_unbacked_symbols([highest, length]) and highest >= length:
                raise IndexError(f"position {highest} is past the end of a table of {length} rows")
        result = function(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) in (torch.int32, torch.int64):
            if name.endswith("_"):  # In place, and perhaps through a view of positions.
                self._highest.clear()
            elif (highest := self._highest_after(name, args, kwargs or {}, result)) is not None:
                self._highest[id(result)] = result, highest
        return result

    def _highest_after(self, name: str, args: Any, kwargs: Mapping[str, Any], result: torch.Tensor) -> Any:
        if name == "arange" and all(isinstance(each, int | torch.SymInt) for each in args):
            start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
            return start + (result.shape[0] - 1) * step if isinstance(step, int) and step > 0 else None
        if not args or (highest := self._highest_of(args[0])) is None:
            return None
        if name == "add" and not kwargs and len(args) == 2 and isinstance(args[1], int | torch.SymInt):
            return highest + args[1]
        return highest if name in _VALUE_PRESERVING_OPS else None

    def _highest_of(self, tensor: object) -> Any:
        return self._highest.get(id(tensor), (None, None))[1]
