"""Client settings: address, token, TLS, timeout, retries and more. Each defaults to its MODELKILN_* variable."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from modelkiln.errors import InvalidRequestError

StrPath = str | os.PathLike[str]

_SIZE_WANTED = "a size, such as 1048576, 500MB or 20GiB"
_UNITS = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("i", 1024))
}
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
    max_local_cache_bytes: int = 64 << 30
    threads: int | None = None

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


def user_path(value: StrPath) -> Path:
    """Expands `~`. As in a shell, `./~` stays as it is, and so does `~name` if there is no such user."""
    path = Path(os.path.expanduser(value))  # noqa: PTH111 - Path.expanduser raises
    # Path drops the dot of `./~`, which would then be expanded if it were passed on.
    return path.absolute() if str(path).startswith("~") else path


def full_path(value: StrPath) -> Path:
    return user_path(value).absolute()


def parse_size(value: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgtp]i?)?b?", str(value).strip().lower())
    if not match or not 1 <= (size := float(match[1]) * _UNITS[match[2] or ""]) < 1 << 63:
        raise ValueError(_SIZE_WANTED)
    return int(size)


def _seconds(value: float | str) -> float:
    if not float(value) > 0:
        raise ValueError
    return float(value)


def _count(value: int | str, least: int = 0) -> int:
    if int(value) < least:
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
    "max_local_cache_bytes": (parse_size, _SIZE_WANTED),
    "threads": (lambda value: _count(value, 1), "a whole number, 1 or more"),
}
