"""Padding of the last axes. As in torch, `padding` lists the last axis first, and a negative amount crops."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from modelkiln_service.catalog.builtin import Builtin, variants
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
        checks.fits("value", self.value, context.inputs["input"].dtype)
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


ZeroPad1d, ZeroPad2d, ZeroPad3d = variants(_ZeroPad)
ConstantPad1d, ConstantPad2d, ConstantPad3d = variants(_ConstantPad)
ReflectionPad1d, ReflectionPad2d, ReflectionPad3d = variants(_ReflectionPad)
ReplicationPad1d, ReplicationPad2d, ReplicationPad3d = variants(_ReplicationPad)
CircularPad1d, CircularPad2d, CircularPad3d = variants(_CircularPad)
