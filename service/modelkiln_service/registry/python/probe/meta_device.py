"""Chooses the device on which a plugin is made for tracing: meta, unless its constructor needs real tensors."""

from collections.abc import Callable
from typing import Any

import torch

from modelkiln_service.registry.python.probe.dispatch_mode import TraceMode

_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def construction_device(construct: Callable[[], object]) -> str:
    """Raises an error that would recur on the CPU, so that no weights are allocated only to meet it again."""
    mode = _ArgumentErrors()  # type: ignore[no-untyped-call]
    try:
        with torch.device("meta"), mode:
            construct()
    except (RuntimeError, TypeError) as error:  # The types that torch raises where a meta tensor will not do.
        if error is mode.error:
            raise
        return "cpu"
    return "meta"


class _ArgumentErrors(TraceMode):
    """Notes an op's refusal of its arguments, where it has a meta kernel, reads no data, and mixes no devices."""

    error: RuntimeError | None = None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **(kwargs or {}))
        except RuntimeError as error:
            operands = [item for each in args for item in (each if isinstance(each, list) else [each])]
            is_all_meta = all(each.is_meta for each in operands if isinstance(each, torch.Tensor))
            if type(error) is RuntimeError and is_all_meta and _READS_DATA.isdisjoint(function.tags):
                self.error = error
            raise
