"""The ways in which model.py may write one call: as a function or a method, and with one axis or a list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from modelkiln_service.backends.export.decompositions import Decompositions


def spellings(*names: str) -> list[Callable[..., Tensor]]:
    """The functions of torch, and the methods of Tensor, that have these names."""
    return [getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name)]


def by_name(**decompositions: Callable[..., Any]) -> Decompositions:
    return {usual: decomposition for name, decomposition in decompositions.items() for usual in spellings(name)}


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, Sequence) else [value]
