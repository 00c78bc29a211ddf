"""The benchmark harness: a real server, interleaved timing, and a line of the results table."""

from __future__ import annotations

import gc
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import grpc
import psutil

from modelkiln import Client

EXAMPLES = Path(__file__).parent.parent / "examples"
COMMAND = (sys.executable, "-m", "modelkiln")
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("MODELKILN_")}

Trial = Callable[[], Callable[[], object]]
"""Prepares one run, which is not timed, and returns it."""


@dataclass(frozen=True)
class Bench:
    kiln: Client
    address: str
    scratch: Path
    repeats: int
    small: bool
    """Shrinks the models, to show only that each row runs."""
    serials: Iterator[int]
    """Numbers to build into a spec, so that no cache has seen it."""
    _pauses: list[float] = field(default_factory=list)

    @property
    def downloads(self) -> Path:
        return self.scratch / "downloads"

    def settle(self) -> None:
        """So that no run pays for writing out the files of the one before it."""
        shutil.rmtree(self.downloads, ignore_errors=True)
        self.downloads.mkdir()
        os.sync()

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leaves a part of a run out of its time."""
        start = time.perf_counter()
        yield
        self._pauses.append(time.perf_counter() - start)

    def on_new_file(self, write: Callable[[Path, int], Path], run: Callable[[Path], object]) -> Trial:
        return lambda: partial(run, write(self.scratch, next(self.serials)))

    def medians(self, *trials: Trial, brief: bool = False) -> list[float]:
        """Seconds for each trial. They are interleaved, so noise hits all alike, and the first round is dropped.

        Trials that are `brief` are run ten times as often, and back to back.
        """
        seconds: list[list[float]] = [[] for _ in trials]
        for _ in range(1 + self.repeats * (10 if brief else 1)):
            for trial, taken in zip(trials, seconds, strict=True):
                run = trial()
                if not brief:
                    self.settle()
                    gc.collect()
                self._pauses.clear()
                start = time.perf_counter()
                result = run()
                taken.append(time.perf_counter() - start - sum(self._pauses))
                del result  # Only now, since freeing a model takes a while.
        return [statistics.median(taken[1:]) for taken in seconds]


class Line(NamedTuple):
    work: str
    ours: str
    beside: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None


def compared(work: str, ours: float, other: float, other_name: str, at_most: float | None = None) -> Line:
    line = Line(work, duration(ours), f"{duration(other)}, {other_name}", f"{ours / other:.2f}x")
    return line if at_most is None else line._replace(target=f"at most {at_most}x", met=ours / other <= at_most)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def require(condition: object, failure: object) -> None:
    """A run that did not do its work must not count as fast."""
    if not condition:
        raise RuntimeError(f"the benchmark did not do its work: {failure}")


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def listening(address: str, *command: str, log: IO[bytes] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a gRPC server until the context ends."""
    with subprocess.Popen(command, env=ENVIRONMENT, cwd=EXAMPLES.parent, stderr=log) as process:
        try:
            with grpc.insecure_channel(address, [("grpc.max_reconnect_backoff_ms", 200)]) as channel:
                grpc.channel_ready_future(channel).result(timeout=60)
            yield process
        finally:
            process.terminate()


@contextmanager
def server(cache_dir: Path, *options: str, log: IO[bytes] | None = None) -> Iterator[tuple[str, int]]:
    """A server that has warmed up, with an empty cache: its address and process id."""
    address = free_address()
    options += (f"--listen={address}", f"--cache-dir={cache_dir}", f"--log-level={'info' if log else 'warning'}")
    with listening(address, *COMMAND, "serve", *options, log=log) as process:
        _wait_until_idle(psutil.Process(process.pid))
        yield address, process.pid


def _wait_until_idle(front: psutil.Process) -> None:
    """A new server's workers import torch for seconds, which would slow the first row."""
    while any(each.cpu_percent(0.3) > 10 for each in [front, *front.children()]):
        pass
