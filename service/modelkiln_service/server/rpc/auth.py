"""Authentication: TLS, client certificates and bearer tokens, each reloaded when its file changes.

Files that cannot be used stop a server from starting. Later, they are logged, and the last good ones stay in force,
because a certificate and its key are seldom replaced in the same instant.
"""

from __future__ import annotations

import hashlib
import logging
import pickle
import ssl
import subprocess
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc

from modelkiln_service.server.config.settings import SettingsError
from modelkiln_service.server.errors import StatusError
from modelkiln_service.server.rpc.context import RpcContext
from modelkiln_service.server.rpc.middleware import Middleware

log = logging.getLogger(__name__)

Content = TypeVar("Content")

_HEALTH = "/grpc.health.v1.Health/"
_TRIAL_SECONDS = 60


class _Reloading(Generic[Content]):
    def __init__(self, paths: Sequence[Path], load: Callable[[], Content]) -> None:
        self._paths = paths
        self._load = load
        self._stamp = self._current_stamp()
        self._content = self._loaded()

    def current(self) -> Content:
        if (stamp := self._current_stamp()) != self._stamp:
            self._stamp = stamp
            try:
                self._content = self._loaded()
                log.info("reloaded", extra={"files": self._paths})
            except SettingsError as error:
                log.warning("could not reload; what was loaded before stays in force", extra={"error": error})
        return self._content

    def _loaded(self) -> Content:
        try:
            return self._load()
        except OSError as error:
            raise SettingsError(f"cannot read {error.filename}: {error.strerror}") from None

    def _current_stamp(self) -> list[tuple[int, ...]]:
        try:
            return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(Path.stat, self._paths)]
        except OSError:
            return []


def tls_credentials(cert: Path, key: Path, client_ca: Path | None) -> grpc.ServerCredentials:
    def load() -> grpc.ServerCertificateConfiguration:
        pair, authorities = (key.read_bytes(), cert.read_bytes()), client_ca.read_bytes() if client_ca else None
        # gRPC takes any bytes, and then fails every handshake without a word, so OpenSSL looks first.
        checker = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            checker.load_cert_chain(cert, key, password="")
        except ssl.SSLError as error:
            if error.reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
                raise SettingsError(f"{cert} is too weak: use 2048 bits of RSA or more, and SHA-256") from None
            raise SettingsError(f"{cert} and {key} are not a PEM certificate and its unencrypted key") from None
        try:
            if client_ca:
                checker.load_verify_locations(client_ca)
        except ssl.SSLError:
            raise SettingsError(f"{client_ca} holds no PEM certificate") from None
        for path, problem in zip((cert, client_ca), _trial_problems(*pair, authorities), strict=True):
            if problem:
                raise SettingsError(f"{path} {problem}")
        return grpc.ssl_server_certificate_configuration([pair], authorities)

    files = _Reloading([path for path in (cert, key, client_ca) if path], load)
    return grpc.dynamic_ssl_server_credentials(files.current(), files.current, client_ca is not None)


def _trial_problems(key: bytes, chain: bytes, authorities: bytes | None) -> tuple[str | None, str | None]:
    """What `tls_trial` finds in the chain and in the authorities. A trial that cannot run refuses nothing."""
    command = [sys.executable, "-P", "-m", "modelkiln_service.server.rpc.tls_trial"]
    files = pickle.dumps((chain, key, authorities))
    try:
        done = subprocess.run(command, input=files, capture_output=True, timeout=_TRIAL_SECONDS, check=True)
        problems: tuple[str | None, str | None] = pickle.loads(done.stdout)
    except (OSError, subprocess.SubprocessError, pickle.UnpicklingError) as error:
        output = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        log.warning("could not try the certificate in a handshake", extra={"error": output.split("\n")[-1] or error})
        return None, None
    return problems


class TokenCheck(grpc.aio.ServerInterceptor):
    """Turns away every call without a known token, health apart, before its request is read."""

    def __init__(self, tokens_file: Path, middleware: Middleware, methods: Sequence[str]) -> None:
        self._tokens = _Reloading([tokens_file], lambda: _read_tokens(tokens_file))
        if not self._tokens.current():
            raise SettingsError(f"{tokens_file} holds no token: write one on each line")
        # A handler of streams is called before any message has arrived.
        self._denials: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            name: grpc.stream_stream_rpc_method_handler(middleware.wrap(name, _deny)) for name in (*methods, "other")
        }

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[grpc.RpcMethodHandler[Any, Any] | None]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> grpc.RpcMethodHandler[Any, Any] | None:
        path = handler_call_details.method
        authorization = str(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        scheme, _, token = authorization.partition(" ")
        if path.startswith(_HEALTH) or (scheme.lower() == "bearer" and _hash(token) in self._tokens.current()):
            return await continuation(handler_call_details)
        return self._denials.get(path.rpartition("/")[2], self._denials["other"])


async def _deny(request: object, context: RpcContext) -> None:
    raise StatusError(
        grpc.StatusCode.UNAUTHENTICATED, "this server needs a token that it knows, as `authorization: Bearer <token>`"
    )


def _read_tokens(path: Path) -> frozenset[bytes]:
    lines = (line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines())
    return frozenset(_hash(line) for line in lines if line and not line.startswith("#"))


def _hash(token: str) -> bytes:
    """Comparing hashes takes a time that says nothing about how much of a guess was right."""
    return hashlib.sha256(token.strip().encode(errors="replace")).digest()
