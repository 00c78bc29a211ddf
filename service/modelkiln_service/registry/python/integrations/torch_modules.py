"""NnModule and torch_module: a node that names a class and its arguments. A torch layer becomes the built-in one."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from modelkiln_service import catalog, code
from modelkiln_service.catalog.component import Call, Component, Plugin, Port
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.python import allowed_factories, signatures
from modelkiln_service.registry.python.argument_checks import check_arguments
from modelkiln_service.registry.python.layer import Params, PythonLayer, call_forward, checked


class _FactoryParams(Params):
    factory: str = Field(description="`package.module:Class`: a torch layer, or a class that the server allows.")
    args: list[Any] = Field([])
    kwargs: dict[str, Any] = Field({})


class _TargetParams(Params):
    """Any other param is a keyword argument too."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(description="`package.module:Class`: a torch layer, or a class that the server allows.")
    args: list[Any] = Field([])
    kwargs: dict[str, Any] = Field({})


class NnModule(PythonLayer):
    """A torch layer, or an nn.Module class that the operator allows, with its constructor's arguments."""

    params_model: ClassVar[type[Params]] = _FactoryParams
    factory_param: ClassVar[str] = "factory"

    signature: signatures.Signature

    @classmethod
    def configure(cls, params: Mapping[str, Any]) -> Component:
        sizes = {name: params[name] for name in (cls.role.params if cls.role else ()) if name in params}
        written = dict(checked(cls.params_model, {name: params[name] for name in params if name not in sizes}))
        factory, args = allowed_factories.normalised(written.pop(cls.factory_param)), written.pop("args")
        kwargs = written.pop("kwargs") | written
        if (positional := allowed_factories.catalog_factories().get(factory)) is not None:
            layer = catalog.LAYERS[factory.partition(":")[2]]
            named = {name: value for name, value in sizes.items() if name in positional}
            arguments = _by_name(args, positional, kwargs | named)
            # `device=None` and its like ask for nothing, and the catalog has no such params.
            unused = {name for name in positional if arguments.get(name) is None} - set(layer.param_names())
            return layer.configure({name: value for name, value in arguments.items() if name not in unused})
        source = allowed_factories.allowed_source(cls.manager, factory, cls.factory_param)
        signature = cls._signature(factory, source)
        kwargs |= {name: value for name, value in sizes.items() if name in signature["schema"]["properties"]}
        more = [f"args_{index}" for index in range(len(args))] if signature["takes_more_positional"] else []
        arguments = _by_name(args, signature["positional"] + more, kwargs)
        check_arguments(arguments)
        signatures.check_names(signature["schema"], {name: arguments[name] for name in arguments.keys() - more})
        signatures.check_booleans(signature["schema"], arguments)
        given = {cls.factory_param: factory, "args": args, "kwargs": dict(sorted(kwargs.items()))}
        return cls.model_construct(given=given, source=source, signature=signature)

    @classmethod
    def _signature(cls, factory: str, source: Plugin) -> signatures.Signature:
        def compute() -> object:
            from modelkiln_service.registry.python.probe.runner import evaluated

            try:
                return signatures.describe(evaluated(code.imported(*factory.split(":"))))
            except (Exception, SystemExit) as error:
                message = f"names {factory}, which could not be imported: {summary(error)}"
                raise Problem(Code.PLUGIN_FAILED, message, param=cls.factory_param) from None

        signature: signatures.Signature = cls.manager.memoise(("signature", factory, source), compute)
        return signature

    def ports(self) -> tuple[Port, ...]:
        return self.role.inputs if self.role else tuple(Port(*port) for port in self.signature["ports"])

    def construction_code(self) -> Expr:
        factory = code.imported(*self.given[self.factory_param].split(":"))
        names = dict(enumerate(self.signature["positional"]))
        convert = partial(signatures.tuple_if_declared, self.signature)
        args = [convert(names.get(at), each) for at, each in enumerate(self.given["args"])]
        kwargs = {name: convert(name, each) for name, each in self.given["kwargs"].items()}
        return code.call(factory, args, kwargs)

    def forward_code(self, call: Call) -> Expr:
        return call_forward(call, self.ports(), self.signature)


class TorchModule(NnModule):
    """NnModule, with its keyword arguments written as params: `{name: torch_module, target: "pkg.mod:Class", k: 3}`.

    It can fill a slot of any role, and is passed those of the role's sizes that its constructor names.
    """

    params_model: ClassVar[type[Params]] = _TargetParams
    factory_param: ClassVar[str] = "target"


def _by_name(args: list[Any], names: list[str], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        message = f"has {len(args)} positional arguments, and its class takes at most {len(names)}"
        raise Problem(Code.INVALID_PARAM, message, param="args")
    positional = dict(zip(names, args, strict=False))
    if twice := positional.keys() & kwargs.keys():
        raise Problem(Code.INVALID_PARAM, f"is given {min(twice)} both by position and by name", param="args")
    return positional | dict(kwargs)
