"""The CPUs and memory available to this process: the host's, within the limits of a container, Slurm or systemd."""

import math
import os

from modelkiln import cgroups

_LOCAL_TASKS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")


def cpu_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, cgroups.cpu_quotas())])


def rank_cpu_count() -> int:
    """The cores that fall to this rank. MPI and Slurm may have bound it to its share already, and torchrun has not."""
    tasks, ranks = max(map(_leading_count, _LOCAL_TASKS)), _leading_count("LOCAL_WORLD_SIZE")
    task_cores = min(cpu_count(), (os.cpu_count() or 1) // tasks)
    return max(task_cores // max(ranks // tasks, 1), 1)


def memory_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit.size_bytes for limit in cgroups.memory_limits())])


def free_memory_bytes() -> int:
    """How much more this process can hold. Cached files count as free, and so does the host's swap."""
    import psutil

    process = psutil.Process()
    swap_bytes = psutil.swap_memory().free
    free = [psutil.virtual_memory().available + swap_bytes]
    for limit in cgroups.memory_limits():
        free.append(limit.size_bytes - limit.used_bytes + (swap_bytes if limit.only_throttles else 0))
    if psutil.LINUX and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(address_space - process.memory_info().vms)
    return max(min(free), 0)


def _leading_count(variable: str) -> int:
    """Slurm writes a count as "8(x2),4"."""
    text = os.environ.get(variable, "").replace("(", ",").partition(",")[0]
    return max(int(text), 1) if text.isdecimal() else 1
