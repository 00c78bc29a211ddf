"""Component, the base class of layers. One class says all about a layer, and no other stage branches on its name.

The class's fields are the layer's params. It then says what it reads (`ports`), what it gives (`infer`), what it holds
(`weights`), and how it is written in Python (`constructor` and `call`). Nothing here may import torch, and `infer` must
depend only on the params and its `InferContext`: the result is memoised.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

from pydantic import BaseModel, ConfigDict, ValidationError

from modelkiln_service import code
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem, Problems, closest, suggest
from modelkiln_service.shapes import Constraints, DType, Size, TensorType
from modelkiln_service.shapes.checker import Checker

Layout: TypeAlias = "str | tuple[Layout, ...]"
"""Port names, nested as the call returns them: `("output", ("h_n", "c_n"))`. `_` is a result with no port."""


class Port(NamedTuple):
    name: str
    optional: bool = False
    """It may be unwired, or wired to something that is None at run time."""
    variadic: bool = False
    """It takes one or more wires. Such a port is the only one."""
    also: tuple[str, ...] = ()
    """Its other names, where torch's docs and its signature differ."""
    differentiable: bool = True
    """Whether the gradient of the results goes back to it."""


class Plugin(NamedTuple):
    """Python code, beyond torch, that generated source imports."""

    library: str
    module: str
    version: str
    """Anything that changes when the code or its pretrained weights do. It is part of the cache key."""


class NeedsTorch(Exception):
    """A plugin must be imported to answer, which this process may not do. The server repeats the job in a worker."""


@dataclass
class InferContext(Checker):
    """The argument of `infer`: a component's input types, and which of its outputs are read."""

    wanted: frozenset[str] = frozenset()
    """The output ports that something reads by name, such as `indices`, or that the node's `outputs` names."""
    filled: dict[str, Any] = field(default_factory=dict)
    """Params that `infer` worked out. The component that goes into the Plan has them set."""

    def size_param(
        self, param: str, given: int | None, actual: Size, what: str, port: str = "input", *, if_unfixed: str = ""
    ) -> int:
        """A param that must equal a size of the input, such as `in_features`: checked if given, filled in if not.

        `if_unfixed` is the hint where a size that varies more likely means that the wrong axis is being read.
        """
        if given and given == actual:
            return given
        producer = self.producer(port)
        actual = self.constraints.simplify(actual)
        if actual == 0:
            message = f"gets no {what} from {producer}"
            raise Problem(Code.SHAPE_MISMATCH, message, "a slice before it may be empty", port=port, actual="0")
        if given is None:
            if not isinstance(actual, int):
                message = f"needs {param}: the number of {what} from {producer} is {actual}, which is not fixed"
                hint = if_unfixed or f"set {param}, or fix the input's size"
                raise Problem(Code.MISSING_PARAM, message, hint, port=port)
            self.filled[param] = actual
            return actual
        if not self.constraints.equal(actual, given):
            raise Problem(
                Code.SHAPE_MISMATCH,
                f"wants {given} {what}, and {producer} gives {actual}",
                hint=f"set {param} to {actual}, or leave it out" if isinstance(actual, int) else f"change {param}",
                param=param,
                port=port,
                expected=str(given),
                actual=str(actual),
            )
        return given


@dataclass(frozen=True, slots=True)
class Call:
    """The argument of `Component.call`: the expressions for the module and its inputs."""

    module: Expr
    """`self.<id>`, if `constructor` gave a module."""
    inputs: Mapping[str, Expr]
    """Keyed like `InferContext.inputs`, in port order."""
    types: Mapping[str, TensorType]
    wanted: frozenset[str]


class Component(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    input_ports: ClassVar[tuple[Port, ...]] = (Port("input"),)
    output_ports: ClassVar[tuple[str, ...]] = ("output",)
    """For the reference. What a node really has is what `infer` returns."""
    has_default_output: ClassVar[bool] = True
    """False where the results are equals, as the pieces of a split are, so that a ref must pick one."""
    is_random: ClassVar[bool] = False
    """Whether it draws from torch's generator, unless its `p` is 0. A `dropout` param says so by itself."""

    @classmethod
    def type_name(cls) -> str:
        return cls.__name__

    @classmethod
    def configure(cls, params: Mapping[str, Any]) -> Component:
        """Checks params. An alias, such as a lazy layer, may answer with a component of another class."""
        try:
            return cls.model_validate(params)
        except ValidationError as error:
            raise Problems(param_problems(error, cls.model_fields)) from None

    @classmethod
    def param_names(cls) -> Iterable[str]:
        return cls.model_fields

    def params(self) -> dict[str, Any]:
        """Plain data from which `configure` gives this component again. Defaults are left out."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def ports(self) -> tuple[Port, ...]:
        return self.input_ports

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        """The results by port, the default one first. Raises `Problem` wherever torch would raise."""
        return {"output": context.inputs["input"]}

    def weights(self) -> Iterable[Weight]:
        """In the order of torch's state dict."""
        return ()

    def constructor(self, dtype: DType) -> Expr | None:
        """The code that makes the module, or None for a plain function.

        The model is cast to `dtype` after it is made, so few components need it. By default this is the torch.nn class
        of the same name, given the params that are not at their defaults.
        """
        fields = type(self).model_fields
        changed = {name: value for name, value in self if value != fields[name].default}
        return code.call(code.attribute(code.name("nn"), self.type_name()), (), changed)

    def call(self, call: Call) -> Expr:
        """The code that runs it. By default, required ports go by position and optional ones by name."""
        optional = {port.name for port in self.ports() if port.optional}
        by_name = {port: value for port, value in call.inputs.items() if port in optional}
        return code.call(call.module, [value for port, value in call.inputs.items() if port not in optional], by_name)

    def layout(self, outputs: Iterable[str]) -> Layout:
        """How `call` returns the ports that `infer` gave: by default one tensor, or a flat tuple."""
        ports = tuple(outputs)
        return ports[0] if len(ports) == 1 else ports

    def format_obstacle(self, format_name: str, inputs: Mapping[str, TensorType]) -> str | None:
        """Why a format cannot hold this node, if it cannot, continuing "node lstm (LSTM) ..."."""
        return None

    def training_obstacle(self, inputs: Mapping[str, TensorType], sizes: Constraints) -> str | None:
        """Why it runs only in eval mode, if it does, once all is known of the sizes."""
        return None

    @property
    def overwrites_weights(self) -> bool:
        """Whether running it changes its parameters in place, which breaks backward for an earlier user of them."""
        return False

    def plugin(self) -> Plugin | None:
        return None

    def uncast_tensors(self) -> Iterable[str]:
        """The parameters and buffers that the cast to the model's dtype must leave alone, by name."""
        return [weight.name for weight in self.weights() if weight.dtype and weight.dtype.is_floating]

    def constructed_tensors(
        self, seed: int, dtype: DType, needed: Collection[str] = ()
    ) -> tuple[Mapping[str, Any], list[Problem]]:
        """The torch tensors of the weights that are `Constructed`, by name, and warnings about the `needed` ones.

        Called only in a build worker.
        """
        return {}, []


def param_problems(error: ValidationError, known: Iterable[str]) -> list[Problem]:
    """One problem for each param that pydantic refused."""
    problems: dict[str, Problem] = {}
    for detail in error.errors(include_url=False):
        param = str(detail["loc"][0]) if detail["loc"] else ""
        reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "should", 1)
        if detail["type"] == "extra_forbidden":
            problem = Problem(Code.UNKNOWN_PARAM, f"has no param {param}", suggest(param, known), param)
        elif detail["type"] == "missing":
            problem = Problem(Code.MISSING_PARAM, f"needs the param {param}", f"add {param} to its params")
        elif param:
            actual = f"{detail['input']!r:.80}"
            expected = reason.removeprefix("should be ") if reason.startswith("should be ") else ""
            message, hint = f"has {param} {actual}, which {reason}", expected and f"make {param} {expected}"
            hint = _respelling(detail["input"], detail["type"]) or hint
            problem = Problem(Code.INVALID_PARAM, message, hint, param, expected=expected, actual=actual)
        else:
            problem = Problem(Code.INVALID_PARAM, reason)
        problems.setdefault(param, problem)
    # A misspelt param is one mistake, though it also leaves the right one missing.
    meant = {closest(param, known) for param, problem in problems.items() if problem.code is Code.UNKNOWN_PARAM}
    return [each for param, each in problems.items() if each.code is not Code.MISSING_PARAM or param not in meant]


def _respelling(value: object, error_type: str) -> str:
    """A hint for text that was meant as a value of another type."""
    if not isinstance(value, str):
        return ""
    if value.lower() in ("none", "null"):
        return "write null, without quotes, or leave it out"
    if error_type in ("bool_type", "bool_parsing"):
        return "write true or false, without quotes"
    wants_number = error_type in ("int_type", "int_parsing", "float_type", "float_parsing")
    return "remove the quotes" if wants_number and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value) else ""
