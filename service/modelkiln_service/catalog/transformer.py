"""torch's Transformer, its two stacks and their layers. A stack takes its layer's params directly."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from modelkiln_service import code
from modelkiln_service.catalog.attention import MultiheadAttention
from modelkiln_service.catalog.attention_code import SCRIPTABLE_WITHOUT_BIASES, unfused
from modelkiln_service.catalog.attention_rule import AttentionUse, check_heads, xavier
from modelkiln_service.catalog.builtin import Builtin, dense_weights, known, torch_layer
from modelkiln_service.catalog.component import Call, Component, InferContext, Port
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.catalog.normalisation import scale_and_shift
from modelkiln_service.catalog.params import Count, Depth, Flag, NonNegative, Probability
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Problem
from modelkiln_service.shapes import DType, TensorType, checks

_TARGET = AttentionUse("tgt", "tgt", "tgt_mask", "tgt_key_padding_mask", "tgt_is_causal")
_MEMORY = AttentionUse("tgt", "memory", "memory_mask", "memory_key_padding_mask", "memory_is_causal")
_SOURCE = AttentionUse("src", "src", "src_mask", "src_key_padding_mask", "is_causal")

_ATTENTIONS = ("self_attn", "multihead_attn")
"""An encoder layer has the first, and a decoder layer has both."""


def _ports(tensors: Iterable[str], uses: tuple[AttentionUse, ...]) -> tuple[Port, ...]:
    masks = [use.mask for use in uses] + [use.padding_mask for use in uses]
    return (*map(Port, tensors), *(Port(name, optional=True) for name in masks))


def _under(prefix: str, weights: Iterable[Weight]) -> Iterator[Weight]:
    return (replace(weight, name=f"{prefix}.{weight.name}") for weight in weights)


class _Transformer(Builtin):
    uses: ClassVar[tuple[AttentionUse, ...]]
    """Its uses of attention. The last one's query becomes the output."""

    d_model: Count | None = None
    nhead: Count
    dim_feedforward: Count = 2048
    dropout: Probability = 0.1
    activation: Literal["relu", "gelu"] = "relu"
    layer_norm_eps: NonNegative = 1e-5
    batch_first: Flag = False
    norm_first: Flag = False
    bias: Flag = True

    def conflicts(self) -> Iterator[Problem]:
        return check_heads(self, "nhead", self.d_model)

    def _depth(self, use: AttentionUse) -> int:
        """In how many layers this use of attention is made."""
        return 1

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        width = self.d_model
        for use in self.uses:
            actual = checks.sequence(context, use.key, batch_first=self.batch_first)[2]
            width = context.size_param("d_model", width, actual, "features", use.key)
            batch, queries, keys = use.check(context, self.nhead, batch_first=self.batch_first)
            hidden = self.dim_feedforward if use.query == use.key else 0
            context.count_macs(2 * self._depth(use) * width, *batch, queries, keys + width + hidden)
            context.count_macs(2 * self._depth(use) * width * width, *batch, keys)
            if getattr(self, use.is_causal):
                context.check_causal(queries, keys, use.is_causal)
        for problem in check_heads(self, "nhead", width):
            raise problem
        port = self.uses[-1].query
        checks.warn_if_batch_is_time(context, port, batch_first=self.batch_first)
        return {"output": context.inputs[port]}

    def weights(self) -> Iterator[Weight]:
        return self._layer_weights(len(self.uses))

    def _layer_weights(self, attentions: int) -> Iterator[Weight]:
        width = known(self.d_model)
        attention = MultiheadAttention.model_construct(embed_dim=width, num_heads=self.nhead, bias=self.bias)
        for name in _ATTENTIONS[:attentions]:
            yield from _under(name, attention.weights())
        yield from dense_weights(width, self.dim_feedforward, bias=self.bias, prefix="linear1.")
        yield from dense_weights(self.dim_feedforward, width, bias=self.bias, prefix="linear2.")
        for number in range(1, attentions + 2):
            yield from scale_and_shift((width,), bias=self.bias, prefix=f"norm{number}.")

    def _layers_weights(self, attentions: int, depth: int) -> Iterator[Weight]:
        layer = list(self._layer_weights(attentions))
        for index in range(depth):
            yield from _under(f"layers.{index}", layer)

    def _layer_keywords(self) -> dict[str, Any]:
        shared = {name: value for name, value in self.keywords().items() if name in _Transformer.model_fields}
        return {"d_model": self.d_model, "nhead": self.nhead} | shared

    def _module(self) -> Expr:
        return torch_layer(self.type_name(), **self._layer_keywords())

    def constructor(self, dtype: DType) -> Expr | None:
        return unfused(self._module() if self.bias else code.call(SCRIPTABLE_WITHOUT_BIASES, [self._module()]))

    def call(self, call: Call) -> Expr:
        keywords: dict[str, object] = {}
        for use in self.uses:
            keywords |= use.keywords(self, call, batch_first=self.batch_first)
            if use.mask in keywords:
                # Left unsaid, a stack would compare the mask with a causal one at each call, which cannot be exported.
                keywords.setdefault(use.is_causal, False)
        tensors = [call.inputs[port.name] for port in self.input_ports if not port.optional]
        return code.call(call.module, tensors, keywords)


class TransformerEncoderLayer(_Transformer):
    """Self-attention and a feed-forward network. `is_causal` needs no mask, and adds to one."""

    uses = (_SOURCE,)
    input_ports = _ports(["src"], uses)

    is_causal: Flag = False


class TransformerDecoderLayer(_Transformer):
    """Self-attention, attention to `memory`, and a feed-forward network. It is causal only with `tgt_is_causal`."""

    uses = (_TARGET, _MEMORY)
    input_ports = _ports(["tgt", "memory"], uses)

    tgt_is_causal: Flag = False
    memory_is_causal: Flag = False


class _Stack(_Transformer):
    fixed_keywords: ClassVar[dict[str, object]] = {}

    num_layers: Depth = 6
    norm: Flag | None = False

    def canonical(self) -> Component:
        return self.but(norm=bool(self.norm))

    def _depth(self, use: AttentionUse) -> int:
        return self.num_layers

    def weights(self) -> Iterator[Weight]:
        yield from self._layers_weights(len(self.uses), self.num_layers)
        if self.norm:
            yield from scale_and_shift((known(self.d_model),), bias=True, prefix="norm.")

    def _module(self) -> Expr:
        layer = torch_layer(f"{self.type_name()}Layer", **self._layer_keywords())
        norm = {"norm": torch_layer("LayerNorm", normalized_shape=self.d_model)} if self.norm else {}
        return torch_layer(self.type_name(), layer, num_layers=self.num_layers, **norm, **self.fixed_keywords)


class TransformerEncoder(_Stack):
    """`num_layers` encoder layers, and a closing LayerNorm if `norm` is true."""

    uses = (_SOURCE._replace(mask="mask"),)
    input_ports = _ports(["src"], uses)
    # Left on, torch would warn wherever it could not use nested tensors, which `unfused` rules out anyway.
    fixed_keywords: ClassVar = {"enable_nested_tensor": False}

    is_causal: Flag = False


class TransformerDecoder(_Stack):
    """`num_layers` decoder layers, and a closing LayerNorm if `norm` is true."""

    uses = TransformerDecoderLayer.uses
    input_ports = TransformerDecoderLayer.input_ports

    tgt_is_causal: Flag = False
    memory_is_causal: Flag = False


class Transformer(_Transformer):
    """An encoder of `src` and a decoder of `tgt`. The decoder is causal only with `tgt_is_causal`."""

    uses = (_SOURCE._replace(is_causal="src_is_causal"), _TARGET, _MEMORY._replace(key="src"))
    input_ports = _ports(["src", "tgt"], uses)

    nhead: Count = 8
    num_encoder_layers: Depth = 6
    num_decoder_layers: Depth = 6
    src_is_causal: Flag = False
    tgt_is_causal: Flag = False
    memory_is_causal: Flag = False

    def _depth(self, use: AttentionUse) -> int:
        return self.num_encoder_layers if use.query == "src" else self.num_decoder_layers

    def weights(self) -> Iterator[Weight]:
        sides = {"encoder": (1, self.num_encoder_layers), "decoder": (2, self.num_decoder_layers)}
        for side, (attentions, depth) in sides.items():
            # Unlike its parts, torch's whole Transformer draws every matrix again, by Xavier's rule.
            for weight in _under(side, self._layers_weights(attentions, depth)):
                yield xavier(weight.name, *weight.shape) if len(weight.shape) == 2 else weight
            yield from scale_and_shift((known(self.d_model),), bias=self.bias, prefix=f"{side}.norm.")

    def _module(self) -> Expr:
        keywords = self._layer_keywords()
        norm = torch_layer("LayerNorm", normalized_shape=self.d_model, eps=self.layer_norm_eps, bias=self.bias)
        layer = torch_layer("TransformerEncoderLayer", **keywords)
        # The encoder is made here since torch's own would use nested tensors, or warn that it cannot.
        encoder = torch_layer(
            "TransformerEncoder", layer, num_layers=self.num_encoder_layers, norm=norm, enable_nested_tensor=False
        )
        return torch_layer(
            "Transformer", **keywords, num_decoder_layers=self.num_decoder_layers, custom_encoder=encoder
        )
