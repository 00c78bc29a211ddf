"""The private server: a child process that a client starts when no server is named.

It lives as long as a pipe to its stdin stays open. The kernel closes that pipe however the owner ends, kill -9
included, so the only care needed is that no forked child keeps a copy of it.

This module imports nothing heavy: a command starts the server first, and loads gRPC while the server loads.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from modelkiln.errors import InvalidRequestError, UnavailableError
from modelkiln.settings import Settings, StrPath, full_path

_SERVER_EXTRA = ("grpc_health", "grpc_reflection", "networkx", "numpy", "pydantic", "torch", "yaml")
_EXIT_SECONDS = 10
_LOG_TAIL_LINES = 20


def service_command(module: str, *arguments: str) -> list[str]:
    """The command line that runs a module of the service, which the client itself never imports."""
    if missing := [name for name in _SERVER_EXTRA if find_spec(name) is None]:
        raise UnavailableError(
            f"running a server here needs the `server` extra (missing: {', '.join(missing)})\n"
            "  hint: install modelkiln[server], with `pip install '.[server]'` in a checkout\n"
            "  hint: or name a running server, with --server HOST:PORT or MODELKILN_SERVER"
        )
    # -P keeps the working directory off sys.path, where a user's own numpy.py would shadow the real one.
    return [sys.executable, "-P", "-m", f"modelkiln_service.{module}", *arguments]


@dataclass(frozen=True, slots=True)
class PrivateOptions:
    cache_dir: StrPath | None = None
    allow_factories: Sequence[str] = ()
    allow_models: Sequence[str] = ()


def choose_server(settings: Settings, options: PrivateOptions) -> str | PrivateServer:
    """The server that the settings name, or else a private one, which is starting."""
    if not settings.server:
        return PrivateServer(options)
    if options.allow_factories or options.allow_models:
        raise InvalidRequestError(
            f"factories and models can be allowed for a private server only; at {settings.server}, its operator decides"
        )
    return settings.server


class PrivateServer:
    """Starts at once, and again on demand if it was stopped or has died."""

    def __init__(self, options: PrivateOptions) -> None:
        arguments = [f"--allow-factory={factory}" for factory in options.allow_factories]
        arguments += [f"--allow-model={model}" for model in options.allow_models]
        if options.cache_dir is not None:
            arguments.append(f"--cache-dir={full_path(options.cache_dir)}")
        environment = dict(os.environ)
        if options.allow_factories:  # The user's own classes are found where the user's own process finds them.
            environment["PYTHONPATH"] = os.pathsep.join(str(Path(folder).absolute()) for folder in [*sys.path, "."])
        self._start = partial(_Process, service_command("server", "--private", *arguments), environment)
        self._process = self._start()
        models = options.allow_models or os.environ.get("MODELKILN_ALLOW_MODEL", "").split(",")
        self.inputs = {full_path(model) / "model.safetensors": "pretrained model" for model in models if model}
        """The files here that it may read, and that a build must not replace."""

    def address(self) -> str:
        """Waits until the server is ready."""
        if self._process.has_ended():
            self._process = self._start()
        return self._process.address()

    def log_tail(self) -> str:
        """The last lines of its log, which is private to this process, indented to follow a message."""
        return self._process.log_tail()

    def stop(self) -> None:
        self._process.stop()


class _Process:
    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by `stop`
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C interrupts only the owner, who may well carry on.
        self._popen = subprocess.Popen(
            command, bufsize=0, env=environment, stdin=pipe, stdout=pipe, stderr=self._log, start_new_session=True
        )
        self._address = ""
        self._inherited = False
        self.stop = weakref.finalize(self, _stop, self._popen, self._log)
        _PROCESSES.add(self)

    def address(self) -> str:
        assert self._popen.stdout is not None
        self._address = self._address or self._popen.stdout.readline().decode().strip()
        if not self._address:
            status = self._popen.wait()
            raise UnavailableError(f"the private server did not start (exit status {status}){self.log_tail()}")
        return self._address

    def log_tail(self) -> str:
        if self._log.closed:
            return ""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return "".join(f"\n  {line}" for line in lines[-_LOG_TAIL_LINES:])

    def has_ended(self) -> bool:
        if self._inherited:
            return not self._address
        # One that ends before it is ready is not started again: `address` reports why it failed.
        return not self.stop.alive or (bool(self._address) and self._popen.poll() is not None)

    def disown(self) -> None:
        """In a forked child, which may still call the parent's server but must not keep it alive."""
        self._inherited = True
        if self.stop.detach():
            _close(self._popen.stdin, self._popen.stdout, self._log)
            self._popen.returncode = 0  # Not this process's child, so there is nothing to wait for.
        else:
            self._address = ""


def _stop(popen: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    _close(popen.stdin, popen.stdout, log)
    try:
        popen.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        popen.kill()
        popen.wait()


def _close(*files: IO[bytes] | None) -> None:
    for file in filter(None, files):
        file.close()


def _disown_all() -> None:
    for process in list(_PROCESSES):
        process.disown()
    _PROCESSES.clear()


_PROCESSES: weakref.WeakSet[_Process] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
