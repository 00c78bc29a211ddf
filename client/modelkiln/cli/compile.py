"""`modelkiln compile`: builds a model and writes its files."""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from modelkiln.cli import options
from modelkiln.cli.options import DtypeOption, JsonOption, ServerOptions, SpecOptions
from modelkiln.cli.output import print_diagnostics, print_json, print_line, progress_bars
from modelkiln.errors import ModelkilnError
from modelkiln.settings import user_path
from modelkiln.text import format_bytes, plural

if TYPE_CHECKING:
    from modelkiln.result import CompileResult

_CHECKPOINT = "Trained weights"
_FILE_FIELDS = ("name", "format", "digest", "size_bytes")


Mode = StrEnum("Mode", ["TRAIN", "EVAL"])
Format = StrEnum("Format", ["SAFETENSORS", "TORCHSCRIPT", "PT2", "ONNX", "PYTHON", "RECIPE"])
_FORMAT_HELP = f"Any of {', '.join(Format)}; the first by default."


def compile_spec(
    spec: Annotated[
        str,
        typer.Argument(metavar="SPEC", help="A file, - for standard input, a preset's name, or a manifest's digest."),
    ],
    source: SpecOptions,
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
    checkpoints: Annotated[
        list[str] | None,
        typer.Option("--weights", metavar="FILE", help="A safetensors checkpoint to use.", rich_help_panel=_CHECKPOINT),
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Replace the start of its keys.", rich_help_panel=_CHECKPOINT),
    ] = None,
    partial: Annotated[
        bool,
        typer.Option("--partial", help="Seed what it lacks, and ignore what is extra.", rich_help_panel=_CHECKPOINT),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Build a model, and write its files and manifest.json."""
    output = options.only_one("--output", outputs, "copy the folder afterwards") or Path("out")
    weights = options.only_one("--weights", checkpoints, "merge the shards of a checkpoint into one file")
    if seed is not None and not 0 <= seed < 2**64:
        raise typer.BadParameter(f"{seed} is not from 0 to 2**64 - 1", param_hint="--seed")
    if weights is None and (rename or partial):
        raise typer.BadParameter("it needs --weights", param_hint="--rename" if rename else "--partial")
    if str(output) == "-":
        raise typer.BadParameter("it takes a folder, since a build has several files", param_hint="--output")
    renames = options.parse_pairs("--rename", "OLD=NEW", rename, may_be_blank=True)
    for old in renames:
        rules = [rule for rule in rename or () if rule.partition("=")[0].strip() == old]
        options.only_one("--rename", rules, "a prefix can have only one new name")
    seeding: dict[str, Any] = {} if seed is None else {"seed": seed}  # A digest takes none, not even 0.
    try:
        with server.connect() as kiln, progress_bars() as progress:
            result = kiln.compile(
                options.read_spec(spec),
                formats,
                output=output,
                progress=progress,
                dtype=dtype,
                mode=mode,
                check_inputs=check_inputs,
                weights=weights,
                renames=renames,
                partial=partial,
                **seeding,
                **source.arguments(),
            )
    except ModelkilnError as error:
        cause = options.folder_error(spec, error.diagnostics) or error
        if as_json:
            diagnostics = list(map(asdict, cause.diagnostics))
            print_json({"file": spec, "ok": False, "error": cause.message, "diagnostics": diagnostics})
        raise cause from None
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
    sizes = {file.name: file.size_bytes for file in manifest.files}
    width = max(len(str(path)) for path in result.paths)
    for path in result.paths:
        print_line(f"{path!s:{width}}  {format_bytes(sizes.get(path.name, len(manifest.content))):>9}")
    origin = "from the cache" if result.cache_hit else "built"
    print_line(f"{plural(manifest.parameter_count, 'parameter')}, {origin}; manifest {manifest.digest}")
