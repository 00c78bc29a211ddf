"""The base class of built-in layers: checks across params, canonical forms, and lazy aliases."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, LiteralString, Self

from pydantic import ValidationError, create_model

from modelkiln_service import code
from modelkiln_service.catalog.component import Call, Component, InferContext, param_problems
from modelkiln_service.catalog.initialisers import Uniform, Weight
from modelkiln_service.catalog.params import Flag
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem, Problems
from modelkiln_service.shapes import DType

_SET_ELSEWHERE = {
    "device": "choose the device when you load the model",
    "dtype": "choose the dtype when you compile the model",
}


class Builtin(Component):
    axes: ClassVar[int] = 0
    """How many spatial axes it works on."""
    call_params: ClassVar[tuple[str, ...]] = ()
    """Params that torch takes at each call, and not in the constructor."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Conv1d, Conv2d and Conv3d are described once, on their base.
        cls.__doc__ = cls.__doc__ or cls.__mro__[1].__doc__

    @classmethod
    def configure(cls, params: Mapping[str, Any]) -> Component:
        try:
            layer: Self = cls.__pydantic_validator__.validate_python(params, context=cls)
        except ValidationError as error:
            problems = param_problems(error, cls.model_fields)
        else:
            problems = list(layer.conflicts())
        if not problems:
            return layer.canonical()
        for problem in problems:
            if problem.code is Code.UNKNOWN_PARAM:
                problem.hint = _SET_ELSEWHERE.get(problem.param, problem.hint)
        raise Problems(problems)

    def conflicts(self) -> Iterable[Problem]:
        """The params that contradict each other, whatever the input."""
        return ()

    def canonical(self) -> Component:
        """The same layer in canonical form, so that equivalent params give equal components."""
        return self

    def but(self, **params: object) -> Self:
        return self.model_copy(update=params)

    def refuse(self, param: str, reason: str, hint: str = "") -> Problem:
        return InferContext.refuse(param, getattr(self, param), reason, hint)

    def keywords(self) -> dict[str, Any]:
        """The constructor's arguments that are not at their defaults."""
        fields = type(self).model_fields
        return {name: value for name, value in self if value != fields[name].default and name not in self.call_params}

    def constructor(self, dtype: DType) -> Expr | None:
        return torch_layer(self.type_name(), **self.keywords())


class Function(Builtin):
    """A layer that is written as an expression, with no module."""

    def constructor(self, dtype: DType) -> Expr | None:
        return None


class InPlace(Builtin):
    """`inplace` is taken and dropped: it would overwrite a tensor that another branch may still read."""

    inplace: Flag = False

    def canonical(self) -> Component:
        return self.but(inplace=False) if self.inplace else self


class _Lazy(Builtin):
    """The base of what `lazy` makes."""

    target: ClassVar[type[Builtin]]

    def canonical(self) -> Component:
        return self.target.configure(dict(self))


def lazy(target: type[Builtin], inferred: str, **defaults: object) -> type[Component]:
    """torch's lazy form of a layer: the layer itself, with one size always taken from the input."""
    kept = {name: field for name, field in target.model_fields.items() if name != inferred}
    fields: dict[str, Any] = {
        name: (field.rebuild_annotation(), defaults.get(name, field.default)) for name, field in kept.items()
    }
    doc = f"Becomes the layer without `Lazy` in its name, with `{inferred}` taken from the input."
    alias = create_model(f"Lazy{target.__name__}", __base__=_Lazy, __module__=target.__module__, __doc__=doc, **fields)
    alias.target, alias.axes, alias.input_ports = target, target.axes, target.input_ports
    return alias


def variants(base: type[Builtin], axes: Iterable[int] = (1, 2, 3), name: str = "") -> list[type[Builtin]]:
    """A layer for each number of spatial axes: `_Conv` gives Conv1d, Conv2d and Conv3d."""
    layers = []
    for count in axes:
        full_name = f"{name or base.__name__.lstrip('_')}{count}d"
        layers.append(create_model(full_name, __base__=base, __module__=base.__module__))
        layers[-1].axes = count
    return layers


def torch_layer(name: str, /, *arguments: object, **keywords: object) -> Expr:
    return code.call(code.attribute(code.name("nn"), name), arguments, keywords)


def torch_function(name: LiteralString, /, *arguments: object, **keywords: object) -> Expr:
    return code.call(code.expr(name), arguments, keywords)


def widened(tensor: Expr) -> Expr:
    """The tensor in float32 at least. That is decided as it runs, since the module may have been cast."""
    return code.expr("x.to(torch.promote_types(x.dtype, torch.float32))", x=tensor)


def call_in_float32(call: Call) -> Expr:
    """The call of a layer that torch cannot run in half precision on a CPU."""
    tensor = call.inputs["input"]
    if call.types["input"].dtype.is_floating:
        return code.expr("module(wide).type_as(x)", module=call.module, wide=widened(tensor), x=tensor)
    return code.call(call.module, [tensor])


def known(size: int | None) -> int:
    """A param that may be left out, once `infer` has filled it in."""
    assert size is not None
    return size


def by_fan_in(fan_in: int) -> Uniform:
    """torch's default for dense, convolution and recurrent weights."""
    bound = 1 / math.sqrt(fan_in)
    return Uniform(-bound, bound)


def dense_weights(inputs: int, outputs: int, *, bias: bool, prefix: str = "") -> Iterator[Weight]:
    initialiser = by_fan_in(inputs)
    yield Weight(f"{prefix}weight", (outputs, inputs), initialiser)
    if bias:
        yield Weight(f"{prefix}bias", (outputs,), initialiser)
