"""The `modelkiln library` command, which edits the list of library folders that this user's servers read."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from modelkiln.settings import full_path
from modelkiln.text import plural, printable
from modelkiln_service.folders import user_cache_dir
from modelkiln_service.registry import LibraryStatus, Registry, RegistrySettings
from modelkiln_service.registry.libraries.discovery import locate_folder, read_library_list
from modelkiln_service.registry.probe_cache import replace_file
from modelkiln_service.registry.settings import user_library_list


def add(folder: Path, folders: list[Path], timeout_seconds: int) -> None:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder\n  hint: for one file of blocks, pass --library FILE to a command")
    status = next(each for each in _statuses([*folders, folder], timeout_seconds) if each.name == str(folder))
    if status.error:
        raise ValueError(f"{folder} was not added: {status.error}")
    _write([*folders, folder])
    print(f"added {_line(status)}")
    if not locate_folder(folder).roots:
        print(
            "note: it holds no Python or YAML file, and a folder within counts only with an __init__.py",
            file=sys.stderr,
        )


def remove(folder: Path, folders: list[Path]) -> None:
    if folder not in folders:
        raise ValueError(f"{folder} is not among the folders added\n  hint: `modelkiln library list` shows them")
    _write([each for each in folders if each != folder])
    print(f"removed {folder}")


def show(folders: list[Path], timeout_seconds: int, *, as_json: bool) -> None:
    statuses = _statuses(folders, timeout_seconds)
    for status in statuses:
        print(json.dumps(status._asdict()) if as_json else _line(status))
    if not statuses:
        print("no libraries: install one with pip, or add a folder with `modelkiln library add`", file=sys.stderr)


def _statuses(folders: list[Path], timeout_seconds: int) -> list[LibraryStatus]:
    settings = RegistrySettings(user_cache_dir(os.environ), tuple(folders), import_timeout_seconds=timeout_seconds)
    return Registry(settings, may_import=True).libraries()


def _line(status: LibraryStatus) -> str:
    state = f"set aside: {status.error}" if status.error else plural(status.component_count, "component")
    return printable(f"{status.name}: {state}")


def _write(folders: list[Path]) -> None:
    listing = {"version": 1, "folders": [str(folder) for folder in dict.fromkeys(folders)]}
    replace_file(user_library_list(), json.dumps(listing, indent=2) + "\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="modelkiln library",
        description="Folders of Python layers, blocks and presets, for the servers that this user runs.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    adding = commands.add_parser("add", help="Trust a folder, and import it.")
    for command in (adding, commands.add_parser("remove", help="Stop using a folder.")):
        command.add_argument("folder", metavar="PATH", type=lambda text: full_path(text).resolve())
    listing = commands.add_parser("list", help="Show the folders and the installed libraries, with any errors.")
    listing.add_argument("--json", action="store_true", help="Print a line of JSON for each library.")
    for command in (adding, listing):
        command.add_argument(
            "--import-timeout-seconds",
            type=int,
            metavar="N",
            default=os.environ.get("MODELKILN_IMPORT_TIMEOUT_SECONDS")
            or int(RegistrySettings().import_timeout_seconds),
            help="The longest that a library may take to import.",
        )
    return parser


def main() -> int:
    arguments = _parser().parse_args()
    try:
        folders = read_library_list(user_library_list())
        if arguments.command == "list":
            show(folders, arguments.import_timeout_seconds, as_json=arguments.json)
        elif arguments.command == "add":
            add(arguments.folder, folders, arguments.import_timeout_seconds)
        else:
            remove(arguments.folder, folders)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
