"""The CPU and memory available to this process. In a container these are its cgroup's limits, not the host's."""

import math
import os
from pathlib import Path


def cpu_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def memory_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_cgroup_numbers("memory.max"), *_cgroup_numbers("memory/memory.limit_in_bytes")])


def _cgroup_numbers(*files: str) -> list[int]:
    """Empty where there is no such file, or it says that there is no limit ("max" or -1)."""
    try:
        words = [word for file in files for word in Path("/sys/fs/cgroup", file).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []
