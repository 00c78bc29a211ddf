"""Counts a module's multiply-accumulates while it is traced, with the formulas of torch's FLOP counter."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from modelkiln_service.registry.python.probe.dispatch_mode import Observer

_aten = torch.ops.aten

# Torch's table knows attention only by its GPU kernels.
_FORMULAS: dict[object, Any] = flop_registry | {
    _aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[_aten._scaled_dot_product_flash_attention],
    _aten.mv: lambda matrix, vector, out_val: 2 * matrix.numel(),
    _aten.dot: lambda left, right, out_val: 2 * left.numel(),
    _aten.mkldnn_rnn_layer: lambda x, ih, hh, *_, out_val: 2 * x.shape[0] * x.shape[1] * (ih.numel() + hh.numel()),
}


class MacCounter(Observer):
    """`FlopCounterMode` itself decomposes operations and hooks modules, which would change the trace."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._flops: Any = 0
        self._is_whole = True

    @property
    def macs(self) -> Any:
        """None if an operation ran that is not torch's own, and whose work is so unknown."""
        return self._flops // 2 if self._is_whole else None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if formula := _FORMULAS.get(getattr(function, "overloadpacket", None)):
            self._flops += formula(*args, **(kwargs or {}), out_val=result)
        self._is_whole &= function.namespace in ("aten", "prim", "prims")
        return result
