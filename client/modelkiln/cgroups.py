"""The limits of this process's cgroup and of all that contain it, in versions 1 and 2. There are none beyond Linux."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROC = Path("/proc/self")


class MemoryLimit(NamedTuple):
    size_bytes: int
    used_bytes: int
    """Without cached files, which the kernel can drop."""
    only_throttles: bool
    """Past memory.high, a process is swapped out and slowed to a crawl, but not killed."""


def cpu_quotas() -> Iterator[float]:
    """In cores."""
    for group in _cgroups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                yield quota / period


def memory_limits() -> Iterator[MemoryLimit]:
    for group in _cgroups("memory"):
        stat = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", _text(group / "memory.stat"))}
        # Version 1 counts a group's descendants only under "total_".
        used = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
        used_bytes = sum(stat.get(name, 0) for name in used)
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            yield from (MemoryLimit(limit, used_bytes, file == "memory.high") for limit in _numbers(group, file))
        # It also gives the limit of ancestors that a container cannot see.
        if inherited := stat.get("hierarchical_memory_limit"):
            yield MemoryLimit(inherited, used_bytes, False)


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of its visible ancestors."""
    paths: dict[str, str] = {}
    for controllers, path in re.findall(r"(?m)^\d+:([^:\n]*):(.*)", _text(_PROC / "cgroup")):
        paths |= dict.fromkeys(controllers.split(","), path)
    # A controller that no hierarchy of version 1 has is in that of version 2, whose line names none.
    hierarchy = controller if controller in paths else ""
    own, mounts = PurePosixPath(paths.get(hierarchy, "/")), _mounts(hierarchy)
    for point, root in mounts.items():
        if own.is_relative_to(root) and ".." not in (below := own.relative_to(root)).parts:
            return [point / each for each in (below, *below.parents)]
    # With "..", the process has left its cgroup namespace, whose limits do not bind it. Otherwise the mount was made in
    # another namespace, and only its top is known to contain the process.
    return [] if ".." in own.parts else list(mounts)[:1]


def _mounts(hierarchy: str) -> dict[Path, str]:
    """Where a hierarchy is mounted, and the cgroup that is at the top of each mount."""
    mounts = {}
    pattern = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, point, kind, options in re.findall(pattern, _text(_PROC / "mountinfo")):
        if hierarchy in options.split(",") if hierarchy else kind == "cgroup2":
            mounts[Path(_unescaped(point))] = _unescaped(root)
    return mounts


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _numbers(group: Path, *files: str) -> list[int]:
    """Empty where there is no such file, or it says that there is no limit ("max" or -1)."""
    words = [word for file in files for word in _text(group / file).split()]
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
