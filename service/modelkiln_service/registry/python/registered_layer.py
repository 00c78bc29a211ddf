"""A layer that a library registers with `@layer`, made from its record in the index."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from modelkiln_service import code
from modelkiln_service.catalog.component import Call, Component, InferContext, Port
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.registry.libraries.index import Library
from modelkiln_service.registry.plugin_manager import Host
from modelkiln_service.registry.python.argument_checks import check_arguments, check_plain
from modelkiln_service.registry.python.contracts import Binder
from modelkiln_service.registry.python.layer import PythonLayer, class_invocation
from modelkiln_service.registry.python.signatures import as_wanted, check_names, check_switches
from modelkiln_service.registry.records import ComponentRecord
from modelkiln_service.registry.roles import ROLES
from modelkiln_service.shapes import Shape, Symbolic, TensorType, format_shape


class Registered(PythonLayer):
    library: ClassVar[Library]
    record: ClassVar[Mapping[str, Any]]
    """As `registration` writes it. `signature` is that of a plain class, and None for a definition."""

    @classmethod
    def entry(cls, host: Host, library: Library, record: Mapping[str, Any]) -> ComponentRecord:
        name, version, role = record["name"], record["version"], record["role"]
        definition = cls.bound(
            host,
            f"{role}/{name}@{version}" if role else f"{name}@{version}",
            ROLES.get(role),
            __doc__=record["doc"],
            library=library,
            record=record,
            input_ports=tuple(Port(port, contract["optional"]) for port, contract in record["inputs"].items()),
            output_ports=tuple(record["outputs"]),
        )
        return ComponentRecord(name, definition, role, version, library.location.name)

    @classmethod
    def param_names(cls) -> Iterable[str]:
        return tuple(cls.record["schema"]["properties"])

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return dict(cls.record["schema"])

    @classmethod
    def configure(cls, params: Mapping[str, Any]) -> Component:
        schema, is_definition = cls.record["schema"], cls.record["signature"] is None
        unwanted = cls.role.params if cls.role and not schema.get("additionalProperties") else ()
        given = {name: params[name] for name in sorted(params) if name in schema["properties"] or name not in unwanted}
        check_names(schema, given)
        # A definition's fields were written for requests, and its own validators judge them when it is probed.
        if is_definition:
            check_plain(given)
        else:
            check_arguments(given)
            check_switches(schema, given)
        source = cls.host.use(cls.library.location, cls.record["module"], cls.library.fingerprint)
        return cls.model_construct(given=given, source=source)

    def creation(self) -> Expr:
        target = code.imported(self.record["module"], self.record["member"])
        if signature := self.record["signature"]:
            return code.call(target, (), {name: as_wanted(signature, name, each) for name, each in self.given.items()})
        made = code.call(target, (), self.given)
        shapes = {
            port: tuple(s if isinstance(s, int) else None for s in t.shape) for port, t in self.input_types.items()
        }
        context = {"input_shapes": shapes, "input_dtypes": {port: t.dtype for port, t in self.input_types.items()}}
        named = {"output_ports": self.output_ports} if self.record["names_outputs"] else {}
        built = code.call(code.imported("modelkiln.plugins", "BuildContext"), (), context | named)
        return code.expr("definition.build(context)", definition=made, context=built)

    def invocation(self, call: Call) -> Expr:
        signature = self.record["signature"]
        return class_invocation(call, self.ports(), signature) if signature else super().invocation(call)

    def declared_outputs(self) -> tuple[str, ...]:
        return self.output_ports if self.record["names_outputs"] else ()

    def declared_shape(self) -> Shape | None:
        if self.record["output_shape"] != "function":
            return None
        from modelkiln.plugins import declarations

        target = getattr(importlib.import_module(self.record["module"]), self.record["member"])
        identity = self.record["name"], self.record["version"], self.record["role"]
        function: Any = next(d.output_shape for d in declarations(target) if (d.name, d.version, d.role) == identity)
        params = target(**self.given) if self.record["signature"] is None else SimpleNamespace(**self._all_params())
        try:
            shape = tuple(function(params, *(tensor.shape for tensor in self.input_types.values())))
        except Exception as error:
            hint = "a size that varies supports +, -, *, // and %, and no comparison"
            raise Problem(Code.PLUGIN_FAILED, f"has an output_shape that raised {error!r:.300}", hint) from None
        if not all(isinstance(size, int | Symbolic) for size in shape):
            raise Problem(Code.PLUGIN_FAILED, f"has an output_shape that gave {format_shape(shape)}, not sizes")
        return shape

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        binder = Binder(context.constraints, self._all_params())
        for port, tensor in context.inputs.items():
            if not binder.fits(contract := self.record["inputs"][port], tensor):
                wanted = binder.describe(contract)
                message = f"wants {wanted} for {port}, and {context.producers.get(port, port)} gives {tensor}"
                raise Problem(Code.CONTRACT_BROKEN, message, port=port, expected=wanted, actual=str(tensor))
        outputs = super().infer(context)
        self._check_declarations(context, outputs, binder)
        return outputs

    def _check_declarations(self, context: InferContext, outputs: Mapping[str, TensorType], binder: Binder) -> None:
        if self.record["names_outputs"] and set(outputs) != set(self.output_ports):
            message = f"declares the outputs {', '.join(self.output_ports)}, and its module gives {len(outputs)}"
            raise Problem(Code.PLUGIN_FAILED, f"{message}: {', '.join(outputs)}")
        first, shape = next(iter(outputs)), self.record["output_shape"]
        promises = [(port, contract) for port, contract in self.record["outputs"].items() if port in outputs]
        if shape == "unchanged":
            unchanged = next(iter(context.inputs.values())).shape
            binder.sizes.update({f"axis {axis}": size for axis, size in enumerate(unchanged)})
            shape = [f"axis {axis}" for axis in range(len(unchanged))]
        if isinstance(shape, list):
            promises.append((first, {"shape": shape}))
        for port, contract in promises:
            if not binder.fits(contract, outputs[port]):
                declared = binder.describe(contract)
                message = f"declares {declared} for {port}, and its module gives {outputs[port]}"
                hint = f"this is a mistake in the library {self.source.library}"
                raise Problem(Code.PLUGIN_FAILED, message, hint, expected=declared, actual=str(outputs[port]))

    def _all_params(self) -> dict[str, Any]:
        properties = self.record["schema"]["properties"]
        return {name: each["default"] for name, each in properties.items() if "default" in each} | self.given
