"""The CPUs and memory available to this process: the host's, within the limits of a container, Slurm or systemd."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_LIMITS = ("memory.max", "memory.limit_in_bytes")
_UNRECLAIMABLE = ("anon", "shmem", "total_rss", "total_shmem")
_LOCAL_TASKS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")


def cpu_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _cgroups("cpu"))
    return min([cores, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def rank_cpu_count() -> int:
    """The cores that fall to this rank. MPI and Slurm may have bound it to its share already, and torchrun has not."""
    tasks, ranks = max(map(_leading_count, _LOCAL_TASKS)), _leading_count("LOCAL_WORLD_SIZE")
    task_cores = min(cpu_count(), (os.cpu_count() or 1) // tasks)
    return max(task_cores // max(ranks // tasks, 1), 1)


def memory_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for group in _cgroups("memory") for limit in _numbers(group, *_MEMORY_LIMITS))])


def free_memory_bytes() -> int:
    """How much more this process can hold. Cached files count as free, and so does the host's swap."""
    import psutil

    process = psutil.Process()
    free = [psutil.virtual_memory().available + psutil.swap_memory().free]
    for group in _cgroups("memory"):
        statistics = (line.split() for line in _text(group / "memory.stat").splitlines())
        used_bytes = sum(int(value) for name, value in statistics if name in _UNRECLAIMABLE)
        free += [limit - used_bytes for limit in _numbers(group, *_MEMORY_LIMITS)]
    if psutil.LINUX and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(address_space - process.memory_info().vms)
    return max(min(free), 0)


def _leading_count(variable: str) -> int:
    """Slurm writes a count as "8(x2),4"."""
    text = os.environ.get(variable, "").replace("(", ",").partition(",")[0]
    return max(int(text), 1) if text.isdecimal() else 1


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all that contain it, in versions 1 and 2."""
    for _, controllers, path in (line.split(":", 2) for line in _text(_MEMBERSHIP).splitlines()):
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            yield from (_CGROUPS / (controllers and controller) / each for each in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """Empty where there is no such file, or it says that there is no limit ("max" or -1)."""
    words = [word for file in files for word in _text(group / file).split()]
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
