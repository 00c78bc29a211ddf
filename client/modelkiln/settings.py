"""Client settings: address, token, TLS, timeout and retries. Each defaults to its MODELKILN_* variable."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from modelkiln.errors import InvalidRequestError

StrPath = str | os.PathLike[str]

_TRUTHS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    server: str | None = None
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    ca_cert: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None
    timeout: float | None = None
    retries: int = 6
    local_cache: Path | None = None

    @classmethod
    def resolve(cls, **given: Any) -> Self:
        values = {}
        for name, (parse, wanted) in _PARSERS.items():
            origin, value = name, given.get(name)
            if value is None:
                origin = f"MODELKILN_{name.upper()}"
                value = os.environ.get(origin) or None
            if value is not None:
                try:
                    values[name] = parse(value)
                except (KeyError, TypeError, ValueError):
                    raise InvalidRequestError(f"{origin} must be {wanted}") from None
        return cls(**values)

    def __post_init__(self) -> None:
        if (self.client_cert is None) != (self.client_key is None):
            raise InvalidRequestError("a client certificate and its key must be given together")

    @property
    def uses_tls(self) -> bool:
        return self.tls or self.ca_cert is not None or self.client_cert is not None


def _address(value: str) -> str:
    if not isinstance(value, str) or value.startswith(("http://", "https://")) or not value.strip().isprintable():
        raise ValueError
    # gRPC would keep the lower 16 bits, and so call another port.
    if (port := re.fullmatch(r"(?!unix[:-]).*:(\d+)", value.strip())) and int(port[1]) >= 1 << 16:
        raise ValueError
    return value.strip()


def _token(value: str) -> str:
    token = str(value).strip()  # A secret that was read from a file often ends with a newline.
    if not (token.isascii() and token.isprintable()):
        raise ValueError
    return token


def full_path(value: StrPath) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 - Path.expanduser raises


def _seconds(value: float | str) -> float:
    if not float(value) > 0:
        raise ValueError
    return float(value)


def _count(value: int | str) -> int:
    if int(value) < 0:
        raise ValueError
    return int(value)


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "server": (_address, "HOST:PORT, with no http:// or https:// and a port up to 65535"),
    "token": (_token, "one line of ASCII text"),
    "tls": (lambda value: _TRUTHS[str(value).lower()], "true or false"),
    "ca_cert": (full_path, "a path"),
    "client_cert": (full_path, "a path"),
    "client_key": (full_path, "a path"),
    "timeout": (_seconds, "a number of seconds above 0"),
    "retries": (_count, "a whole number, 0 or more"),
    "local_cache": (full_path, "a path"),
}
