"""Padding of the last axes. As in torch, `padding` lists the last axis first, and a negative amount crops."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Component, InferContext
from modelkiln_service.catalog.params import MAX_WINDOW, Real, integer, per_axis
from modelkiln_service.shapes import TensorType, checks
from modelkiln_service.shapes.rules import spread
from modelkiln_service.shapes.rules.padding import pad


class _Pad(Builtin):
    mode: ClassVar[str] = "constant"

    padding: Annotated[int | tuple[int, ...], per_axis(integer(-MAX_WINDOW, MAX_WINDOW), each=2)]

    @classmethod
    def configure(cls, params: Mapping[str, Any]) -> Component:
        """torch pads as many axes as are listed, whatever the layer's name says."""
        amounts = params.get("padding")
        listed = len(amounts) if isinstance(amounts, list | tuple) else 2 * cls.axes
        siblings: list[type] = cls.__mro__[1].__subclasses__()
        for sibling in siblings:
            if issubclass(sibling, _Pad) and sibling is not cls and 2 * sibling.axes == listed:
                return sibling.configure(params)
        return super().configure(params)

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": pad(context, spread(self.padding, 2 * self.axes), self.mode)}


class _ZeroPad(_Pad):
    """Pads with zeros. `padding` lists the last axis first, and a negative amount crops."""


class _ConstantPad(_Pad):
    """Pads with a value."""

    value: Real

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        checks.fits(context, "value", self.value, context.inputs["input"].dtype)
        return super().infer(context)


class _ReflectionPad(_Pad):
    """Pads with the input mirrored at its edge."""

    mode = "reflect"


class _ReplicationPad(_Pad):
    """Pads with the value at the edge."""

    mode = "replicate"


class _CircularPad(_Pad):
    """Pads with values from the opposite edge."""

    mode = "circular"


class ZeroPad1d(_ZeroPad):
    axes = 1


class ZeroPad2d(_ZeroPad):
    axes = 2


class ZeroPad3d(_ZeroPad):
    axes = 3


class ConstantPad1d(_ConstantPad):
    axes = 1


class ConstantPad2d(_ConstantPad):
    axes = 2


class ConstantPad3d(_ConstantPad):
    axes = 3


class ReflectionPad1d(_ReflectionPad):
    axes = 1


class ReflectionPad2d(_ReflectionPad):
    axes = 2


class ReflectionPad3d(_ReflectionPad):
    axes = 3


class ReplicationPad1d(_ReplicationPad):
    axes = 1


class ReplicationPad2d(_ReplicationPad):
    axes = 2


class ReplicationPad3d(_ReplicationPad):
    axes = 3


class CircularPad1d(_CircularPad):
    axes = 1


class CircularPad2d(_CircularPad):
    axes = 2


class CircularPad3d(_CircularPad):
    axes = 3
