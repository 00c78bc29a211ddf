"""Options that several commands share, each group declared once as a dataclass."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from modelkiln.errors import FileError, InvalidRequestError
from modelkiln.files import CONFIG_NAME, check_not_an_input, file_errors
from modelkiln.mesh import read_mesh
from modelkiln.private_server import PrivateOptions, choose_server
from modelkiln.settings import Settings, parse_size, user_path

if TYPE_CHECKING:
    from modelkiln import requests
    from modelkiln.client import Client
    from modelkiln.report_data import Diagnostic

Value = TypeVar("Value")
Dtype = StrEnum("Dtype", ["FLOAT32", "BFLOAT16", "FLOAT16", "FLOAT64"])


SPEC_HELP = "A file, a Hugging Face folder, hf://OWNER/NAME, a preset's name, or - for standard input."
_DTYPE_HELP = "Of the weights: float32 (the default), bfloat16, float16 or float64."
SpecArgument = Annotated[str, typer.Argument(metavar="SPEC", help=SPEC_HELP, show_default=False)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DtypeOption = Annotated[Dtype | None, typer.Option(metavar="DTYPE", help=_DTYPE_HELP)]
SizeOption = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=N", help="Give symbols values, and check the constraints: B=8,T=2048."),
]
MeshOption = Annotated[
    list[str] | None,
    typer.Option("--mesh", metavar="AXIS=N", help="Ranks of FSDP2, tensor and pipeline parallelism: dp=8,tp=2,pp=2."),
]


def _server_option(variable: str | None, metavar: str | None, help: str, *names: str) -> Any:
    return typer.Option(*names, envvar=variable, metavar=metavar, help=help, rich_help_panel="Server")


@dataclass(frozen=True)
class ServerOptions:
    server: Annotated[
        str | None, _server_option("MODELKILN_SERVER", "HOST:PORT", "With none, a private server is started.")
    ] = None
    token: Annotated[str | None, _server_option("MODELKILN_TOKEN", "TEXT", "A bearer token.", "--token")] = None
    tls: Annotated[bool, _server_option("MODELKILN_TLS", None, "Use TLS; a certificate implies it.", "--tls")] = False
    ca_cert: Annotated[Path | None, _server_option("MODELKILN_CA_CERT", "FILE", "The authority to trust.")] = None
    client_cert: Annotated[Path | None, _server_option("MODELKILN_CLIENT_CERT", "FILE", "For mutual TLS.")] = None
    client_key: Annotated[Path | None, _server_option("MODELKILN_CLIENT_KEY", "FILE", "For mutual TLS.")] = None
    timeout: Annotated[float | None, _server_option("MODELKILN_TIMEOUT", "SECONDS", "Give up after this long.")] = None
    retries: Annotated[int | None, _server_option("MODELKILN_RETRIES", "N", "If it cannot be reached; 6.")] = None
    local_cache: Annotated[
        Path | None, _server_option("MODELKILN_LOCAL_CACHE", "DIR", "Share downloads with this host's processes.")
    ] = None
    max_local_cache_bytes: Annotated[
        str | None, _server_option("MODELKILN_MAX_LOCAL_CACHE_BYTES", "SIZE", "Past this it evicts; 64GiB.")
    ] = None
    cache_dir: Annotated[
        Path | None, _server_option("MODELKILN_CACHE_DIR", "DIR", "Where a private server keeps its builds.")
    ] = None
    allow_factory: Annotated[
        list[str] | None, _server_option(None, "MODULE:CLASS", "Let a private server import this class.")
    ] = None
    allow_model: Annotated[
        list[str] | None, _server_option(None, "ID|FOLDER", "Let a private server use this Hugging Face model.")
    ] = None

    def connect(self) -> "Client":
        given = dataclasses.asdict(self)
        private = PrivateOptions(
            given.pop("cache_dir"), given.pop("allow_factory") or (), given.pop("allow_model") or ()
        )
        try:
            server = choose_server(Settings.resolve(**given), private)
        except InvalidRequestError as error:
            raise typer.BadParameter(error.message) from None
        # gRPC's own log would only repeat, less clearly, what the client's errors say.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        from modelkiln.client import Client  # Only now, so that gRPC loads while a private server does.

        given["server"] = server
        return Client(**given)


@dataclass(frozen=True)
class SpecOptions:
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a param, or a node's: depth=4, head.out_features=10."),
    ] = None
    libraries: Annotated[
        list[str] | None, typer.Option("--library", metavar="FILE", help="A file of blocks that the spec uses.")
    ] = None

    def arguments(self) -> "requests.SourceOptions":
        from modelkiln.requests import YamlText

        overrides = parse_pairs("--set", "KEY=VALUE", self.overrides)
        return {"overrides": {key: YamlText(text) for key, text in overrides.items()}, "libraries": self.libraries}

    def check_output(self, output: Path, spec: str) -> None:
        """Refuses an output that is the spec or one of the libraries."""
        inputs = {user_path(library): "library" for library in self.libraries or ()}
        path = user_path("/dev/stdin" if spec == "-" else spec)
        check_not_an_input(output, inputs | dict.fromkeys([path, path / CONFIG_NAME], "spec"))


def read_spec(argument: str) -> "requests.Spec":
    from modelkiln.requests import Document

    if not argument:  # Usually a shell variable that is not set.
        raise FileError("cannot read the spec: its name is empty")
    if argument != "-":
        return argument
    if sys.stdin is None:
        raise FileError("cannot read <stdin>: it is closed")
    with file_errors("read", Path("<stdin>")):
        return Document(sys.stdin.buffer.read(), "<stdin>")


def folder_error(argument: str, diagnostics: Iterable["Diagnostic"]) -> FileError | None:
    """A folder with no config does not hide the preset of its name, so only the server can tell what was meant."""
    names_no_preset = any(found.code == "unknown-type" and not found.node and not found.file for found in diagnostics)
    if names_no_preset and os.path.isdir(user_path(argument)):  # noqa: PTH112 - Path raises on a name that is too long
        return FileError(f"{argument} is a folder with no {CONFIG_NAME}, and no preset's name: name a file in it")
    return None


def only_one(option: str, values: list[Value] | None, hint: str) -> Value | None:
    """For an option that holds data. typer would keep the last of several, and silently drop the others."""
    if not values:
        return None
    first, *others = dict.fromkeys(values)
    if others:
        raise typer.BadParameter(f"it takes one, and was given {first} and {others[0]}: {hint}", param_hint=option)
    return first


def parse_pairs(option: str, form: str, texts: Iterable[str] | None, *, may_be_blank: bool = False) -> dict[str, str]:
    """The last of those with the same key counts, and keeps its position: overrides are applied in order.

    `may_be_blank` allows an empty key.
    """
    pairs: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals or not (key.strip() or may_be_blank):
            raise typer.BadParameter(f"expected {form}, not {text!r}", param_hint=option)
        pairs.pop(key.strip(), None)
        pairs[key.strip()] = value
    return pairs


def parse_sizes(texts: Iterable[str] | None) -> dict[str, int]:
    pairs = parse_pairs("--size", "NAME=N", (part for text in texts or () for part in text.split(",")))
    for name, size in pairs.items():
        if not (size.strip().isdecimal() and len(size) < 19):
            raise typer.BadParameter(f"{name} must be a whole number, not {size!r}", param_hint="--size")
    return {name: int(size) for name, size in pairs.items()}


def parse_bytes(option: str, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(f"it must be {error}", param_hint=option) from None


def parse_mesh(texts: Iterable[str] | None) -> dict[str, int]:
    try:
        return read_mesh(",".join(texts) if texts else None)
    except InvalidRequestError as error:
        raise typer.BadParameter(error.message, param_hint="--mesh") from None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each parameter that is a dataclass, and hands the command the dataclass."""
    own = inspect.signature(command, eval_str=True).parameters
    groups = {name: each.annotation for name, each in own.items() if dataclasses.is_dataclass(each.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}  # type: ignore[arg-type]
    flat = [each for name, each in own.items() if name not in groups]
    flat += [field for group in fields.values() for field in group.values()]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        built = {name: group(**{field: values.pop(field) for field in fields[name]}) for name, group in groups.items()}  # type: ignore[operator]
        command(**values, **built)

    run.__signature__ = inspect.Signature(each.replace(kind=each.KEYWORD_ONLY) for each in flat)  # type: ignore
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run
