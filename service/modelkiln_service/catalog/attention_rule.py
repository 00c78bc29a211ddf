"""The shape rule and masks for one use of attention, which MultiheadAttention and the Transformer layers share."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from modelkiln_service import code
from modelkiln_service.catalog.attention_code import CAUSAL_MASK
from modelkiln_service.catalog.builtin import Builtin
from modelkiln_service.catalog.component import Call, InferContext
from modelkiln_service.catalog.initialisers import Uniform, Weight
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import DType, Shape, Size, checks, format_shape, product


def xavier(name: str, rows: int, columns: int) -> Weight:
    bound = math.sqrt(6 / (rows + columns))
    return Weight(name, (rows, columns), Uniform(-bound, bound))


def check_heads(layer: Builtin, param: str, width: int | None) -> Iterator[Problem]:
    if width and width % getattr(layer, param):
        yield layer.refuse(param, f"which does not divide its width of {width}", f"make {param} a divisor of {width}")


class AttentionUse(NamedTuple):
    """One use of attention within a layer, by the names that the layer has for its parts."""

    query: str
    key: str
    mask: str
    padding_mask: str
    is_causal: str

    def check(self, context: InferContext, heads: int, *, batch_first: bool) -> tuple[Shape, Size, Size]:
        """The batch size as a shape of one axis or none, and the numbers of queries and of keys."""
        checks.like_weights(context, self.query)
        checks.like_weights(context, self.key)
        batch, queries, _ = checks.sequence(context, self.query, batch_first=batch_first)
        key_batch, keys, width = checks.sequence(context, self.key, batch_first=batch_first)
        if key_batch != batch:
            shape = (*batch, keys, width) if batch_first else (keys, *batch, width)
            hint = f"its batch size, on axis {int(not batch_first)}, must be that of {self.query}: check batch_first"
            checks.of_shape(context, self.key, shape, hint)
        for port in (self.mask, self.padding_mask):
            if port in context.inputs:
                checks.of_dtype(context, {DType.BOOL, context.dtype}, port)
        if self.padding_mask in context.inputs:
            hint = "it marks the keys of each sample that are padding"
            checks.of_shape(context, self.padding_mask, (*batch, keys), hint)
        if self.mask in context.inputs:
            shared, separate = (queries, keys), (product(batch) * heads, queries, keys)
            hint = f"it is {format_shape(shared)}, or {format_shape(separate)} for each head of each sample"
            checks.of_shape(context, self.mask, separate if context.inputs[self.mask].rank == 3 else shared, hint)
        return batch, queries, keys

    def keywords(self, layer: Builtin, call: Call, *, batch_first: bool) -> dict[str, object]:
        """The masks of a call. torch's causal flag is only a hint that a mask is causal, so the mask is made here."""
        keywords: dict[str, object] = {p: call.inputs[p] for p in (self.mask, self.padding_mask) if p in call.inputs}
        if getattr(layer, self.is_causal):
            axis = int(batch_first and call.types[self.query].rank == 3)
            options = {"axis": axis} | ({"mask": call.inputs[self.mask]} if self.mask in call.inputs else {})
            if self.padding_mask in call.types and call.types[self.padding_mask].dtype.is_floating:
                options["additive"] = True
            keywords[self.mask] = code.call(CAUSAL_MASK, [call.inputs[self.query], call.inputs[self.key]], options)
            if self.mask not in call.inputs:
                keywords[self.is_causal] = True
        return keywords
