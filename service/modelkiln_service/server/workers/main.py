"""A worker process's entry point: runs the jobs that its server sends, one at a time, and dies with that server."""

from __future__ import annotations

import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import nullcontext
from typing import Any

from modelkiln.collector import collector_paused
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.registry.crashes import tracking_calls
from modelkiln_service.server.config.runtime_tuning import tune_allocator, tune_garbage_collector
from modelkiln_service.server.errors import status_error_for
from modelkiln_service.server.jobs.context import JobContext
from modelkiln_service.server.workers.protocol import (
    LENGTH,
    Job,
    JobOutcome,
    JobStarted,
    RetriedJob,
    WorkerFault,
    WorkerSetup,
    frame,
)

_PR_SET_PDEATHSIG = 1
_NICENESS = 5
"""When builds fill every core, the front process still gets one as soon as a call arrives."""


def main(descriptor: int, server_pid: int) -> None:
    _die_with(server_pid)
    os.nice(_NICENESS)
    tune_allocator()
    tune_garbage_collector()
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    incoming = channel.makefile("rb")

    def receive() -> Any:
        length = incoming.read(LENGTH.size)
        return pickle.loads(incoming.read(*LENGTH.unpack(length))) if length else None

    def send(message: object) -> None:
        channel.sendall(frame(message))

    setup: WorkerSetup = receive()
    # torch would otherwise start a thread for each of the host's cores, however few the container may use.
    os.environ.setdefault("OMP_NUM_THREADS", str(setup.settings.worker_threads))
    # ONNX Runtime would otherwise report each model that it tries to its makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    context = JobContext(setup.settings, may_import=setup.may_import, emit=send)
    if setup.warm:
        context.warm_up()
    gc.freeze()
    while job := receive():
        send(JobStarted())
        # A collection would scan all that the job retains, just before it is freed. torch's garbage cannot wait.
        with nullcontext() if setup.may_import else collector_paused():
            send(_run(job, context))
            context.retained = None


def _run(job: Job[Any], context: JobContext) -> JobOutcome[Any]:
    context.registry.refresh()
    if context.registry.stale:
        return JobOutcome(declined=True, stale=True)
    result = None
    failure: Exception | None = None
    try:
        with tracking_calls(context.emit, job.crashed if isinstance(job, RetriedJob) else {}):
            result = job(context)
    except DiagnosticError as error:
        failure = error
    except Exception as error:
        # Any other exception could be a plugin's own class, which the front process must not import to unpickle.
        failure = status_error_for(error) or WorkerFault(traceback.format_exc())
    context.registry.check_leftovers()
    return JobOutcome(result, failure, stale=context.registry.stale, has_torch="torch" in sys.modules)


def _die_with(server_pid: int) -> None:
    """Linux kills an orphan even while it holds the GIL. Elsewhere, a thread has to notice."""

    def watch() -> None:
        while os.getppid() == server_pid:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server_pid:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
