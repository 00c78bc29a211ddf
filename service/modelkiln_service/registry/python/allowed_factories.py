"""The allowlist of Python classes that a request may name as a factory.

A name is looked up exactly as written. Nothing is imported to decide, and no attribute is followed: any test by prefix
would let `torch.nn.modules.module.torch.load` through.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from modelkiln_service import code
from modelkiln_service.catalog.component import Plugin
from modelkiln_service.diagnostics import Code, Problem, closest
from modelkiln_service.registry.installed import installed_version
from modelkiln_service.registry.libraries import discovery
from modelkiln_service.registry.plugin_manager import PluginManager

TORCH_CLASSES = Path(__file__).with_name("torch_classes.json")
"""Written by scripts/generate-torch-classes."""

# Too large to read for a fingerprint, and released under version numbers that can be trusted.
_KNOWN_BY_VERSION = {"torch": "torch", "transformers": "transformers", "torch_geometric": "torch-geometric"}


def normalised(factory: str) -> str:
    """`module:name`, which MLnode writes as `module.name`."""
    return factory if ":" in factory else ":".join(factory.rsplit(".", 1))


@cache
def catalog_factories() -> Mapping[str, list[str]]:
    """The torch classes that the catalog has, by each of their public names, with their positional arguments."""
    return {
        f"{module}:{factory.partition(':')[2]}": positional
        for factory, positional in json.loads(TORCH_CLASSES.read_bytes()).items()
        for module in ("torch.nn", "torch.nn.modules", factory.partition(":")[0])
    }


def allowed_source(manager: PluginManager, factory: str, param: str) -> Plugin:
    """The code that a factory outside the catalog belongs to, if the operator has allowed it."""
    module, _, name = factory.partition(":")
    allowed = [normalised(each) for each in manager.settings.allowed_factories]
    is_well_formed = all(map(code.is_identifier, [*module.split("."), name]))
    if not is_well_formed:
        message = f"has {param} {factory!r:.200}, which does not name a class"
        raise Problem(Code.FACTORY_NOT_ALLOWED, message, "write it as package.module:Class", param)
    package, libraries = module.partition(".")[0], manager.indexed_libraries()
    for library in libraries:
        if factory in library.factories and not library.error:
            return manager.use(library.location, module, library.fingerprint)
        if package in library.location.packages and library.error:
            raise library.problem()
    if factory in allowed:
        return _allowed_module(manager, module, param)
    known = [*allowed, *catalog_factories(), *(each for library in libraries for each in library.factories)]
    neighbours = {each.partition(":")[2]: each for each in reversed(known) if re.split("[.:]", each)[0] == package}
    likely = closest(name, neighbours)
    guess = f"did you mean {neighbours[likely]}? If not, " if likely else ""
    hint = f"{guess}an operator who trusts it can start the server with --allow-factory {factory:.200}"
    raise Problem(Code.FACTORY_NOT_ALLOWED, f"names {factory:.200}, which this server does not allow", hint, param)


def _allowed_module(manager: PluginManager, module: str, param: str) -> Plugin:
    package = module.partition(".")[0]
    if package in _KNOWN_BY_VERSION and (version := installed_version(_KNOWN_BY_VERSION[package])):
        return Plugin(_KNOWN_BY_VERSION[package], module, version)
    for library in manager.indexed_libraries():
        if package in library.location.packages:
            return manager.use(library.location, module, library.fingerprint)
    location = discovery.locate_modules(package, [package])
    if location.error:
        message = f"names a class in {module}, which is allowed, and is not installed on the server"
        raise Problem(Code.PLUGIN_FAILED, message, "install it, or put its folder on the server's PYTHONPATH", param)
    return manager.use(location, module, manager.watch(location, lambda: discovery.fingerprint(location)))
