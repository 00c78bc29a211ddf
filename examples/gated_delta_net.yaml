# One linear-attention layer of Qwen3-Next, with its sizes, and the keys of transformers' Qwen3NextGatedDeltaNet.
# To decode, pass each call the two states that the call before it gave. Leaving them out is the same as passing zeros.
modelkiln: 1
name: gated_delta_net
params:
  width: 2048
  key_heads: 16
  value_heads: 32
  key_dim: 128
  value_dim: 128
  kernel: 4
  chunk_size: 64
  eps: 1e-6
  keys: $(key_heads * key_dim)
  values: $(value_heads * value_dim)
  channels: $(2 * keys + values)
inputs:
  hidden_states: {shape: [B, T, $width]}
  conv_state: {shape: [B, $(kernel - 1), $channels], optional: true}
  recurrent_state: {shape: [B, $value_heads, $key_dim, $value_dim], dtype: float32, optional: true}
blocks:
  # A depthwise Conv1d along axis 1. As a conv2d it leaves the channels last in memory, which is several times faster.
  CausalConv:
    inputs: {x: {}, state: {optional: true}}
    nodes:
      - {id: weight, type: Parameter, params: {shape: [$channels, 1, $kernel]}, init: {name: uniform, a: -0.5, b: 0.5}}
      - {id: window, expr: "pad(x, [0, 0, kernel - 1, 0]) if state is None else cat([state, x], 1)"}
      - id: image
        expr: conv2d(permute(window[:, :, None], 0, 3, 1, 2), weight[..., None], groups=channels)
      - {id: y, expr: "flatten(permute(image, 0, 2, 3, 1), 2)"}
      - {id: tail, expr: "clone(window[:, size(x, 1):])"}
    outputs: {y: y, next_state: tail}
nodes:
  - {id: in_proj_qkvz, type: Linear, inputs: hidden_states, params: {out_features: $(channels + values), bias: false}}
  - {id: in_proj_ba, type: Linear, inputs: hidden_states, params: {out_features: $(2 * value_heads), bias: false}}
  # Both projections are laid out by key head.
  - id: projected
    expr: split(unflatten(in_proj_qkvz, -1, [key_heads, -1]), [key_dim] * 2 + [values // key_heads] * 2, -1)
    outputs: [q, k, v, z]
  - {id: gates, expr: "chunk(unflatten(in_proj_ba, -1, [key_heads, -1]), 2, -1)", outputs: [b, a]}
  - {id: qkv, expr: "cat([flatten(projected.q, 2), flatten(projected.k, 2), flatten(projected.v, 2)], -1)"}
  - {id: conv1d, type: CausalConv, inputs: [qkv, conv_state]}
  - {id: mixed, expr: "split(silu(conv1d), [keys, keys, values], -1)", outputs: [q, k, v]}
  - {id: dt_bias, type: Parameter, params: {shape: [$value_heads]}, init: ones}
  - id: A_log
    type: Parameter
    params: {shape: [$value_heads], dtype: float32}
    init: {name: formula, expr: log(0.01 + 15.99 * rand(shape))}
  - id: rule
    expr: >-
      gated_delta_rule(
      unflatten(mixed.q, -1, [key_heads, -1]), unflatten(mixed.k, -1, [key_heads, -1]),
      unflatten(mixed.v, -1, [value_heads, -1]),
      -exp(A_log) * softplus(flatten(gates.a, 2) + dt_bias), sigmoid(flatten(gates.b, 2)),
      initial_state=recurrent_state, use_qk_l2norm=True, chunk_size=chunk_size)
  - {id: norm, type: RMSNorm, inputs: rule.output, params: {eps: $eps}}
  - expr: flatten(norm, 2) * flatten(silu(projected.z), 2)
  - {id: out_proj, type: Linear, params: {out_features: $width, bias: false}}
outputs:
  output: out_proj
  next_conv_state: conv1d.next_state
  next_recurrent_state: rule.final_state
