"""Parsers for the values of settings. A parser raises ValueError with what it expected."""

import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.settings import full_path, parse_size

_TRUTHS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_LOG_LEVELS = ("debug", "info", "warning", "error")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def _address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("HOST:PORT, such as 127.0.0.1:50051")
    return Address(host.strip("[]"), int(port))


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 1 << 63:
            raise ValueError(f"a whole number, {least} or more")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text):
        raise ValueError("a number of seconds")
    return float(text)


def _switch(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError("true or false")
    return _TRUTHS[text.lower()]


def _log_level(text: str) -> str:
    if text.lower() not in _LOG_LEVELS:
        raise ValueError(f"one of {', '.join(_LOG_LEVELS)}")
    return text.lower()


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (name.strip() for name in text.split(","))))


def _paths(text: str) -> tuple[Path, ...]:
    return tuple(map(full_path, _names(text)))


class ValueType(NamedTuple):
    parse: Callable[[str], Any]
    placeholder: str
    is_list: bool = False
    """Its flag may be repeated, and its values separated by commas."""


ADDRESS, URL, LEVEL = ValueType(_address, "HOST:PORT"), ValueType(str, "URL"), ValueType(_log_level, "LEVEL")
FILE, FOLDER, SWITCH = ValueType(full_path, "FILE"), ValueType(full_path, "DIR"), ValueType(_switch, "")
BYTES, SECONDS = ValueType(parse_size, "SIZE"), ValueType(_seconds, "SECONDS")
COUNT, POSITIVE = ValueType(_whole(0), "N"), ValueType(_whole(1), "N")
NAMES, PATHS = ValueType(_names, "NAME", is_list=True), ValueType(_paths, "PATH", is_list=True)
