"""The indexer's entry point: imports one library, and writes its layers and nn.Module classes to a JSON file.

A library's import-time code runs here first, where it can hang or crash without harming the server.
"""

from __future__ import annotations

import faulthandler
import importlib.util
import json
import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.indexer.registration import RegistrationError, describe_layers
from modelkiln_service.registry.libraries.discovery import Location, is_library_module
from modelkiln_service.registry.libraries.import_hook import make_importable
from modelkiln_service.registry.probe_cache import replace_file

_GRACE_SECONDS = 5


def index(location: Location) -> dict[str, Any]:
    make_importable(location)
    layers, factories = [], []
    for module in [module for name in location.modules for module in _import_all(name, location)]:
        for name, member in list(vars(module).items()):
            if not isinstance(member, type) or str(member.__module__).partition(".")[0] not in location.packages:
                continue
            if _is_module_class(member) and not name.startswith("_"):
                factories.append(f"{module.__name__}:{name}")
            layers.append(member)
    return {
        "layers": [description for member in dict.fromkeys(layers) for description in describe_layers(member)],
        "factories": sorted(set(factories)),
    }


def _import_all(name: str, location: Location) -> Iterator[ModuleType]:
    found = importlib.util.find_spec(name) if location.is_folder and "." not in name else None
    if found and not any(Path(found.origin or "").is_relative_to(root) for root in location.roots):
        raise RegistrationError(f"its module {name} has the name of one that is installed: rename it")
    module = importlib.import_module(name)
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if is_library_module(child.name):
            yield from _import_all(f"{name}.{child.name}", location)


def _is_module_class(member: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(member, torch.nn.Module)


def main(task: dict[str, Any]) -> None:
    # The server ends this process when its time is up. This is in case the server is gone by then.
    faulthandler.dump_traceback_later(task["timeout_seconds"] + _GRACE_SECONDS, exit=True)
    sys.path[:] = task["path"]
    location = Location("", tuple(task["modules"]), tuple(map(Path, task["roots"])), task["is_folder"])
    try:
        text = json.dumps(index(location), allow_nan=False)
    except RegistrationError as error:
        text = json.dumps({"error": str(error)})
    except BaseException as error:
        text = json.dumps({"error": summary(error, location.packages)})
    replace_file(Path(task["result"]), text)
    # A thread that the library started would hold up an ordinary exit.
    os._exit(0)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
