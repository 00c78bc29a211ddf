"""Tables of vectors, looked up by index."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Call, Component, InferContext, Port
from modelkiln_service.catalog.initialisers import Normal, Weight
from modelkiln_service.catalog.params import Count, Flag, Integer, Real
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import Size, TensorType, checks

_RENORMALISING = code.helper(
    "_renormalising",
    '''
    def _renormalising(weight: torch.Tensor, indices: torch.Tensor, max_norm: float, norm_type: float) -> torch.Tensor:
        """Hands the indices on. TorchScript drops an embedding's own `max_norm` as dead code, so it is applied here."""
        if torch.jit.is_scripting():
            with torch.no_grad():
                torch.embedding_renorm_(weight, indices.contiguous(), max_norm, norm_type)
        return indices
    ''',
)


class _Table(Builtin):
    num_embeddings: Count
    embedding_dim: Count
    padding_idx: Integer | None = None
    max_norm: Real | None = None
    norm_type: Real = 2.0
    scale_grad_by_freq: Flag = False
    sparse: Flag = False

    def conflicts(self) -> Iterator[Problem]:
        rows = self.num_embeddings
        if self.padding_idx is not None and not -rows <= self.padding_idx < rows:
            yield self.refuse("padding_idx", f"and only {rows} embeddings", f"use an index from 0 to {rows - 1}")
        if self.sparse and self.scale_grad_by_freq:
            yield self.refuse("scale_grad_by_freq", "which torch cannot do with sparse gradients", "turn one off")

    def canonical(self) -> Component:
        return self if self.padding_idx is None else self.but(padding_idx=self.padding_idx % self.num_embeddings)

    def weights(self) -> Iterator[Weight]:
        yield Weight("weight", (self.num_embeddings, self.embedding_dim), Normal(), zero_row=self.padding_idx)

    @property
    def overwrites_weights(self) -> bool:
        return self.max_norm is not None

    def call(self, call: Call) -> Expr:
        if self.max_norm is not None:
            arguments = [code.attribute(call.module, "weight"), call.inputs["input"], self.max_norm, self.norm_type]
            call = replace(call, inputs={**call.inputs, "input": code.call(_RENORMALISING, arguments)})
        return super().call(call)


class Embedding(_Table):
    """A vector for each index."""

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        needed = context.inputs["input"].counts_to
        if needed is not None and not context.constraints.at_least(self.num_embeddings, needed):
            wants, actual = f"positions below {self.num_embeddings}", f"positions up to {needed - 1}"
            hint = f"raise num_embeddings to {needed}"
            raise context.mismatch("input", wants, actual=actual, hint=hint, param="num_embeddings")
        if self.sparse and self.padding_idx is not None:
            checks.of_rank(context, "..., indices")
        indices = checks.of_dtype(context, checks.INDICES)
        return {"output": TensorType((*indices.shape, self.embedding_dim), context.dtype)}


class EmbeddingBag(_Table):
    """The sum, mean or maximum of a bag of vectors. A bag is a row of the input, or a run that starts at an offset."""

    input_ports = (Port("input"), Port("offsets", optional=True), Port("per_sample_weights", optional=True))

    mode: Literal["sum", "mean", "max"] = "mean"
    include_last_offset: Flag = False

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        for param in ("sparse", "scale_grad_by_freq"):
            if self.mode == "max" and getattr(self, param):
                yield self.refuse(param, "which the mode max does not take", "turn it off")

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        indices = checks.of_dtype(context, checks.INDICES)
        if "per_sample_weights" in context.inputs:
            if self.mode != "sum":
                raise self.refuse("mode", "which takes no per_sample_weights", "set mode to sum")
            checks.like_weights(context, "per_sample_weights")
            checks.of_shape(context, "per_sample_weights", indices.shape, "give one weight for each index")
        return {"output": TensorType((self._bags(context), self.embedding_dim), context.dtype)}

    def _bags(self, context: InferContext) -> Size:
        indices = checks.of_rank(context, "bags, indices", "indices")
        offsets = context.inputs.get("offsets")
        if indices.rank == 2:
            if offsets is not None:
                message = "has offsets, and an input whose rows are bags already"
                raise Problem(Code.WRONG_INPUTS, message, "flatten the input, or unwire offsets", port="offsets")
            return indices.shape[0]
        offsets = checks.present(context, "offsets", "an input of one axis is cut into bags by offsets")
        checks.of_dtype(context, checks.INDICES, "offsets")
        checks.of_rank(context, "bags", port="offsets")
        if self.include_last_offset:
            hint = "the last offset is the end of the last bag"
            checks.long_enough(context, 0, 2, param="include_last_offset", hint=hint, port="offsets")
        return offsets.shape[0] - self.include_last_offset
