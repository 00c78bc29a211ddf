"""Validation of a class that `@layer` decorates, and its description for the index."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from modelkiln.plugins import Contract, Declaration, LayerDefinition, declarations
from modelkiln_service import code
from modelkiln_service.catalog.component import Port
from modelkiln_service.diagnostics import suggest
from modelkiln_service.registry.python import signatures
from modelkiln_service.registry.python.contracts import DTYPES
from modelkiln_service.registry.roles import ROLES, Role

# A class may omit these from its constructor, and is then not passed them.
_OPTIONAL_ROLE_PARAMS = ("max_seq_len", "n_kv_heads", "dropout")
_PATH_FORMATS = ("path", "file-path", "directory-path")


class RegistrationError(Exception):
    """A mistake in a library, whose message is shown without a traceback."""


def describe_layers(target: type) -> Iterator[dict[str, Any]]:
    for declaration in declarations(target):
        try:
            yield _describe(target, declaration)
        except RegistrationError as error:
            raise RegistrationError(f"{declaration.name} ({target.__module__}:{target.__name__}) {error}") from None


def _describe(target: type, declaration: Declaration) -> dict[str, Any]:
    if not all(map(code.is_identifier, [*target.__module__.split("."), target.__name__])):
        raise RegistrationError("must have an ASCII name, in a module with an ASCII name")
    if getattr(sys.modules[target.__module__], target.__name__, None) is not target:
        raise RegistrationError("is not what its module has under that name, so a model could not import it")
    if declaration.role is not None and declaration.role not in ROLES:
        raise RegistrationError(f"has the unknown role {declaration.role}: {suggest(declaration.role, ROLES)}")
    role = ROLES.get(declaration.role or "")
    signature = forward = None
    if issubclass(target, LayerDefinition):
        schema = target.model_json_schema()
        _check_definition(schema, role)
    else:
        signature = signatures.describe(target)
        schema, forward = signature["schema"], tuple(Port(*port) for port in signature["ports"])
        if role:
            _check_class(schema, forward, role)
    inputs = _inputs(declaration, role, forward)
    outputs = dict(declaration.outputs or {"output": Contract()})
    shape = declaration.output_shape
    written = [*inputs.values(), *outputs.values()]
    _check_contracts(
        written if shape in (None, "unchanged") or callable(shape) else [*written, Contract(shape)], schema
    )
    return {
        "name": declaration.name,
        "version": declaration.version,
        "role": declaration.role,
        "module": target.__module__,
        "member": target.__name__,
        "doc": inspect.cleandoc(vars(target).get("__doc__") or ""),
        "schema": schema,
        "signature": signature,
        "inputs": {port: asdict(contract) for port, contract in inputs.items()},
        "outputs": {port: asdict(contract) for port, contract in outputs.items()},
        "names_outputs": declaration.outputs is not None,
        "output_shape": "function" if callable(shape) else shape,
    }


def _check_definition(schema: Mapping[str, Any], role: Role | None) -> None:
    if role and role.output_width and role.output_width not in schema["properties"]:
        raise RegistrationError(f"needs the field {role.output_width}, for the role {role.name}")
    if _takes_path(schema) or "device" in schema["properties"]:
        raise RegistrationError("has a field that is a path or a device, which a request may not choose")


def _takes_path(schema: object) -> bool:
    if isinstance(schema, Mapping):
        return schema.get("format") in _PATH_FORMATS or any(map(_takes_path, schema.values()))
    return isinstance(schema, list) and any(map(_takes_path, schema))


def _check_class(schema: Mapping[str, Any], forward: tuple[Port, ...], role: Role) -> None:
    missing = [name for name in role.params if name not in (*schema["properties"], *_OPTIONAL_ROLE_PARAMS)]
    if missing and not schema["additionalProperties"]:
        raise RegistrationError(f"must take {' and '.join(missing)} in its constructor, for the role {role.name}")
    always_given = sum(not port.optional for port in role.inputs)
    fits = sum(not port.optional for port in forward) <= always_given and len(role.inputs) <= len(forward)
    if forward != signatures.ANY_INPUTS and not fits:
        wanted = ", ".join(f"{port.name}=None" if port.optional else port.name for port in role.inputs)
        raise RegistrationError(f"must have forward(self, {wanted}), for the role {role.name}")


def _inputs(declaration: Declaration, role: Role | None, forward: tuple[Port, ...] | None) -> dict[str, Contract]:
    declared = dict(declaration.inputs or {})
    if role is None:
        ports = (Port("x"),) if forward in (None, signatures.ANY_INPUTS) else forward or ()
        return declared or {port.name: Contract(optional=port.optional) for port in ports}
    if unknown := set(declared) - {port.name for port in role.inputs}:
        raise RegistrationError(f"declares the input {min(unknown)}, which the role {role.name} does not have")
    contracts = {port: declared.get(port.name, Contract()) for port in role.inputs}
    return {port.name: Contract(each.shape, each.dtype, port.optional) for port, each in contracts.items()}


def _check_contracts(contracts: list[Contract], schema: Mapping[str, Any]) -> None:
    for contract in contracts:
        if contract.dtype is not None and contract.dtype not in DTYPES:
            raise RegistrationError(f"declares the unknown dtype {contract.dtype}: {suggest(contract.dtype, DTYPES)}")
        for size in contract.shape or ():
            if isinstance(size, str) and size.startswith("$") and size[1:] not in schema["properties"]:
                raise RegistrationError(f"declares the size {size}, and has no such param")
