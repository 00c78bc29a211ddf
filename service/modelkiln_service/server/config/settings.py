"""The server's settings, each declared once: its flag, its `MODELKILN_*` variable, its default and its help.

A flag beats its variable. argparse reads them because a private server starts for every command, and it imports in
a twentieth of the time of pydantic-settings.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from modelkiln import resources
from modelkiln_service.folders import user_cache_dir
from modelkiln_service.limits import Limits
from modelkiln_service.server.config.parsers import (
    ADDRESS,
    BYTES,
    COUNT,
    FILE,
    FOLDER,
    LEVEL,
    NAMES,
    PATHS,
    POSITIVE,
    SECONDS,
    SWITCH,
    URL,
    Address,
    ValueType,
)

_LOOPBACK = Address("127.0.0.1", 50051)
_BUILD_WORKERS = 2
_SHOWN_UNITS = {"PiB": 50, "GiB": 30, "MiB": 20}


class SettingsError(Exception):
    """A setting is invalid or cannot be applied, so the server does not start."""


@dataclass(frozen=True, slots=True)
class NetworkSettings:
    """Network settings: listen addresses, TLS, tokens and shutdown. A private server ignores all of these."""

    listen: Annotated[Address, ADDRESS, "Where to serve gRPC. Port 0 takes a free one."] = _LOOPBACK
    health_listen: Annotated[Address | None, ADDRESS, "A second port for health alone, without TLS."] = None
    metrics_listen: Annotated[Address | None, ADDRESS, "Where to serve Prometheus metrics."] = None
    tls_cert: Annotated[Path | None, FILE, "The server's certificate chain, as PEM. Reloaded on change."] = None
    tls_key: Annotated[Path | None, FILE, "Its private key, as PEM."] = None
    tls_client_ca: Annotated[Path | None, FILE, "Demand client certificates that these authorities signed."] = None
    tokens_file: Annotated[Path | None, FILE, "Bearer tokens to accept, one a line. Reloaded on change."] = None
    allow_insecure: Annotated[bool, SWITCH, "Listen beyond loopback with neither TLS nor tokens."] = False
    max_connection_age_seconds: Annotated[float, SECONDS, "When clients reconnect, and so find new replicas."] = 300
    shutdown_delay_seconds: Annotated[float, SECONDS, "How long after SIGTERM new calls are still taken."] = 0
    drain_seconds: Annotated[float, SECONDS, "How long calls in flight then have to finish."] = 25
    lease_seconds: Annotated[float, SECONDS, "How long a build that was handed out is safe from eviction."] = 300
    log_level: Annotated[str, LEVEL, "debug, info (a line for each call), warning or error."] = "info"


@dataclass(frozen=True, slots=True)
class Settings:
    cache_dir: Annotated[Path, FOLDER, "The disk cache, which servers on one machine may share.", "~/.cache/modelkiln"]
    worker_threads: Annotated[
        int, POSITIVE, "Threads for each build, and for all ReadTensors calls.", "the cores available"
    ]
    max_worker_memory_bytes: Annotated[int, BYTES, "What one worker may hold.", "80% of memory / build_workers"]
    max_total_worker_memory_bytes: Annotated[
        int, BYTES, "What all workers together may hold.", "80% of memory, or one worker's cap if that is more"
    ]
    max_cache_bytes: Annotated[int, BYTES, "What the disk cache may hold, files on their way in included."] = 20 << 30
    store: Annotated[str, URL, "An object store that replicas share, such as s3://bucket/prefix."] = ""
    build_workers: Annotated[int, POSITIVE, "How many builds run at once, each in its own process."] = _BUILD_WORKERS
    analysis_workers: Annotated[int, POSITIVE, "How many large specs are analysed at once, likewise."] = 2
    prewarm: Annotated[bool, SWITCH, "Keep a worker of each kind ready, the builder with torch imported."] = True
    max_queue: Annotated[int, COUNT, "Jobs that may wait for each kind of worker. More are told to retry."] = 64
    max_concurrent_calls: Annotated[int, POSITIVE, "Calls in flight, streams apart. More are told to retry."] = 512
    max_concurrent_streams: Annotated[int, POSITIVE, "Downloads and uploads in flight. More are told to retry."] = 1024
    max_stall_seconds: Annotated[int, POSITIVE, "How long a stream waits for a client to read or send."] = 60
    max_build_seconds: Annotated[int, POSITIVE, "The longest that a worker may spend on one job."] = 600
    library_folder: Annotated[tuple[Path, ...], PATHS, "A folder of blocks, presets or Python layers."] = ()
    allow_factory: Annotated[tuple[str, ...], NAMES, "A class that a spec may name, as module:Class."] = ()
    allow_model: Annotated[tuple[str, ...], NAMES, "A Hugging Face id, id@revision, owner/* or folder."] = ()
    import_timeout_seconds: Annotated[int, POSITIVE, "The longest that a library may take to import."] = 60

    limits: Limits = field(default_factory=Limits)
    network: NetworkSettings | None = None
    """None for a private server."""

    @property
    def lease_seconds(self) -> float:
        """A private server has no ranks to wait for."""
        return self.network.lease_seconds if self.network else 0

    @property
    def file_limits(self) -> dict[str, int]:
        """The settings that bound the size of one file."""
        return {"max_artifact_bytes": self.limits.max_artifact_bytes, "max_cache_bytes": self.max_cache_bytes}

    @property
    def advertised_limits(self) -> dict[str, int]:
        ours = (
            *("max_queue", "max_concurrent_calls", "max_concurrent_streams", "max_stall_seconds"),
            *("max_build_seconds", "max_worker_memory_bytes", "max_cache_bytes", "lease_seconds"),
        )
        return asdict(self.limits) | {name: int(getattr(self, name)) for name in ours}


class Option(NamedTuple):
    group: type
    name: str
    default: Any
    kind: ValueType
    meaning: str
    default_text: str = ""
    """For a default that depends on the machine."""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "MODELKILN_" + self.name.upper()

    @property
    def shown_default(self) -> str:
        if self.default_text or self.default in (None, "", ()):
            return self.default_text or "none"
        if self.kind is BYTES:
            return next(f"{self.default >> bits}{unit}" for unit, bits in _SHOWN_UNITS.items() if self.default >> bits)
        return str(self.default).lower()


_LIMITS = {
    "max_spec_bytes": (BYTES, "The size of a spec with its libraries."),
    "max_nodes": (POSITIVE, "Nodes in a model, after blocks and repeats are expanded."),
    "max_nesting": (POSITIVE, "Blocks within blocks, and lists or maps within a value."),
    "max_formula_chars": (POSITIVE, "The length of one formula."),
    "max_formula_depth": (POSITIVE, "Operations within operations, in one formula."),
    "max_value_items": (POSITIVE, "List items and characters that one formula or `$` value may produce."),
    "max_model_bytes": (BYTES, "A model's weights, even if only its source or recipe is asked for."),
    "max_artifact_bytes": (BYTES, "The size of one built or uploaded file."),
    "max_checkpoint_files": (POSITIVE, "Files in one checkpoint."),
    "max_header_bytes": (BYTES, "All the headers of a checkpoint that is not uploaded."),
    "max_torchscript_nodes": (POSITIVE, "Nodes in a model that is built as TorchScript."),
}

OPTIONS = [
    *(
        Option(group, each.name, each.default, *each.type.__metadata__)
        for group in (NetworkSettings, Settings)
        for each in fields(group)
        if hasattr(each.type, "__metadata__")
    ),
    *(Option(Limits, name, getattr(Limits(), name), *about) for name, about in _LIMITS.items()),
]


def read_settings(arguments: Sequence[str], environment: Mapping[str, str]) -> Settings:
    flags = _parser().parse_args(arguments)

    def given(group: type) -> dict[str, Any]:
        options = (option for option in OPTIONS if option.group is group)
        values = {option.name: _value(option, getattr(flags, option.name), environment) for option in options}
        return {name: value for name, value in values.items() if value is not None}

    values = given(Settings)
    values.setdefault("cache_dir", user_cache_dir(environment))
    values.setdefault("worker_threads", resources.cpu_count())
    total_bytes = resources.memory_bytes() * 4 // 5
    values.setdefault("max_worker_memory_bytes", total_bytes // values.get("build_workers", _BUILD_WORKERS))
    values.setdefault("max_total_worker_memory_bytes", max(total_bytes, values["max_worker_memory_bytes"]))
    if flags.private:
        values["prewarm"] = False
    else:
        values["network"] = _checked(NetworkSettings(**given(NetworkSettings)))
    return Settings(**values, limits=Limits(**given(Limits)))


def _value(option: Option, flag: list[str] | str | bool | None, environment: Mapping[str, str]) -> Any:
    if option.kind is FILE and isinstance(flag, list):
        flag, *others = dict.fromkeys(flag)
        if others:
            raise SettingsError(f"{option.flag} takes one file, and was given {flag} and {others[0]}")
    if flag is None:
        source, text = option.variable, environment.get(option.variable, "")
    else:
        source, text = option.flag, ",".join(flag) if isinstance(flag, list) else str(flag)
    try:
        return option.kind.parse(text.strip()) if text.strip() else None
    except ValueError as wanted:
        raise SettingsError(f"{source} wants {wanted}, and was given {text!r}") from None


def _checked(network: NetworkSettings) -> NetworkSettings:
    if bool(network.tls_cert) != bool(network.tls_key):
        raise SettingsError("--tls-cert and --tls-key go together: give both")
    if network.tls_client_ca and not network.tls_cert:
        raise SettingsError("--tls-client-ca needs the server's own certificate too: give --tls-cert and --tls-key")
    if not (network.listen.is_loopback or network.tls_cert or network.tokens_file or network.allow_insecure):
        raise SettingsError(
            f"anyone who can reach {network.listen} could use this server: give --tokens-file, or --tls-cert and "
            "--tls-key, or accept that with --allow-insecure"
        )
    return network


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="modelkiln serve",
        usage="%(prog)s [OPTIONS]",
        description="Runs the modelkiln server. Each option has a variable too: --cache-dir is MODELKILN_CACHE_DIR.",
        allow_abbrev=False,
    )
    for option in OPTIONS:
        meaning = f"{option.meaning} Default: {option.shown_default}.".replace("%", "%%")
        if option.kind is SWITCH:
            parser.add_argument(option.flag, action=argparse.BooleanOptionalAction, help=meaning)
        else:
            # Of several files, argparse would keep the last without a word.
            action = "append" if option.kind.is_list or option.kind is FILE else "store"
            parser.add_argument(option.flag, action=action, metavar=option.kind.placeholder, help=meaning)
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    return parser
