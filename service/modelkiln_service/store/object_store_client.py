"""obstore's HTTP clients for one object store, with our timeouts where the environment sets none."""

from __future__ import annotations

import os
from typing import Any

_VARIABLE_PREFIXES = {"s3": "AWS_", "s3a": "AWS_", "gs": "GOOGLE_"} | dict.fromkeys(
    ("az", "adl", "azure", "abfs", "abfss"), "AZURE_"
)
_HTTP_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "default_content_type", "randomize_addresses", "user_agent"),
    *("connect_timeout", "read_timeout", "timeout", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("http1_only", "http2_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
    *("http2_keep_alive_while_idle", "proxy_url", "proxy_ca_certificate", "proxy_excludes"),
)


def connect(url: str, **timeouts: str) -> Any:
    """obstore reads HTTP options from the environment only if it is given none, so they are passed on here."""
    from obstore import store

    if url.startswith("file:"):
        return store.from_url(url, mkdir=True)
    prefix = _VARIABLE_PREFIXES.get(url.partition(":")[0], "AWS_")
    given = {name: value for name in _HTTP_OPTIONS if (value := os.environ.get(prefix + name.upper()))}
    options: Any = {"allow_http": True, **timeouts, **given}
    return store.from_url(url, client_options=options)
