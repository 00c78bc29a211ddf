"""Layers that hold one tensor under their own id: parameters and buffers."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import BeforeValidator

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin, by_fan_in, torch_layer
from modelkiln_service.catalog.component import Call, InferContext
from modelkiln_service.catalog.initialisers import ZEROS, Weight
from modelkiln_service.catalog.params import Count, FixedShape, Flag, integer, listed
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import DType, TensorType
from modelkiln_service.shapes.dtypes import as_dtype

_UNSTORED_BUFFER = code.helper(
    "_unstored_buffer",
    '''
    def _unstored_buffer(size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A buffer that is in no state dict. Nothing would fill it later, so in a model on meta it is on the CPU."""
        device = "cpu" if torch.empty(0).is_meta else None
        return nn.Buffer(torch.zeros(size, dtype=dtype, device=device), persistent=False)
    ''',
)


class _State(Builtin):
    input_ports = ()

    shape: FixedShape
    dtype: Annotated[DType, BeforeValidator(as_dtype)] | None = None

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": TensorType(self.shape, self.dtype or context.dtype)}

    def call(self, call: Call) -> Expr:
        return call.module

    def zeros(self) -> Expr:
        keywords: dict[str, object] = {"size": self.shape, **({"dtype": self.dtype} if self.dtype else {})}
        return code.call(code.expr("torch.zeros"), (), keywords)


class Parameter(_State):
    """A tensor that is trained. Without `init` it starts as zeros, or as in a Linear with `in_features` inputs."""

    shape: Annotated[tuple[int, ...], listed(integer(0), bare=True)]
    in_features: Count | None = None
    allow_empty: Flag = False

    def conflicts(self) -> Iterator[Problem]:
        if 0 in self.shape and not self.allow_empty:
            yield self.refuse("shape", "which should be at least 1", "set allow_empty if it is meant to be empty")
        elif 0 in self.shape and math.prod(filter(None, self.shape)) >= 2**31:
            yield self.refuse("shape", "whose other sizes are too large for an empty tensor")
        if self.dtype and not self.dtype.is_floating:
            yield InferContext.refuse(
                "dtype", self.dtype.value, "which cannot be trained", "make it floating, or use a Buffer"
            )

    def weights(self) -> Iterator[Weight]:
        yield Weight("", self.shape, by_fan_in(self.in_features) if self.in_features else ZEROS, dtype=self.dtype)

    def constructor(self, dtype: DType) -> Expr | None:
        if self.in_features is None:
            return torch_layer("Parameter", self.zeros())
        bounds = by_fan_in(self.in_features)
        drawn = code.expr("nn.init.uniform_(zeros, low, high)", zeros=self.zeros(), low=bounds.low, high=bounds.high)
        return torch_layer("Parameter", drawn)


class Buffer(_State):
    """A tensor that is not trained, and is saved if it is `persistent`. Without `init` it starts as zeros."""

    persistent: Flag = True

    def weights(self) -> Iterator[Weight]:
        yield Weight("", self.shape, ZEROS, trainable=False, dtype=self.dtype, persistent=self.persistent)

    def constructor(self, dtype: DType) -> Expr | None:
        if self.persistent:
            return torch_layer("Buffer", self.zeros())
        # In its final dtype, since no stored values will replace what a cast from float32 gave.
        return code.call(_UNSTORED_BUFFER, (), {"size": self.shape, "dtype": self.dtype or dtype})
