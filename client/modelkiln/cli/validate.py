"""`modelkiln validate`: checks specs and prints their diagnostics."""

from typing import Annotated

import typer

from modelkiln.cli import options
from modelkiln.cli.options import SPEC_HELP, DtypeOption, JsonOption, MeshOption, ServerOptions, SizeOption, SpecOptions
from modelkiln.cli.output import print_diagnostics, print_json, print_line
from modelkiln.errors import FileError, InvalidRequestError
from modelkiln.report import Diagnostic, Report
from modelkiln.text import format_bytes, plural


def validate(
    specs: Annotated[list[str], typer.Argument(metavar="SPEC", help=SPEC_HELP, show_default=False)],
    source: SpecOptions,
    server: ServerOptions,
    size: SizeOption = None,
    dtype: DtypeOption = None,
    mesh: MeshOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check specs, and report every mistake in them.

    With --mesh tp=N, check the tensor-parallel plan for that many ranks too.
    """
    if specs.count("-") > 1:
        raise typer.BadParameter("standard input can be read only once", param_hint="SPEC")
    sizes, ranks, all_valid = options.parse_sizes(size), options.parse_mesh(mesh), True
    with server.connect() as kiln:
        arguments = source.arguments()
        for spec in specs:
            try:
                report = kiln.validate(
                    options.read_spec(spec), sizes=sizes, dtype=dtype, mesh=ranks, nodes=as_json, **arguments
                )
                if folder := options.folder_error(spec, report.diagnostics):
                    raise folder
            except (FileError, InvalidRequestError) as error:  # The other files are still worth checking.
                code = "unreadable-file" if isinstance(error, FileError) else "invalid-request"
                report = Report(valid=False, diagnostics=[Diagnostic("error", code, error.message)])
            all_valid &= report.valid
            if as_json:
                print_json({"file": spec, **report.to_dict()})
            else:
                _print_report("<stdin>" if spec == "-" else spec, report, ranks.get("tp", 1))
    if not all_valid:
        raise typer.Exit(1)


def _print_report(name: str, report: Report, degree: int) -> None:
    print_diagnostics(report.diagnostics, err=False)
    if not report.valid:
        if len(report.diagnostics) > 1:
            print_line(f"{name}: {plural(len(report.errors), 'error')}")
        return
    print_line(f"{name}: valid, {plural(report.parameter_count, 'parameter')} ({format_bytes(report.weight_bytes)})")
    if report.active_parameter_count < report.parameter_count:
        print_line(f"  active {plural(report.active_parameter_count, 'parameter')} for each token")
    if report.frozen_parameter_count:
        print_line(f"  frozen {plural(report.frozen_parameter_count, 'parameter')}")
    for label, tensors in (("input ", report.inputs), ("output", report.outputs)):
        for tensor in tensors:
            print_line(f"  {label} {tensor.name}: {tensor}{' (optional)' if tensor.optional else ''}")
    for constraint in report.constraints:
        print_line(f"  needs  {constraint}")
    if degree > 1:
        print_line(f"  splits among {degree} ranks")
