"""Admission control: a bounded number of calls in flight, and of streams, so that neither can crowd the other out.

A call that finds no place takes that of one whose peer has stalled, or is told when to come back.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice

from grpc import StatusCode

from modelkiln_service.server.config.settings import Settings
from modelkiln_service.server.errors import StatusError, exhausted, retry_delay
from modelkiln_service.server.telemetry import metrics

_STREAM_METHODS = ("ReadArtifact", "ReadTensors", "WriteArtifact")
_STALLED_SECONDS, _SLOWEST_BYTES_PER_SECOND = 1.0, 512 << 10
"""A call gives way once it has waited for its peer this long, beyond what its message would take on a slow link."""
_SMALL_REQUEST_BYTES = 16 << 10
_CALL_REQUEST_BYTES, _STREAM_REQUEST_BYTES = 256 << 20, 24 << 20
"""For the requests in flight together. A stream's ranges or boxes take four times their size once parsed."""


class _Lane:
    def __init__(self, setting: str, size: int, max_request_bytes: int) -> None:
        self.slots: dict[Slot, None] = {}
        self.blocked: dict[Slot, float] = {}
        """The calls that wait for their peers, and from when each counts as stalled."""
        self.request_bytes = 0
        self._setting, self._size, self._max_request_bytes = setting, size, max_request_bytes

    def obstacle(self, request_bytes: int) -> str:
        """Why one more call does not fit, once stalled ones have made way. Empty if it does."""
        while obstacle := self._shortage(request_bytes):
            slot = min(self.blocked, key=self.blocked.__getitem__, default=None)
            if slot is None or time.monotonic() < self.blocked[slot]:
                break
            slot.preempt()
        return obstacle

    def retry_seconds(self) -> float:
        """Follows the age of the median call, so callers who wait out a long build ask ever less often."""
        median = next(islice(self.slots, len(self.slots) // 2, None))
        return retry_delay(median.age_seconds / 2)

    def _shortage(self, request_bytes: int) -> str:
        if len(self.slots) >= self._size:
            return f"{self._setting} is {self._size}"
        is_large = request_bytes > _SMALL_REQUEST_BYTES
        if is_large and self.slots and self.request_bytes + request_bytes > self._max_request_bytes:
            return f"the requests in flight may have {self._max_request_bytes >> 20} MiB together"
        return ""


class Slot:
    """One call's place in a lane."""

    def __init__(self, lane: _Lane, streams: _Lane, request_bytes: int, max_stall_seconds: int) -> None:
        self._lane, self._streams = lane, streams
        self._request_bytes = request_bytes
        self._max_stall_seconds = max_stall_seconds
        self._admitted = time.monotonic()
        self._timeout: asyncio.Timeout | None = None
        self._enter(lane)

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self._admitted

    def count_as_stream(self) -> None:
        """For a Compile that has much to send, so that it leaves its place to another call."""
        if self._lane is not self._streams and not self._streams.obstacle(self._request_bytes):
            self.release()
            self._enter(self._streams)

    @asynccontextmanager
    async def waiting_for_peer(self, message_bytes: int) -> AsyncIterator[None]:
        """The progress timeout, around one read or write."""
        self._lane.blocked[self] = time.monotonic() + _STALLED_SECONDS + message_bytes / _SLOWEST_BYTES_PER_SECOND
        try:
            async with asyncio.timeout(self._max_stall_seconds) as self._timeout:
                yield
            if self not in self._lane.slots:  # It went on in the instant that it was preempted.
                raise TimeoutError
        except TimeoutError:
            metrics.STALLED_CALLS.inc()
            if self not in self._lane.slots:
                raise exhausted("the server is busy, and this stream stood still: resume it", retry_seconds=1) from None
            problem = f"the stream stood still for {self._max_stall_seconds} s, which is max_stall_seconds: resume it"
            raise StatusError(StatusCode.UNAVAILABLE, problem) from None
        finally:
            self._lane.blocked.pop(self, None)

    def preempt(self) -> None:
        self.release()
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(0)

    def release(self) -> None:
        if self in self._lane.slots:
            del self._lane.slots[self]
            self._lane.blocked.pop(self, None)
            self._lane.request_bytes -= self._request_bytes

    def _enter(self, lane: _Lane) -> None:
        self._lane = lane
        lane.slots[self] = None
        lane.request_bytes += self._request_bytes


class Admission:
    def __init__(self, settings: Settings) -> None:
        self._calls = _Lane("max_concurrent_calls", settings.max_concurrent_calls, _CALL_REQUEST_BYTES)
        self._streams = _Lane("max_concurrent_streams", settings.max_concurrent_streams, _STREAM_REQUEST_BYTES)
        self._max_stall_seconds = settings.max_stall_seconds
        self._draining = False
        metrics.IN_FLIGHT.set_function(lambda: len(self._calls.slots) + len(self._streams.slots))
        metrics.STREAMS.set_function(lambda: len(self._streams.slots))

    def admit(self, method: str, request_bytes: int) -> Slot:
        if self._draining:
            raise StatusError(StatusCode.UNAVAILABLE, "the server is stopping")
        lane = self._streams if method in _STREAM_METHODS else self._calls
        if obstacle := lane.obstacle(request_bytes):
            raise exhausted(f"the server is busy: {obstacle}", retry_seconds=lane.retry_seconds())
        return Slot(lane, self._streams, request_bytes, self._max_stall_seconds)

    async def drain(self) -> None:
        """Refuses new calls, and returns when those in flight have ended."""
        self._draining = True
        while self._calls.slots or self._streams.slots:
            await asyncio.sleep(0.02)
