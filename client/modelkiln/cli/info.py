"""`modelkiln info`: a server's versions, formats and limits."""

from dataclasses import asdict

from modelkiln.cli.options import JsonOption, ServerOptions
from modelkiln.cli.output import print_json, print_line


def info(server: ServerOptions, as_json: JsonOption = False) -> None:
    """Show a server's versions, formats and limits."""
    with server.connect() as kiln:
        found = kiln.server_info()
    if as_json:
        print_json(asdict(found))
        return
    print_line(f"versions: {', '.join(f'{package} {version}' for package, version in sorted(found.versions.items()))}")
    print_line(f"formats:  {', '.join(found.formats)}")
    for name, reason in sorted(found.unavailable_formats.items()):
        print_line(f"  not {name}: {reason}")
    print_line(f"dtypes:   {', '.join(found.dtypes)}")
    print_line("limits:")
    for name, limit in sorted(found.limits.items()):
        print_line(f"  {name}: {limit:,}")
