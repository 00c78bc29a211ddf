"""The component for a layer that a library registers with `@layer`, made from its description in the index."""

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
from modelkiln_service.registry.plugin_manager import PluginManager
from modelkiln_service.registry.python.argument_checks import check_arguments, check_plain
from modelkiln_service.registry.python.contracts import ContractChecker
from modelkiln_service.registry.python.layer import PythonLayer, call_forward
from modelkiln_service.registry.python.probe_result import Types
from modelkiln_service.registry.python.signatures import check_booleans, check_names, tuple_if_declared
from modelkiln_service.registry.records import ComponentRecord
from modelkiln_service.registry.roles import ROLES
from modelkiln_service.shapes import Shape, Symbolic, format_shape


class RegisteredLayer(PythonLayer):
    library: ClassVar[Library]
    info: ClassVar[Mapping[str, Any]]
    """As `indexer.registration` writes it. Its `signature` is None for a LayerDefinition."""

    @classmethod
    def record(cls, manager: PluginManager, library: Library, info: Mapping[str, Any]) -> ComponentRecord:
        name, version, role = info["name"], info["version"], info["role"]
        definition = cls.bound(
            manager,
            f"{role}/{name}@{version}" if role else f"{name}@{version}",
            ROLES.get(role),
            __doc__=info["doc"],
            library=library,
            info=info,
            input_ports=tuple(Port(port, contract["optional"]) for port, contract in info["inputs"].items()),
            output_ports=tuple(info["outputs"]),
        )
        return ComponentRecord(name, definition, role, version, library.location.name)

    @classmethod
    def param_names(cls) -> Iterable[str]:
        return tuple(cls.info["schema"]["properties"])

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return dict(cls.info["schema"])

    @classmethod
    def configure(cls, params: Mapping[str, Any]) -> Component:
        schema, is_definition = cls.info["schema"], cls.info["signature"] is None
        unwanted = cls.role.params if cls.role and not schema.get("additionalProperties") else ()
        given = {name: params[name] for name in sorted(params) if name in schema["properties"] or name not in unwanted}
        check_names(schema, given)
        # A definition's fields were written for requests, and its own validators judge them when it is probed.
        if is_definition:
            check_plain(given)
        else:
            check_arguments(given)
            check_booleans(schema, given)
        source = cls.manager.use(cls.library.location, cls.info["module"], cls.library.fingerprint)
        return cls.model_construct(given=given, source=source)

    def construction_code(self) -> Expr:
        target = code.imported(self.info["module"], self.info["member"])
        if signature := self.info["signature"]:
            arguments = {name: tuple_if_declared(signature, name, each) for name, each in self.given.items()}
            return code.call(target, (), arguments)
        made = code.call(target, (), self.given)
        shapes = {
            port: tuple(s if isinstance(s, int) else None for s in t.shape) for port, t in self.input_types.items()
        }
        context = {"input_shapes": shapes, "input_dtypes": {port: t.dtype for port, t in self.input_types.items()}}
        named = {"output_ports": self.output_ports} if self.info["names_outputs"] else {}
        built = code.call(code.imported("modelkiln.plugins", "BuildContext"), (), context | named)
        return code.expr("definition.build(context)", definition=made, context=built)

    def forward_code(self, call: Call) -> Expr:
        signature = self.info["signature"]
        return call_forward(call, self.ports(), signature) if signature else super().forward_code(call)

    def declared_outputs(self) -> tuple[str, ...]:
        return self.output_ports if self.info["names_outputs"] else ()

    def declared_shape(self) -> Shape | None:
        if self.info["output_shape"] != "function":
            return None
        from modelkiln.plugins import declarations

        target = getattr(importlib.import_module(self.info["module"]), self.info["member"])
        identity = self.info["name"], self.info["version"], self.info["role"]
        function: Any = next(d.output_shape for d in declarations(target) if (d.name, d.version, d.role) == identity)
        params = target(**self.given) if self.info["signature"] is None else SimpleNamespace(**self._all_params())
        try:
            shape = tuple(function(params, *(tensor.shape for tensor in self.input_types.values())))
        except Exception as error:
            hint = "a size that varies supports +, -, *, // and %, and no comparison"
            raise Problem(Code.PLUGIN_FAILED, f"has an output_shape that raised {error!r:.300}", hint) from None
        if not all(isinstance(size, int | Symbolic) for size in shape):
            raise Problem(Code.PLUGIN_FAILED, f"has an output_shape that gave {format_shape(shape)}, not sizes")
        return shape

    def infer(self, context: InferContext) -> Types:
        checker = ContractChecker(context.constraints, self._all_params())
        for port, tensor in context.inputs.items():
            if not checker.fits(contract := self.info["inputs"][port], tensor):
                wanted = checker.describe(contract)
                message = f"wants {wanted} for {port}, and {context.producers.get(port, port)} gives {tensor}"
                raise Problem(Code.CONTRACT_BROKEN, message, port=port, expected=wanted, actual=str(tensor))
        outputs = super().infer(context)
        self._check_declarations(context, outputs, checker)
        return outputs

    def _check_declarations(self, context: InferContext, outputs: Types, checker: ContractChecker) -> None:
        if self.info["names_outputs"] and set(outputs) != set(self.output_ports):
            message = f"declares the outputs {', '.join(self.output_ports)}, and its module gives {len(outputs)}"
            raise Problem(Code.PLUGIN_FAILED, f"{message}: {', '.join(outputs)}")
        first, shape = next(iter(outputs)), self.info["output_shape"]
        declarations = [(port, contract) for port, contract in self.info["outputs"].items() if port in outputs]
        if shape == "unchanged":
            unchanged = next(iter(context.inputs.values())).shape
            checker.sizes.update({f"axis {axis}": size for axis, size in enumerate(unchanged)})
            shape = [f"axis {axis}" for axis in range(len(unchanged))]
        if isinstance(shape, list):
            declarations.append((first, {"shape": shape}))
        for port, contract in declarations:
            if not checker.fits(contract, outputs[port]):
                declared = checker.describe(contract)
                message = f"declares {declared} for {port}, and its module gives {outputs[port]}"
                hint = f"this is a mistake in the library {self.source.library}"
                raise Problem(Code.PLUGIN_FAILED, message, hint, expected=declared, actual=str(outputs[port]))

    def _all_params(self) -> dict[str, Any]:
        properties = self.info["schema"]["properties"]
        return {name: each["default"] for name, each in properties.items() if "default" in each} | self.given
