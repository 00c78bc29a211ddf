"""The multiply-accumulate (MAC) count of a traced module, by the formulas of torch's FLOP counter."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from modelkiln.torch_compat import cpu_flash_attention, flash_attention
from modelkiln_service.registry.python.probe.dispatch_mode import TraceMode

_aten = torch.ops.aten

# Torch's table knows attention only by its GPU kernels.
_FORMULAS: dict[object, Any] = flop_registry | {
    cpu_flash_attention: flop_registry[flash_attention],
    _aten.mv: lambda matrix, vector, out_val: 2 * matrix.numel(),
    _aten.dot: lambda left, right, out_val: 2 * left.numel(),
    _aten.mkldnn_rnn_layer: lambda x, ih, hh, *_, out_val: 2 * x.shape[0] * x.shape[1] * (ih.numel() + hh.numel()),
}


class MacCounter(TraceMode):
    """Used instead of `FlopCounterMode`, which decomposes operators and hooks modules, and so changes the trace."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._flops: Any = 0
        self._is_complete = True

    @property
    def macs(self) -> Any:
        """None if a custom operator ran, since its cost is unknown."""
        return self._flops // 2 if self._is_complete else None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if formula := _FORMULAS.get(getattr(function, "overloadpacket", None)):
            self._flops += formula(*args, **(kwargs or {}), out_val=result)
        self._is_complete &= function.namespace in ("aten", "prim", "prims")
        return result
