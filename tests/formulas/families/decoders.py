"""Rotary tables, attention and mixtures of experts: their cases, and each written the slow, plain way."""

import math

import torch

_SCALINGS = [
    "None",
    "{'rope_type': 'linear', 'factor': 4}",
    "{'type': 'llama3', 'factor': 8, 'low_freq_factor': 1, 'high_freq_factor': 4, @context: 64}",
    "{'rope_type': 'yarn', 'factor': 4.0, 'beta_fast': 8, @context: 64}",
    "{'rope_type': 'longrope', 'factor': 4, 'short_factor': [1, 2], 'long_factor': [3, 5.5], @context: 3}",
    "{'rope_type': 'dynamic', 'factor': 2.5, 'max_position_embeddings': 2}",
    "{'rope_type': 'proportional', 'factor': 2, 'partial_rotary_factor': 0.6}",
    "{'rope_type': 'yarn', 'factor': 2, 'max_position_embeddings': 32}",
]
_HEADS = "stack([x, y, z, -x], 1), stack([y, z], 1), stack([z, x], 1)"

POOLS = {
    "scaling": [text.replace("@context", "'original_max_position_embeddings'") for text in _SCALINGS],
    "window": ["2", "1", "None", "5", "0"],
    "softcap": ["None", "0.5", "30"],
    "top_k": ["2", "1", "3"],
}
TABLE = {
    "rope": [
        "@f(x, cos(y[..., :2]), sin(y[..., :2]), {flag})",
        "@f(x[:, None], y[..., :1], z[..., :1], interleaved={flag})",
        "@f(x, y[0, :, 1:3], z[0, :, :2])",
    ],
    "rope_tables": [
        "@f(i, 4, 100, {scaling})[{small}]",
        "@f(arange(size(x, 1)), {count}, scaling={scaling})[0]",
        "@f(tanh(x[..., 0]), tanh(y[0, 0]))[1]",
    ],
    "attention": [
        f"@f({_HEADS}, is_causal={{flag}}, window={{window}}, softcap={{softcap}})",
        f"@f({_HEADS}, m[:, None, None, :, 0], is_causal={{flag}}, sinks=x[0, 0, :4], scale={{positive}})",
        f"@f({_HEADS}, y[:, None, :, :1], documents=i[..., 0], is_causal={{flag}}, softcap={{softcap}})",
        f"@f({_HEADS}, is_causal={{flag}}, window={{window}}, past_key=stack([x, y], 1), past_value=stack([y, y], 1))",
        "@f(x[:, None, -1:], y[:, None], z[:, None, :, :2], m[:, None, None, :, 0], is_causal={flag}, window={window})",
    ],
    "dispatch": ["@f(x, argsort(y)[..., :{top_k}] % 4, 4)[{small}]", "@f(x, i, 30)[0]", "@f(x, i, 30)[2]"],
    "grouped_mm": [
        "@f(flatten(x, 0, 1), stack([outer(y[0, 0], z[0, 0]), diag(z[0, 0])]), int(tensor([{small}, 99])))",
        "@f(x[0], transpose(stack([y[0], z[0], -y[0]]), 1, 2), int(j), z[0, :, 0] * ones_like(x[0, 0, :3, None]))",
        "@f(flatten(x, 0, 1), ones([3, 4, 3]) * arange(3)[:, None, None], int(j * 2))",
    ],
    "combine": [
        "@f(flatten(stack([x, y], -2), 0, -2), dispatch(x, i[..., [0, -1]], 30)[2], z[..., [0, -1]])",
        "@f(flatten(x, 0, -2), dispatch(x, i[..., :1], 30)[2], y[..., :1])",
    ],
}
NEVER_EMPTY = {"attention": "it needs a query and a key"}


def rope(x, cos=10000.0, sin=None, interleaved=False):
    assert x.is_floating_point()
    if sin is None:
        half = x.shape[-1] // 2
        angles = torch.arange(x.shape[-2])[:, None] * cos ** (-torch.arange(half, dtype=torch.float64) / half)
        assert 2 * half == x.shape[-1]
        cos, sin = angles.cos(), angles.sin()
    assert cos.shape == sin.shape and cos.size(-1) and cos.dim() > 1
    turn, half = torch.complex(cos.double(), sin.double()), cos.shape[-1]
    turn = turn[:, None] if (turn.dim(), x.dim()) == (3, 4) else turn
    real, imaginary = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    turned, result = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turn, x.clone()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


def rope_tables(positions, width, theta=10000.0, scaling=None):
    """transformers is the judge of the scalings."""
    frequencies, scale = width, 1
    assert positions.dim() and (isinstance(width, int) or width.dim() == 1)
    if not isinstance(width, torch.Tensor):
        assert width > 0 and width % 2 == 0
        frequencies = theta ** -(torch.arange(0, width, 2) / width)
    if scaling:
        from transformers import LlamaConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        name = scaling.get("rope_type", scaling.get("type"))
        rope = {**scaling, "rope_type": name, "rope_theta": theta}
        context = rope.pop("max_position_embeddings", 2048)
        config = LlamaConfig(head_dim=width, max_position_embeddings=context, rope_parameters=rope)
        length = max(positions.flatten().tolist(), default=0) + 1
        frequencies, scale = ROPE_INIT_FUNCTIONS[name](config, "cpu", seq_len=length)
    angles = positions.float()[..., None] * frequencies.float()
    return angles.cos() * scale, angles.sin() * scale


def attention(
    query, key, value, attn_mask=None, *, is_causal=False, scale=None, window=None, softcap=None, sinks=None, **more
):
    if more.get("past_key") is not None:
        key, value = torch.cat([more["past_key"], key], 2), torch.cat([more["past_value"], value], 2)
    (_, heads, queries, width), length = query.shape, key.size(2)
    assert heads % key.size(1) == 0 and key.shape[:3] == value.shape[:3] and len(key) == len(query)
    assert window is None or window > 0
    key, value = (each.repeat_interleave(heads // each.size(1), 1).double() for each in (key, value))
    scores = query.double() @ key.mT * (scale or width**-0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    behind = torch.arange(length - queries, length)[:, None] - torch.arange(length)
    visible = (behind >= (0 if is_causal else -math.inf)) & (behind.abs() < (window or math.inf))
    if (documents := more.get("documents")) is not None:
        visible = visible & (documents[:, None, length - queries :, None] == documents[:, None, None])
    if attn_mask is not None:
        attn_mask = attn_mask.expand_as(scores)
        visible, scores = (
            (visible & attn_mask, scores) if attn_mask.dtype is torch.bool else (visible, scores + attn_mask)
        )
    weights = scores.exp() * visible
    total = weights.sum(-1, True) + (0 if sinks is None else sinks.double().exp().view(heads, 1, 1))
    return (weights / total.where(total > 0, 1) @ value).to(query.dtype)


def dispatch(x, experts, n):
    assert experts.shape[:-1] == x.shape[:-1] and (experts < n).all()
    choices = experts.flatten().tolist()
    order = sorted(range(len(choices)), key=choices.__getitem__)
    rows = x.reshape(-1, x.size(-1))[[each // experts.size(-1) for each in order]]
    offs = torch.tensor([sum(choice <= expert for choice in choices) for expert in range(n)], dtype=torch.int32)
    return rows, offs, torch.tensor([*map(order.index, range(len(order)))], dtype=torch.int64).view(experts.shape)


def grouped_mm(mat_a, mat_b, offs, bias=None):
    assert (mat_a.dim(), mat_b.dim(), offs.shape, mat_a.size(1)) == (2, 3, mat_b.shape[:1], mat_b.size(1))
    assert mat_b.numel() and offs.dtype is torch.int32
    groups = [int((offs[:-1] <= row).sum()) for row in range(len(mat_a))]
    result = (mat_a[:, None] @ mat_b[groups])[:, 0]
    return result if bias is None else result + bias.view(len(mat_b), -1)[groups]


def combine(rows, slots, weights):
    assert rows.dim() == 2 and len(rows) == slots.numel() and slots.shape == weights.shape
    return (weights.double()[..., None, :] @ rows[slots].double())[..., 0, :].to(rows.dtype)


ORACLES = {each.__name__: each for each in (rope, rope_tables, attention, dispatch, grouped_mm, combine)}
