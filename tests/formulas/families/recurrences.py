"""The chunked recurrences' cases, and their oracles: one step at a time, in float64."""

import torch

POOLS = {"chunk": ["4", "1", "2", "3", "64"], "result": ["0", "1"]}

# Two heads share one group.
_VALUES, _GATE = "stack([x, tanh(x)], 2)", "sigmoid(stack([x[..., 0], y[..., 0]], 2))"
_MAMBA = f"{_VALUES}, {_GATE}, -tensor([0.1, 2.0]), y[:, :, None], tanh(x[:, :, None])"
_DELTA = f"x[:, :, None], tanh(y[:, :, None]) / 2, {_VALUES}, -{_GATE} / 4, {_GATE}"
_STATE = f"{_VALUES}[:, 0, :, :, None] * tanh(y[:, :1, None])"

TABLE = {
    "mamba2_scan": [
        f"@f({_MAMBA}, chunk_size={{chunk}})[{{result}}]",
        f"@f({_MAMBA}, tensor([1.0, -2.0]), initial_state={_STATE}, seq_idx=i[..., 0],"
        " chunk_size={chunk})[{result}]",
    ],
    "gated_delta_rule": [
        f"@f({_DELTA}, chunk_size={{chunk}})[{{result}}]",
        f"@f({_DELTA}, scale={{positive}}, initial_state={_STATE}, seq_idx=i[..., 0],"
        " use_qk_l2norm={flag}, chunk_size={chunk})[{result}]",
    ],
}

NEVER_EMPTY = dict.fromkeys(TABLE, "a chunk has at least one step")


def _for_each_head(shared, values):
    assert shared.dim() == values.dim() == 4
    assert shared.shape[:2] == values.shape[:2]
    assert values.shape[2] % shared.shape[2] == 0
    return shared.double().repeat_interleave(values.shape[2] // shared.shape[2], 2)


def _run(step, values, state_shape, initial_state, seq_idx):
    assert initial_state is None or initial_state.shape == state_shape
    assert seq_idx is None or (seq_idx.shape == values.shape[:2] and not seq_idx.is_floating_point())
    state = torch.zeros(state_shape, dtype=torch.float64) if initial_state is None else initial_state.double()
    outputs = []
    for t in range(values.shape[1]):
        if seq_idx is not None and t > 0:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1]).view(-1, 1, 1, 1)
        state, output = step(state, t)
        outputs.append(output)
    return torch.stack(outputs, 1).to(values.dtype), state.to(torch.promote_types(values.dtype, torch.float32))


def mamba2_scan(x, dt, A, B, C, D=None, *, initial_state=None, seq_idx=None, chunk_size=64):
    assert (dt.shape, A.shape, B.shape) == (x.shape[:3], x.shape[2:3], C.shape)
    assert D is None or D.shape == A.shape
    u, dt, A, B, C = x.double(), dt.double(), A.double(), _for_each_head(B, x), _for_each_head(C, x)
    skip = 0 if D is None else D.double()[:, None]

    def step(state, t):
        written = torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], u[:, t], B[:, t])
        state = (dt[:, t] * A).exp()[..., None, None] * state + written
        return state, torch.einsum("bhpn,bhn->bhp", state, C[:, t]) + skip * u[:, t]

    return _run(step, x, (len(x), *x.shape[2:], B.shape[3]), initial_state, seq_idx)


def gated_delta_rule(
    q, k, v, g, beta, *, scale=None, initial_state=None, seq_idx=None, use_qk_l2norm=False, chunk_size=64
):
    assert (q.shape, g.shape, beta.shape) == (k.shape, v.shape[:3], v.shape[:3])
    q, k = _for_each_head(q, v), _for_each_head(k, v)
    if use_qk_l2norm:
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    scale = k.shape[3] ** -0.5 if scale is None else scale

    def step(state, t):
        state = g[:, t, :, None, None].double().exp() * state
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t].double(), k[:, t], error)
        return state, scale * torch.einsum("bhk,bhkv->bhv", q[:, t], state)

    return _run(step, v, (len(v), v.shape[2], k.shape[3], v.shape[3]), initial_state, seq_idx)


ORACLES = {"mamba2_scan": mamba2_scan, "gated_delta_rule": gated_delta_rule}
