"""The check that weights will fit, before any are allocated. Without it, the kernel would kill the process midway."""

from __future__ import annotations

import torch

from modelkiln import resources
from modelkiln.errors import LoadError
from modelkiln.text import format_bytes

_UNCHECKED_BYTES = 64 << 20
_SHARD_IT = 'load the model with device="meta", shard it among more ranks, and then fill it'


def check_fits(size_bytes: int, device: torch.device, hint: str = _SHARD_IT) -> None:
    """Only the CPU and CUDA are checked. Other devices raise their own errors."""
    if size_bytes <= _UNCHECKED_BYTES or device.type not in ("cpu", "cuda"):
        return
    if size_bytes > (free_bytes := resources.free_memory_bytes() if device.type == "cpu" else _free_on_cuda(device)):
        raise LoadError(
            f"these weights need {format_bytes(size_bytes)} of memory on {device}, "
            f"which has {format_bytes(free_bytes)} free\n  hint: {hint}"
        )


def _free_on_cuda(device: torch.device) -> int:
    cached_bytes: int = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes
