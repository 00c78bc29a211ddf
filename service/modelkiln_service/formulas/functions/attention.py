"""Attention: torch's function, and ours, which has what decoders need."""

from modelkiln_service import code
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.attention_code import ATTENTION, MASKED_CAUSAL_ATTENTION
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import Condition, FixedFloat, Flag, Float, Int, OptionalTensor, Tensor
from modelkiln_service.shapes import DType, Shape, Size, TensorType
from modelkiln_service.shapes.sizes import symbols_in

FAMILY = Family("Attention")


@FAMILY.declare(Api.CUSTOM)
def attention(
    call: CallSite,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: OptionalTensor | None = None,
    dropout_p: FixedFloat = 0.0,
    is_causal: Flag = False,
    scale: FixedFloat | None = None,
    window: Int | None = None,
    softcap: FixedFloat | None = None,
    sinks: Tensor | None = None,
    documents: OptionalTensor | None = None,
    past_key: OptionalTensor | None = None,
    past_value: OptionalTensor | None = None,
) -> TensorType:
    for name, tensor in (("query", checks.floating(query)), ("key", key), ("value", value)):
        checks.has_rank(tensor, f"a {name} of [batch, heads, length, width],", 4, 4)
        checks.has_dtype(tensor, name, query.dtype)
        checks.not_empty(call, tensor)
    batch, heads, queries, width = query.shape
    checks.same_shape(call, key.shape, (batch, *key.shape[1:3], width), "a key")
    checks.same_shape(call, value.shape, (*key.shape[:3], value.shape[3]), "a value")
    _grouped(call, query, key)
    lengths = [key.shape[2] + past for past in _past_lengths(call, key, value, past_key, past_value)]
    for length in lengths:
        if is_causal or window is not None or documents is not None:
            checks.at_least(call, length, queries, "the number of keys, of which the queries are the last,")
        # A mask's `S` becomes `P + T`. Were `P` to become `S - T`, it could no longer be 0.
        with call.constraints.keeping(symbols_in([call.constraints.resolve(length)])):
            if attn_mask is not None:
                _check_mask(call, attn_mask, query, (batch, heads, queries, length))
            if documents is not None:
                checks.has_dtype(documents, "documents", DType.INT64, DType.INT32)
                checks.same_shape(call, documents.shape, (batch, length), "documents, one for each key,")
    if sinks is not None:
        checks.same_shape(call, checks.floating(sinks).shape, (heads,), "sinks, one for each head,")
    for name, number in (("window", window), ("softcap", softcap)):
        if number is not None and not 0 < number < 2**62:
            raise checks.invalid(
                f"has {name} {number}, which should be positive, and below 2 ** 62", "None turns it off"
            )
    checks.probability(call, "dropout_p")
    if dropout_p:
        call.pass_on(dropout_p=code.expr("p if self.training else 0.0", p=dropout_p))
    seen = (
        lengths[0] if window is None else call.constraints.minimum(lengths[0], window if is_causal else 2 * window - 1)
    )
    call.checker.count_macs(batch, heads, queries, seen, width + value.shape[3])
    call.write_call(ATTENTION)
    call.follows_model = query.follows(call.checker.dtype)
    return query.with_shape((batch, heads, queries, value.shape[3]))


def _past_lengths(
    call: CallSite, key: TensorType, value: TensorType, past_key: TensorType | None, past_value: TensorType | None
) -> list[Size]:
    """The length of the cache, and also 0 if it may be None and its length does not count as 0 then."""
    if past_key is None and past_value is None:
        return [0]
    if past_key is None or past_value is None or past_key.optional != past_value.optional:
        raise checks.invalid("has only one of past_key and past_value, or one that may be None", "give both alike")
    checks.has_rank(past_key, "a past_key", 4, 4)
    length = call.constraints.resolve(past_key.shape[2])
    for name, past, new in (("past_key", past_key, key), ("past_value", past_value, value)):
        checks.has_dtype(past, name, new.dtype)
        checks.same_shape(call, past.shape, checks.resized(new, 2, length).shape, f"a {name}")
    return [length, 0] if past_key.optional and not call.constraints.vanishes(length) else [length]


def _check_mask(call: CallSite, mask: TensorType, query: TensorType, scores: Shape) -> None:
    checks.has_dtype(mask, "attn_mask", DType.BOOL, query.dtype)
    checks.has_rank(mask, "an attn_mask", 2)
    checks.broadcasts_to(call, mask, scores, "attn_mask")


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
        _check_mask(call, attn_mask, query, scores)
        if is_causal:
            template = "attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)"
            call.write(template, attend=MASKED_CAUSAL_ATTENTION)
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
