"""Layers that hold one tensor of the state dict under their own id: parameters and buffers."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import BeforeValidator

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin, torch_layer
from modelkiln_service.catalog.component import Call, InferContext
from modelkiln_service.catalog.initialisers import ZEROS, Weight
from modelkiln_service.catalog.params import FixedShape
from modelkiln_service.code import Expr
from modelkiln_service.shapes import DType, TensorType
from modelkiln_service.shapes.dtypes import as_dtype


class _State(Builtin):
    input_ports = ()

    shape: FixedShape

    def call(self, call: Call) -> Expr:
        return call.module


class Parameter(_State):
    """A tensor that is trained. It starts as zeros, unless the node has `init`."""

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": TensorType(self.shape, context.dtype)}

    def weights(self) -> Iterator[Weight]:
        yield Weight("", self.shape, ZEROS)

    def constructor(self, dtype: DType) -> Expr | None:
        return torch_layer("Parameter", code.expr("torch.zeros(size=shape)", shape=self.shape))


class Buffer(_State):
    """A tensor that is saved and not trained. It starts as zeros, unless the node has `init`."""

    dtype: Annotated[DType, BeforeValidator(as_dtype)] | None = None

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        return {"output": TensorType(self.shape, self.dtype or context.dtype)}

    def weights(self) -> Iterator[Weight]:
        yield Weight("", self.shape, ZEROS, trainable=False, dtype=self.dtype)

    def constructor(self, dtype: DType) -> Expr | None:
        keywords: dict[str, object] = {"size": self.shape, **({"dtype": self.dtype} if self.dtype else {})}
        return torch_layer("Buffer", code.call(code.expr("torch.zeros"), (), keywords))
