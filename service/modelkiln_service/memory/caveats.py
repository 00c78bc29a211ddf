"""Warnings for calls of attention where a GPU takes another kernel than the CPU, and so another amount of memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from modelkiln.torch_compat import cpu_flash_attention, safe_softmax


def caveats_of(operator: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> set[str]:
    if operator is safe_softmax:
        return {"Attention holds its scores, since the CPU has no fused kernel for it. A GPU may need far less."}
    if operator is cpu_flash_attention.default:
        query, key = args[:2]
        if query.size(1) != key.size(1) and (query.element_size() > 2 or kwargs.get("attn_mask") is not None):
            return {"In float32 or with a mask, a GPU may hold grouped-query attention's scores, and need far more."}
    return set()
