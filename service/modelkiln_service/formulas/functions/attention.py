"""Attention, and rotary positions."""

from modelkiln_service import code
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Condition, FixedFloat, Flag, Float, OptionalTensor, Tensor
from modelkiln_service.shapes import DType, Shape, TensorType

FAMILY = Family("Attention")

_ROPE = code.helper(
    "_rope",
    '''
    def _rope(x: torch.Tensor, theta: float) -> torch.Tensor:
        """Rotates the two halves of the last axis, by angles that grow along the axis before it."""
        width = x.size(-1)
        # In float32 whatever x is: bfloat16 cannot count positions past 256.
        frequencies = theta ** (torch.arange(0, -width, -2, dtype=torch.float32, device=x.device) / width)
        angles = torch.outer(torch.arange(x.size(-2), dtype=torch.float32, device=x.device), frequencies)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    ''',
)

_MASKED_CAUSAL_ATTENTION = code.helper(
    "_masked_causal_attention",
    '''
    def _masked_causal_attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        enable_gqa: bool,
    ) -> torch.Tensor:
        """torch takes a mask or is_causal, and not both. Without a mask, this keeps its faster causal kernels."""
        if is_causal and mask is not None:
            causal = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=query.device).tril()
            mask = mask & causal if mask.dtype == torch.bool else mask.masked_fill(~causal, float("-inf"))
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal and mask is None, scale=scale, enable_gqa=enable_gqa
        )
    ''',
)


@FAMILY.declare(Api.CUSTOM)
def rope(call: CallSite, x: Tensor, theta: FixedFloat = 10000.0) -> TensorType:
    checks.has_rank(checks.floating(x), "a tensor", 2)
    if not theta > 0:
        raise checks.invalid(f"has theta {theta}, which is not positive")
    if not call.constraints.divisible(x.shape[-1], 2):
        message = f"cannot rotate the halves of a last axis of size {x.shape[-1]}"
        raise checks.shape_error(message, "make that size even")
    call.write("rotate(x, theta)", rotate=_ROPE)
    return x


@FAMILY.declare(Api.FUNCTIONAL)
def scaled_dot_product_attention(
    call: CallSite,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: OptionalTensor | None = None,
    dropout_p: Float = 0.0,
    is_causal: Condition = False,
    scale: Float | None = None,
    enable_gqa: Flag = False,
) -> TensorType:
    for name, tensor in (("query", checks.floating(query)), ("key", key), ("value", value)):
        checks.has_rank(tensor, f"a {name}", 3 if enable_gqa else 2)
        checks.has_dtype(tensor, name, query.dtype)
    checks.same_size(call, query.shape[-1], key.shape[-1], "the widths of query and key")
    checks.same_size(call, key.shape[-2], value.shape[-2], "the lengths of key and value")
    key_batch, value_batch = (_grouped(call, query, t) if enable_gqa else t.shape[:-2] for t in (key, value))
    scores = (*call.checker.broadcast(query.shape[:-2], key_batch), query.shape[-2], key.shape[-2])
    result = (*call.checker.broadcast(scores[:-2], value_batch), query.shape[-2], value.shape[-1])
    if result[:-2] != query.shape[:-2]:
        # Given an empty tensor, torch skips the broadcasting.
        for tensor in (query, value):
            checks.not_empty(call, tensor)
    if attn_mask is not None:
        checks.has_dtype(attn_mask, "attn_mask", DType.BOOL, query.dtype)
        checks.has_rank(attn_mask, "an attn_mask", 2)
        checks.broadcasts_to(call, attn_mask, scores, "attn_mask")
        if is_causal:
            template = "attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)"
            call.write(template, attend=_MASKED_CAUSAL_ATTENTION)
    checks.probability(call, "dropout_p")
    if isinstance(dropout_p, float) and dropout_p > 0:
        message, hint = "has a dropout_p that stays on in eval mode", f"write dropout_p={dropout_p} if training else 0"
        call.checker.warnings.append(Problem(Code.SUSPICIOUS_PARAM, message, hint))
    if is_causal is True:
        call.checker.check_causal(query.shape[-2], key.shape[-2])
    call.checker.count_macs(*scores, query.shape[-1])
    call.checker.count_macs(*result, key.shape[-2])
    return query.with_shape(result)


def _grouped(call: CallSite, query: TensorType, shared: TensorType) -> Shape:
    """The leading axes of a key or value, once each of its heads serves a group of the query's."""
    if not call.constraints.divisible(query.shape[-3], shared.shape[-3]):
        message = f"cannot share {shared.shape[-3]} key and value heads among {query.shape[-3]} query heads"
        raise checks.shape_error(message, hint="the query's heads must be a multiple of them")
    return (*shared.shape[:-3], query.shape[-3])
