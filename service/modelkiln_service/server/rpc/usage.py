"""Measures the CPU time and the memory that a job takes on another thread."""

import mmap
import os
import time
from functools import cache

from modelkiln_service.server.rpc.interruption import is_importing

_MOST_BYTES = 32 << 20


class Usage:
    """Made when the job starts, and sampled from outside. Imports happen once, and are not held against it."""

    def __init__(self, thread_id: int) -> None:
        self.seconds = 0.0
        self._thread_id = thread_id
        self._clock = _cpu_clock(thread_id)
        self._sampled_at = time.clock_gettime(self._clock)
        self._first_bytes = self._grown_bytes = 0

    @property
    def is_too_large(self) -> bool:
        return self._grown_bytes > _MOST_BYTES

    def sample(self) -> None:
        before, self._sampled_at = self._sampled_at, time.clock_gettime(self._clock)
        if is_importing(self._thread_id):
            self._first_bytes = 0
            return
        self.seconds += self._sampled_at - before
        # Memory counts from the first sample, which most jobs never reach. It is the whole process's, but the worst
        # that another's allocation can do is to send this job to a worker.
        resident = _resident_bytes()
        self._first_bytes = self._first_bytes or resident
        # The peak, since a job that has been stopped is sampled again as it frees its memory.
        self._grown_bytes = max(self._grown_bytes, resident - self._first_bytes)


def _cpu_clock(thread_id: int) -> int:
    """macOS has no clock for another thread."""
    of_thread = getattr(time, "pthread_getcpuclockid", None)
    return of_thread(thread_id) if of_thread else time.CLOCK_PROCESS_CPUTIME_ID


def _resident_bytes() -> int:
    """In one system call, as each waits for the GIL. Without /proc it is 0, and only time bounds a job's memory."""
    statm = _open_statm()
    return 0 if statm is None else int(os.pread(statm, 128, 0).split()[1]) * mmap.PAGESIZE


@cache
def _open_statm() -> int | None:
    try:
        return os.open("/proc/self/statm", os.O_RDONLY)
    except OSError:
        return None
