"""PythonLayer, the base of every component that is a Python class.

A subclass says how its params become a constructor call. Shapes and weights come from a probe of that call, which is
cached under the code's fingerprint, so the same node on the same input shapes is probed once for all processes.
"""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from modelkiln_service import code
from modelkiln_service.catalog.attention_code import unfused
from modelkiln_service.catalog.casting import cast
from modelkiln_service.catalog.component import Call, Component, InferContext, Layout, Plugin, Port, param_problems
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem, Problems
from modelkiln_service.registry.crashes import PluginCall, calling_plugin
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.installed import installed_version
from modelkiln_service.registry.plugin_manager import PluginManager
from modelkiln_service.registry.probe_cache import digest
from modelkiln_service.registry.python import probe_result
from modelkiln_service.registry.python.probe_result import ProbeResult, Types, rename_sizes, with_sizes
from modelkiln_service.registry.python.signatures import Signature
from modelkiln_service.registry.roles import Role
from modelkiln_service.shapes import DType, Shape, Size, TensorType, costs, substitute

_OUTPUT_GETTERS = {
    "key": code.helper(
        "_entries",
        """
        def _entries(results: dict[str, torch.Tensor], keys: list[str]) -> list[torch.Tensor]:
            return [results[key] for key in keys]
        """,
    ),
    "attribute": code.helper(
        "_fields",
        """
        def _fields(results, names):
            return [getattr(results, name) for name in names]
        """,
    ),
}


class Params(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)


Checked = TypeVar("Checked", bound=Params)
InitialWeights = tuple[Mapping[str, Any], list[Problem]]
"""A state dict, and warnings about it."""


class PythonLayer(Component):
    """Its pydantic fields are internal state, which `configure` never takes from a request."""

    manager: ClassVar[PluginManager]
    registered_name: ClassVar[str]
    role: ClassVar[Role | None] = None
    params_model: ClassVar[type[Params]]
    is_worth_tracing: ClassVar[bool] = True

    given: dict[str, Any]
    """The params, normalised."""
    source: Plugin
    probed: ProbeResult | None = None
    input_types: Types = Field(default_factory=dict)

    @classmethod
    def bound(cls, manager: PluginManager, name: str, role: Role | None = None, **attributes: object) -> type[Self]:
        """A subclass tied to one registry's plugin manager, under this name."""
        inherited = {"__doc__": cls.__doc__, "__module__": cls.__module__}
        of_role = {"role": role, "input_ports": role.inputs} if role else {}
        own = {"manager": manager, "registered_name": name, **of_role, **attributes}
        return type(cls.__name__, (cls,), inherited | own)

    @classmethod
    def type_name(cls) -> str:
        return cls.registered_name

    @classmethod
    def param_names(cls) -> Iterable[str]:
        return cls.params_model.model_fields

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return cls.params_model.model_json_schema(*args, **kwargs)

    def params(self) -> dict[str, Any]:
        return self.given

    def plugin(self) -> Plugin:
        return self.source

    @abstractmethod
    def construction_code(self) -> Expr:
        """The code that makes the module. `input_types` is known by now."""

    def forward_code(self, call: Call) -> Expr:
        """The code that calls the module, and gives what `forward` returns."""
        return super().call(call)

    def declared_shape(self) -> Shape | None:
        """The first output's shape in terms of `input_types`, if it is known without a probe. It may import."""
        return None

    def declared_outputs(self) -> tuple[str, ...]:
        """Names for the tensors of a tuple that it returns."""
        return ()

    def library_uncast_tensors(self, dtype: DType) -> Sequence[str] | None:
        """The tensors that its library does not cast to `dtype`, or None to find them by trial. It may import."""
        return None

    def construction_context(self) -> AbstractContextManager[object]:
        """A context that is entered whenever the module is made."""
        return nullcontext()

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        inputs, sizes = rename_sizes(context.inputs, context.constraints)
        probed = self.model_copy(update={"input_types": inputs})._probe(context, sizes)
        context.filled.update(probed=probed, input_types=inputs)
        for constraint in probed.constraints:
            if not (needed := constraint.given(sizes)).impose(context.constraints):
                raise Problem(Code.SHAPE_MISMATCH, f"needs {needed}, which cannot hold", port=next(iter(inputs)))
        # NumPy makes float64 without being asked, and to round that to float32 is usual.
        if probed.rounded and context.dtype.size_bytes < DType.FLOAT32.size_bytes:
            name = probed.rounded[0]
            message = f"has {name} rounded to {context.dtype}, since its results would otherwise change dtype"
            hint = "to keep its precision, cast what `forward` computes from it to the input's dtype"
            context.warnings.append(Problem(Code.ROUNDED_TENSOR, message, hint))
        if probed.backward_failure:
            context.warnings.append(Problem(Code.NO_DERIVATIVE, f"cannot be trained: {probed.backward_failure}"))
        context.macs = costs.rewrite(probed.macs, lambda size: substitute(size, sizes), context.constraints)
        return with_sizes(probed.outputs, sizes)

    def weights(self) -> Iterable[Weight]:
        return self.probed.weights if self.probed else ()

    def constructor(self, dtype: DType) -> Expr:
        """Casts to float32, as the module may hold float64 from NumPy. A model in another dtype is cast as a whole."""
        made = self.construction_code()
        if dtype is DType.FLOAT32:
            made = cast(made, dtype, self.uncast_tensors())
        return unfused(made, subclasses=True) if self.probed and self.probed.attends else made

    def uncast_tensors(self) -> Sequence[str]:
        return self.probed.kept if self.probed else ()

    def call(self, call: Call) -> Expr:
        if self.probed and (getter := _OUTPUT_GETTERS.get(self.probed.access)):
            return code.call(getter, [self.forward_code(call), list(self.probed.layout)])
        return self.forward_code(call)

    def layout(self, outputs: Iterable[str]) -> Layout:
        return self.probed.layout if self.probed else super().layout(outputs)

    def constructed_tensors(self, seed: int, dtype: DType, needed: Collection[str] = ()) -> InitialWeights:
        from modelkiln_service.registry.python.probe import runner

        try:
            with runner.seeded(seed):
                return self.initial_weights(dtype, needed)
        except (Problem, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            message = f"could not be made by the library {self.source.library}: {summary(error, self._packages())}"
            raise Problem(Code.PLUGIN_FAILED, message) from error

    def initial_weights(self, dtype: DType, needed: Collection[str]) -> InitialWeights:
        """The state dict of a new module. The global generators are seeded by now."""
        from modelkiln_service.registry.python.probe import runner

        with self.construction_context():
            module = runner.construct(self.construction_code())
            return runner.cast_module(module, dtype, self.uncast_tensors()).state_dict(), []

    def _packages(self) -> tuple[str]:
        return (self.source.module.partition(".")[0],)

    def _probe(self, context: InferContext, sizes: Mapping[str, Size]) -> ProbeResult:
        variables = {port: code.name(f"input_{index}") for index, port in enumerate(self.input_types)}
        constructor = self.construction_code()
        call = self.forward_code(Call(code.name("module"), variables, self.input_types, frozenset()))

        def compute() -> object:
            from modelkiln_service.registry.python.probe.prober import Prober
            from modelkiln_service.registry.python.probe.runner import ProbedModule
            from modelkiln_service.registry.tensor_caches import clear_tensor_caches

            names = self.declared_outputs()
            module = ProbedModule(constructor, call, self.input_types, context.dtype, names, self._packages())
            prober = Prober(module, sizes, context.constraints, self.declared_shape)
            uncast = partial(self.library_uncast_tensors, context.dtype)
            with self.construction_context(), calling_plugin(PluginCall(digest(key), self.source.library)):
                try:
                    return probe_result.write_probe(prober.probe(self.is_worth_tracing, uncast))
                finally:
                    clear_tensor_caches(self._packages())

        source = [self.source, self.type_name(), *map(ast.unparse, (constructor, call)), installed_version("torch")]
        # The constraints decide at which sizes the module is tried.
        setting = [[str(tensor) for tensor in self.input_types.values()], context.dtype, context.constraints.describe()]
        key = "probe", source, setting
        return probe_result.read_probe(self.manager.memoise(key, compute))


def checked(model: type[Checked], params: Mapping[str, Any]) -> Checked:
    try:
        return model.model_validate(params)
    except ValidationError as error:
        raise Problems(param_problems(error, model.model_fields)) from None


def extra_version(distribution: str, extra: str) -> str:
    if (version := installed_version(distribution)) is None:
        message = f"needs {distribution}, which this server lacks"
        raise Problem(Code.MISSING_EXTRA, message, f"install the `{extra}` extra on the server: modelkiln[{extra}]")
    return version


def call_forward(call: Call, ports: Sequence[Port], signature: Signature) -> Expr:
    """The arguments of `forward` may be named unlike the ports, so an input goes by keyword only where names match."""
    ours, theirs = [port.name for port in ports], [name for name, *_ in signature["ports"]]
    is_reordered = set(ours) <= set(theirs) and ours != theirs[: len(ours)]
    named = {port.name for port in ports if port.name in theirs and (port.optional or is_reordered)}
    named.update(signature["keyword_only_ports"])
    order = list(call.inputs) if any(port.variadic for port in ports) else ours
    # None holds the place of an unwired port, or the next would slide into it.
    by_position = [call.inputs.get(port) for port in order if port not in named]
    while by_position and by_position[-1] is None:
        by_position.pop()
    return code.call(call.module, by_position, {port: value for port, value in call.inputs.items() if port in named})
