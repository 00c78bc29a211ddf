"""`modelkiln compile`: builds a model and writes its files."""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from modelkiln.cli import options
from modelkiln.cli.checkpoint_options import CheckpointOptions
from modelkiln.cli.options import SPEC_HELP, DtypeOption, JsonOption, ServerOptions, SpecOptions
from modelkiln.cli.output import print_diagnostics, print_json, print_line, progress_bars, reporting_failure
from modelkiln.settings import user_path
from modelkiln.text import format_bytes, plural

if TYPE_CHECKING:
    from modelkiln.result import CompileResult

_FILE_FIELDS = ("name", "format", "digest", "size_bytes")


Mode = StrEnum("Mode", ["TRAIN", "EVAL"])
Format = StrEnum(
    "Format", ["SAFETENSORS", "TORCHSCRIPT", "PT2", "ONNX", "PYTHON", "RECIPE", "HUGGINGFACE", "SHARDED_SAFETENSORS"]
)
_FORMAT_HELP = f"Any of {', '.join(Format)}; the first by default. Repeatable."


def compile_spec(
    spec: Annotated[
        str,
        typer.Argument(metavar="SPEC", help=f"{SPEC_HELP} Or a manifest's digest."),
    ],
    source: SpecOptions,
    checkpoint: CheckpointOptions,
    server: ServerOptions,
    formats: Annotated[list[Format] | None, typer.Option("--format", "-f", metavar="FORMAT", help=_FORMAT_HELP)] = None,
    outputs: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", metavar="DIR", parser=user_path, help="Where to write; out by default."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The same seed gives the same weights; 0 by default.")
    ] = None,
    dtype: DtypeOption = None,
    mode: Annotated[Mode | None, typer.Option(help="For formats that fix one; eval by default.")] = None,
    check_inputs: Annotated[
        bool, typer.Option("--check-inputs", help="Make the module name any input that breaks its contract.")
    ] = False,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of each file of a sharded format; 5GB by default.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Build or export a model: write it as safetensors, a Hugging Face folder, ONNX, Python and so on."""
    output = options.only_one("--output", outputs, "copy the folder afterwards") or Path("out")
    if seed is not None and not 0 <= seed < 2**64:
        raise typer.BadParameter(f"{seed} is not from 0 to 2**64 - 1", param_hint="--seed")
    shard_bytes = options.parse_bytes("--max-shard-size", max_shard_size)
    if str(output) == "-":
        raise typer.BadParameter("it takes a folder, since a build has several files", param_hint="--output")
    weights = checkpoint.arguments(spec)
    seeding: dict[str, Any] = {} if seed is None else {"seed": seed}  # A digest takes none, not even 0.
    with reporting_failure(spec, as_json), server.connect() as kiln, progress_bars() as progress:
        result = kiln.compile(
            options.read_spec(spec),
            formats,
            output=output,
            progress=progress,
            dtype=dtype,
            mode=mode,
            check_inputs=check_inputs,
            max_shard_bytes=shard_bytes,
            **weights,
            **seeding,
            **source.arguments(),
        )
    print_diagnostics([*result.warnings, *result.failures])
    if as_json:
        print_json({"file": spec, **_describe(result)})
    else:
        _print_result(result)
    if result.failures:
        raise typer.Exit(1)


def _describe(result: "CompileResult") -> dict[str, Any]:
    manifest, paths = result.manifest, {path.name: str(path) for path in result.paths}
    saved = [file for file in manifest.files if file.name in paths]
    return {
        "ok": not result.failures,
        "cache_hit": result.cache_hit,
        "manifest_digest": manifest.digest,
        "parameter_count": manifest.parameter_count,
        "files": [{"path": paths[file.name], **{key: getattr(file, key) for key in _FILE_FIELDS}} for file in saved],
        "diagnostics": list(map(asdict, [*result.warnings, *result.failures])),
    }


def _print_result(result: "CompileResult") -> None:
    manifest = result.manifest
    width = max(len(str(path)) for path in result.paths)
    for path in result.paths:
        print_line(f"{path!s:{width}}  {format_bytes(path.stat().st_size):>9}")
    origin = "from the cache" if result.cache_hit else "built"
    print_line(f"{plural(manifest.parameter_count, 'parameter')}, {origin}; manifest {manifest.digest}")
