"""What a formula means: its text, run by Python with torch's functions. Ours are written here the slow, plain way."""

import math
import warnings

import torch
import torch.nn.functional as F

from tests.formulas import families
from tests.formulas.families.parts import with_places


def with_self_loops(edge_index, n):
    edges = [edge for edge in edge_index.T.tolist() if edge[0] != edge[1]]
    return torch.tensor(edges + [[node, node] for node in range(n)]).T


def segment_softmax(x, index, n):
    result = torch.zeros_like(x)
    for segment in range(n):
        result[index == segment] = x[index == segment].softmax(0)
    return result


def scaled_dot_product_attention(query, key, value, attn_mask=None, is_causal=False, **options):
    # torch's plain kernel refuses unequal lengths, and its fused one does not look.
    assert key.shape[-2] == value.shape[-2]
    if attn_mask is not None and is_causal:
        F.scaled_dot_product_attention(query, key, value, attn_mask, **options)
        past = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
        attn_mask = attn_mask & past if attn_mask.dtype is torch.bool else torch.where(past, attn_mask, -math.inf)
        is_causal = False
    return F.scaled_dot_product_attention(query, key, value, attn_mask, is_causal=is_causal, **options)


def _on_numbers_too(name):
    return lambda x: getattr(torch if isinstance(x, torch.Tensor) else math, name)(x)


def _with_numeric_bounds(name):
    """A bool bound counts as an integer, which matters only where the tensor is of bools too."""

    def clamp(x, *bounds, **named):
        def numeric(bound):
            return int(bound) if isinstance(bound, bool) else bound

        return getattr(torch, name)(x, *map(numeric, bounds), **{key: numeric(each) for key, each in named.items()})

    return clamp


def _casting_first(name):
    """torch casts to `dtype` first too, but refuses an integer one where the floats need a gradient."""

    def accumulate(x, *arguments, **named):
        x = x if named.get("dtype", x.dtype).is_floating_point else x.detach()
        return getattr(torch, name)(x, *arguments, **named)

    return accumulate


_METHODS = (
    "size numel dim reshape reshape_as view_as permute expand expand_as repeat tile unfold new_zeros new_ones new_full"
)
_CASTS = "to type type_as float double half bfloat16 int long bool contiguous"
_SPECIAL = {
    **{name: getattr(torch.Tensor, name) for name in f"{_METHODS} {_CASTS}".split()},
    **{name: _on_numbers_too(name) for name in ("sqrt", "log")},
    **{name: getattr(torch, name) for name in ("softmax", "log_softmax", "tanh", "sigmoid")},
    **{function.__name__: function for function in (with_self_loops, segment_softmax)},
    "scaled_dot_product_attention": scaled_dot_product_attention,
    **{name: _with_numeric_bounds(name) for name in ("clamp", "clip", "clamp_min", "clamp_max")},
    **{name: _casting_first(name) for name in ("sum", "prod", "cumsum", "cumprod")},
    "squeeze": lambda x, dim=None: x.squeeze() if dim is None else x.squeeze(dim),
    "view": torch.Tensor.reshape,
    "len": len,
    "inf": math.inf,
    "training": True,
    **families.gathered("ORACLES"),
}


class _Names(dict):
    def __missing__(self, name):
        return getattr(F, name, None) or getattr(torch, name)


def evaluate(text, tensors):
    # Where a dtype has a cast of the same name, only the cast is ever called.
    for dtype in ("bool", "bfloat16"):
        text = text.replace(f"dtype={dtype}", f"dtype=torch.{dtype}").replace(f", {dtype})", f", torch.{dtype})")
    text = with_places(text).replace("(bfloat16)", "(torch.bfloat16)")
    with warnings.catch_warnings(action="ignore"):
        return eval(text, {}, _Names(_SPECIAL, torch=torch, **tensors))
