"""The HTTP proxy that gRPC takes from the environment. Its own errors do not say that it used one."""

from __future__ import annotations

import os
from contextlib import suppress
from ipaddress import ip_address, ip_network

_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXCEPTION_VARIABLES = ("no_grpc_proxy", "no_proxy")


def proxy_hint(target: str) -> str:
    """A line to follow an error about reaching `target`. Empty if gRPC goes there directly."""
    variable, exceptions = _first_set(_PROXY_VARIABLES), _first_set(_EXCEPTION_VARIABLES)
    scheme, _, proxy = os.environ.get(variable, "").partition("://")
    if scheme != "http" or target.startswith(("unix:", "unix-abstract:", "vsock:")):
        return ""
    host = target.rpartition("/")[2].rpartition(":")[0].removeprefix("ipv4:").strip("[]") or target
    if any(_covers(each.strip(), host) for each in os.environ.get(exceptions, "").split(",")):
        return ""
    without_password = proxy.rpartition("@")[2].rstrip("/")
    return (
        f"\n  hint: the call went through the proxy {without_password}, which {variable} names; "
        f"to go directly, add {host} to {exceptions or 'no_proxy'}"
    )


def _first_set(variables: tuple[str, ...]) -> str:
    return next((name for name in variables if name in os.environ), "")


def _covers(exception: str, host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host) in ip_network(exception, strict=False)
    return bool(exception) and f".{host}".lower().endswith(f".{exception.removeprefix('.')}".lower())
