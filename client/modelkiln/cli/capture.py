"""`modelkiln capture`: writes the spec of a torch module, once it has compared the two."""

from __future__ import annotations

import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from modelkiln.cli.convert import notation_of
from modelkiln.cli.options import ServerOptions, only_one, parse_sizes
from modelkiln.cli.output import print_diagnostics, print_line, write
from modelkiln.cli.user_objects import import_object, split_reference, user_errors
from modelkiln.errors import CaptureError, InvalidSpecError, ModelkilnError
from modelkiln.files import check_not_an_input, write_file
from modelkiln.settings import user_path
from modelkiln.text import plural

if TYPE_CHECKING:
    from modelkiln.capturing.capture import Capture
    from modelkiln.client import Client

_INPUT = re.compile(r"\s*(\w+)\s*=\s*(\w*)\s*\[([\w\s,]*)\]\s*")
_MAX_DIFFERENCES = 10
_MODULE_HELP = "A torch module, or a class or function that builds one: my_pkg.models:build, or models.py:Net."


def capture(
    module: Annotated[str, typer.Argument(metavar="MODULE:NAME", help=_MODULE_HELP, show_default=False)],
    server: ServerOptions,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="NAME=TYPE",
            help="An argument of forward: 'image=float32[B,3,H,W]'. With none, only the weights are captured.",
        ),
    ] = None,
    inits: Annotated[
        list[str] | None,
        typer.Option("--init", metavar="MODULE:FUNCTION", help="A function that initialises the module's weights."),
    ] = None,
    size: Annotated[
        list[str] | None, typer.Option("--size", metavar="NAME=N", help="The value to trace a symbol at: H=224.")
    ] = None,
    plugins: Annotated[
        list[str] | None,
        typer.Option(
            "--plugin", metavar="PATTERN_OR_CLASS", help="Submodules to leave as plugins: 'layers.*.router', or Router."
        ),
    ] = None,
    no_compare: Annotated[bool, typer.Option("--no-compare", help="Do not compare the spec with the module.")] = False,
    outputs: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", metavar="FILE", parser=user_path, help="Standard output by default."),
    ] = None,
) -> None:
    """Write a torch module as a spec."""
    output = only_one("--output", outputs, "capture once for each file")
    file = None if str(output) == "-" else output
    init = only_one("--init", inits, "name a function that calls both")
    references = [split_reference(module, "MODULE:NAME"), *([split_reference(init, "--init")] if init else [])]
    types, sizes = _parse_inputs(inputs or []), parse_sizes(size)
    # What the user's code prints must not end up in the spec.
    with server.connect() as kiln, redirect_stdout(sys.stderr):
        objects, files = zip(*(import_object(*each) for each in references), strict=True)
        if file:
            check_not_an_input(file, {each: "module" for each in files if each})
        source, initialise = objects[0], objects[1] if init else None
        captured = _capture(
            kiln, module, source, types or None, init=initialise, sizes=sizes or None, plugins=plugins or ()
        )
        conversion = kiln.convert(captured, notation_of(file))
        print_diagnostics(conversion.warnings)
        if not no_compare:
            with user_errors(f"cannot build {module}"):
                original = _original(source, initialise, with_values=bool(types))
            _compare(kiln, original, conversion.text, captured)
    if file:
        write_file(file, conversion.text.encode())
    else:
        write(conversion.text.encode())


def _parse_inputs(texts: list[str]) -> dict[str, dict[str, Any]]:
    inputs: dict[str, dict[str, Any]] = {}
    for text in texts:
        found = _INPUT.fullmatch(text)
        sizes = [each.strip() for each in found[3].split(",")] if found and found[3].strip() else []
        if not found or not all(each.isidentifier() or (each.isdecimal() and len(each) < 19) for each in sizes):
            raise typer.BadParameter(f"expected a form like 'x=float32[B,16]', not {text!r}", param_hint="--input")
        if found[1] in inputs:
            raise typer.BadParameter(f"{found[1]} is given twice", param_hint="--input")
        inputs[found[1]] = {"shape": [int(each) if each.isdecimal() else each for each in sizes]}
        if found[2]:
            inputs[found[1]]["dtype"] = found[2]
    return inputs


def _capture(kiln: Client, name: str, *arguments: Any, **options: Any) -> Capture:
    """If the client finds obstacles, the server still reads the rest, so that all are reported at once."""
    import modelkiln

    try:
        with user_errors(f"cannot capture {name}"):
            return modelkiln.capture(*arguments, **options)
    except CaptureError as error:
        if error.capture is None:
            raise
        try:
            more = kiln.validate(error.capture).errors
        except ModelkilnError as failure:
            print_line(f"note: the server could not look for more obstacles: {failure.message}", err=True)
            more = []
        known = {(each.file, each.line, each.message) for each in error.diagnostics}
        new = [each for each in dict.fromkeys(more) if (each.file, each.line, each.message) not in known]
        raise InvalidSpecError(error.message, [*error.diagnostics, *new]) from None


def _original(source: Any, init: Any, *, with_values: bool) -> Any:
    """The module to compare with. It is built on the meta device if its values are not wanted, or would not fit."""
    import torch

    from modelkiln.capturing.comparison import lacks_memory
    from modelkiln.capturing.initialisers import built

    if isinstance(source, torch.nn.Module):
        return source
    module = built(source, init).module
    if with_values and not lacks_memory(module):
        module = source()
        if init:  # It may also make buffers that no state dict holds.
            with torch.no_grad():
                init(module)
    return module


def _compare(kiln: Client, original: Any, text: str, captured: Capture) -> None:
    from modelkiln.capturing.comparison import at_sizes, compare, is_on_meta, lacks_memory
    from modelkiln.capturing.module_tree import ModuleTree
    from modelkiln.report_data import Diagnostic
    from modelkiln.requests import Document

    spec, dtype = Document(text, "the captured spec"), ModuleTree(original).dtype
    report = kiln.validate(spec, dtype=dtype)
    on_meta = not report.outputs or is_on_meta(original) or lacks_memory(original)
    compiled = kiln.load(spec, dtype=dtype, device="meta" if on_meta else "cpu")
    found = compare(original, compiled, report, captured.sizes)
    print_diagnostics(Diagnostic("warning", "not-compared", note) for note in found.notes)
    if found.differences:
        shown, hidden = found.differences[:_MAX_DIFFERENCES], found.differences[_MAX_DIFFERENCES:]
        notes = (*shown, *([f"and {len(hidden):,} more"] if hidden else []))
        message, hint = "the spec does not match the module, so it was not written", "--no-compare writes it to look at"
        raise InvalidSpecError(message, [Diagnostic("error", "capture-mismatch", message, hint=hint, notes=notes)])
    values = f", and the same results at {' and at '.join(map(at_sizes, found.sizes))}" if found.sizes else ""
    print_line(f"compared with the module: the same {plural(len(original.state_dict()), 'key')}{values}", err=True)
