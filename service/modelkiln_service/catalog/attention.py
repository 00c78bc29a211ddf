"""Multi-head attention."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from modelkiln_service import code
from modelkiln_service.catalog.attention_code import WITH_WEIGHTS, unfused
from modelkiln_service.catalog.attention_rule import AttentionUse, check_heads, xavier
from modelkiln_service.catalog.builtin import Builtin, by_fan_in, known, torch_layer
from modelkiln_service.catalog.component import Call, Component, InferContext, Port
from modelkiln_service.catalog.initialisers import ZEROS, Normal, Weight
from modelkiln_service.catalog.params import Count, Flag, Probability
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import DType, TensorType, checks


class MultiheadAttention(Builtin):
    """Attention with projections. With one of `key` and `value`, it serves as both; with neither, `query` does.

    `is_causal` needs no mask, and adds to one. The weights are computed only if `attn_output_weights` is read.
    """

    input_ports = (
        Port("query"),
        *(Port(name, optional=True) for name in ("key", "value", "key_padding_mask", "attn_mask")),
    )
    output_ports = ("attn_output", "attn_output_weights")
    call_params = ("is_causal", "average_attn_weights")

    embed_dim: Count | None = None
    num_heads: Count
    dropout: Probability = 0.0
    bias: Flag = True
    add_bias_kv: Flag = False
    add_zero_attn: Flag = False
    kdim: Count | None = None
    vdim: Count | None = None
    batch_first: Flag = False
    is_causal: Flag = False
    average_attn_weights: Flag = True

    def conflicts(self) -> Iterator[Problem]:
        return check_heads(self, "num_heads", self.embed_dim)

    def canonical(self) -> Component:
        return self.but(**{param: None for param in ("kdim", "vdim") if getattr(self, param) == self.embed_dim})

    @staticmethod
    def _sources(port: str, types: Mapping[str, TensorType]) -> list[str]:
        """The ports that may serve as the key or the value, in order, up to one that is never None."""
        wired = [name for name in (port, "value" if port == "key" else "key", "query") if name in types]
        return wired[: 1 + next(index for index, name in enumerate(wired) if not types[name].optional)]

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        width = checks.sequence(context, "query", batch_first=self.batch_first)[2]
        width = context.size_param("embed_dim", self.embed_dim, width, "features", "query")
        for problem in check_heads(self, "num_heads", width):
            raise problem
        key = self._sources("key", context.inputs)[0]
        attention = AttentionUse("query", key, "attn_mask", "key_padding_mask", "is_causal")
        batch, queries, keys = attention.check(context, self.num_heads, batch_first=self.batch_first)
        if self.is_causal:
            context.check_causal(queries, keys)
        projected = self._width(context, "key", "kdim", width) + self._width(context, "value", "vdim", width)
        checks.warn_if_batch_is_time(context, "query", batch_first=self.batch_first)
        attended = keys + self.add_bias_kv + self.add_zero_attn
        context.count_macs(2 * width, *batch, queries, width + attended)
        context.count_macs(width * projected, *batch, keys)
        heads = () if self.average_attn_weights else (self.num_heads,)
        return {
            "attn_output": context.inputs["query"],
            "attn_output_weights": TensorType((*batch, *heads, queries, attended), context.dtype),
        }

    def _width(self, context: InferContext, role: str, param: str, embed_dim: int) -> int:
        """`kdim` or `vdim`. It defaults to a given `embed_dim`, as in torch, and else follows from the input."""
        width = getattr(self, param) or self.embed_dim
        leading = context.inputs[self._sources("key", context.inputs)[0]].shape[:-1]
        for port in self._sources(role, context.inputs):
            checks.like_weights(context, port)
            actual = checks.sequence(context, port, batch_first=self.batch_first)[2]
            try:
                width = context.size_param(param, width, actual, f"{role} features", port)
            except Problem as problem:
                problem.hint = f"set {param} to the width of the {role}"
                raise
            if port != "query" or not self._falls_back_whole(context):
                checks.of_shape(context, port, (*leading, actual), "there must be a value for each key")
        context.filled[param] = None if width == embed_dim else width
        return known(width)

    @staticmethod
    def _falls_back_whole(context: InferContext) -> bool:
        """Whether the query replaces the key and the value together, and nothing else depends on their length."""
        return len(context.inputs) == 2 and "attn_output_weights" not in context.wanted

    def weights(self) -> Iterator[Weight]:
        width = known(self.embed_dim)
        if self.kdim or self.vdim:
            for name, inputs in zip("qkv", (width, self.kdim or width, self.vdim or width), strict=True):
                yield xavier(f"{name}_proj_weight", width, inputs)
        else:
            yield xavier("in_proj_weight", 3 * width, width)
        if self.bias:
            yield Weight("in_proj_bias", (3 * width,), ZEROS)
        for name in ("bias_k", "bias_v") if self.add_bias_kv else ():
            yield Weight(name, (1, 1, width), Normal(std=1 / math.sqrt(width)))
        yield Weight("out_proj.weight", (width, width), by_fan_in(width))
        if self.bias:
            yield Weight("out_proj.bias", (width,), ZEROS)

    def constructor(self, dtype: DType) -> Expr | None:
        return unfused(torch_layer(self.type_name(), **self.keywords()))

    def call(self, call: Call) -> Expr:
        key, value = (self._first_present(call, role) for role in ("key", "value"))
        resolved = replace(call, inputs={**call.inputs, "key": key})
        attention = AttentionUse("query", "key", "attn_mask", "key_padding_mask", "is_causal")
        keywords = attention.keywords(self, resolved, batch_first=self.batch_first)
        if self.add_bias_kv or self.add_zero_attn:
            # Given the hint, torch would drop the mask, and hide these extra keys as if they were in the future.
            keywords.pop("is_causal", None)
        arguments = [call.inputs["query"], key, value]
        if "attn_output_weights" not in call.wanted:
            return code.call(call.module, arguments, keywords | {"need_weights": False})
        if not self.average_attn_weights:
            keywords["average_attn_weights"] = False
        return code.call(WITH_WEIGHTS, [code.call(call.module, arguments, keywords)])

    def _first_present(self, call: Call, role: str) -> Expr:
        *preferred, result = (call.inputs[port] for port in self._sources(role, call.types))
        for tensor in reversed(preferred):
            result = code.expr("x if x is not None else other", x=tensor, other=result)
        return result
