"""The front process's handle on one worker: spawns it, sends it jobs, enforces their time limit, and kills it."""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import Context
from typing import Any, TypeVar

from grpc import StatusCode

from modelkiln_service.registry.crashes import CurrentCall, PluginCall
from modelkiln_service.server.errors import StatusError
from modelkiln_service.server.workers.protocol import LENGTH, Job, JobOutcome, WorkerSetup, frame
from modelkiln_service.server.workers.temporary_folder import temporary_folder

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_START_SECONDS = 120
_ANSWER_SECONDS = 10
_OUTPUT_BYTES = 4096
_supervisors: set[asyncio.Task[None]] = set()


class WorkerLost(StatusError):
    def __init__(self, reason: str, code: StatusCode, message: str, retry_seconds: float | None = None) -> None:
        super().__init__(code, message, retry_seconds)
        self.reason = reason


class PluginCrashed(WorkerLost):
    def __init__(self, call: PluginCall, cause: str) -> None:
        super().__init__("crash", StatusCode.FAILED_PRECONDITION, f"a plugin {call.problem(cause)}")
        self.call, self.cause = call, cause


class NeverStarted(WorkerLost):
    """The worker was gone before it took the job."""


class WorkerHandle:
    def __init__(self, setup: WorkerSetup, on_exit: Callable[[WorkerHandle], None]) -> None:
        self.recent: deque[str] = deque(maxlen=16)
        self.has_torch = setup.warm and setup.may_import
        self.output_tail = ""
        self.stopped_by: WorkerLost | None = None
        self._settings = setup.settings
        self._loop = asyncio.get_running_loop()
        self._start_timeout_seconds = _START_SECONDS
        ours, theirs = socket.socketpair()
        output, their_output = socket.socketpair()
        with theirs, their_output, ExitStack() as on_failure:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "modelkiln_service.server.workers.main",
                    str(theirs.fileno()),
                    str(os.getpid()),
                ],
                env=os.environ | on_failure.enter_context(temporary_folder()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=their_output.fileno(),
                stderr=their_output.fileno(),
                # A group of its own: Ctrl-C is the server's to handle, and a kill takes a plugin's children too.
                process_group=0,
            )
            leftovers = on_failure.pop_all()
        ours.sendall(frame(setup))
        output.setblocking(False)
        self._channel = self._loop.create_task(asyncio.open_unix_connection(sock=ours))
        # An empty context, or its output would be logged under the request that happened to start it.
        self._exit = self._loop.create_task(self._supervise(output, on_exit), context=Context())
        self._exit.add_done_callback(lambda _: leftovers.close())
        _supervisors.add(self._exit)
        self._exit.add_done_callback(_supervisors.discard)

    async def _supervise(self, output: socket.socket, on_exit: Callable[[WorkerHandle], None]) -> None:
        with output:
            while data := await self._loop.sock_recv(output, _OUTPUT_BYTES):
                text = data.decode(errors="replace")
                self.output_tail = (self.output_tail + text)[-_OUTPUT_BYTES:]
                log.debug("a worker wrote", extra={"pid": self._process.pid, "output": text})
        while self._process.poll() is None:
            await asyncio.sleep(0.01)
        _, writer = await self._channel
        writer.close()
        on_exit(self)

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self, error: WorkerLost) -> None:
        """Kills it, and fails its job with `error`."""
        self.stopped_by = error
        self.kill()

    def memory_bytes(self) -> int:
        """Without mapped files, such as torch's libraries or a checkpoint, which the kernel can drop."""
        import psutil

        try:
            memory = psutil.Process(self._process.pid).memory_info()
        except psutil.Error:
            return 0
        return int(memory.rss - getattr(memory, "shared", 0))

    async def run(self, job: Job[Result], on_event: Callable[[Any], None]) -> JobOutcome[Result]:
        """After any exception the worker is in an unknown state, and must be killed."""
        try:
            async with asyncio.timeout(self._start_timeout_seconds):
                reader, writer = await asyncio.shield(self._channel)
                writer.write(frame(job))
                on_event(await _receive(reader))
        except (EOFError, OSError):
            if self.stopped_by:
                raise self.stopped_by from None
            raise NeverStarted("crash", StatusCode.INTERNAL, await self._log_death("could not start")) from None
        self._start_timeout_seconds = _ANSWER_SECONDS
        call = None
        try:
            async with asyncio.timeout(seconds := self._settings.max_build_seconds):
                while not isinstance(message := await _receive(reader), JobOutcome):
                    if isinstance(message, CurrentCall):
                        call = message.call
                    else:
                        on_event(message)
                return message
        except TimeoutError:
            problem = f"the job was stopped after {seconds} s, which is max_build_seconds"
            raise WorkerLost("timeout", StatusCode.RESOURCE_EXHAUSTED, problem) from None
        except (EOFError, ConnectionError):
            if self.stopped_by:
                raise self.stopped_by from None
            problem = await self._log_death("died during this job")
            # SIGKILL comes from outside: from an operator, or from a kernel that is out of memory.
            if call and self._process.returncode not in (None, -signal.SIGKILL):
                raise PluginCrashed(call, self._cause()) from None
            raise WorkerLost("crash", StatusCode.INTERNAL, problem) from None

    def _cause(self) -> str:
        status = self._process.poll()
        return "no answer" if status is None else f"exit code {status}" if status >= 0 else f"signal {-status}"

    async def _log_death(self, what: str) -> str:
        await asyncio.wait([self._exit], timeout=1)
        cause = self._cause()
        log.error(f"a worker {what}", extra={"cause": cause, "output": self.output_tail or None})
        return f"a worker {what} ({cause}), and has been replaced"


async def _receive(reader: asyncio.StreamReader) -> Any:
    (size_bytes,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return pickle.loads(await reader.readexactly(size_bytes))
