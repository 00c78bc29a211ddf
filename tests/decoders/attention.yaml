modelkiln: 1
params:
  heads: 4
  kv_heads: 2
  head_dim: 8
  rotated: $head_dim
  interleaved: false
  scaling: {type: dict, optional: true}
  window: {type: int, optional: true}
  softcap: {type: float, optional: true}
  scale: {type: float, optional: true}
  has_sinks: false
  bias: false
inputs:
  x: {shape: [B, T, 32]}
  positions: {shape: [B, T], dtype: int64}
init:
  "@Linear.weight": {name: normal, std: 0.25}
nodes:
  - {id: sinks, type: Parameter, params: {shape: [$heads]}, init: normal, when: $has_sinks}
  - {id: q_proj, type: Linear, inputs: x, params: {out_features: $(heads * head_dim), bias: $bias}}
  - {id: k_proj, type: Linear, inputs: x, params: {out_features: $(kv_heads * head_dim), bias: $bias}}
  - {id: v_proj, type: Linear, inputs: x, params: {out_features: $(kv_heads * head_dim), bias: $bias}}
  - {id: rotary, expr: "rope_tables(positions, rotated, 100, scaling)"}
  - {id: q, expr: "rope(transpose(unflatten(q_proj, -1, [-1, head_dim]), 1, 2), rotary.cos, rotary.sin, interleaved)"}
  - {id: k, expr: "rope(transpose(unflatten(k_proj, -1, [-1, head_dim]), 1, 2), rotary.cos, rotary.sin, interleaved)"}
  - {id: v, expr: "transpose(unflatten(v_proj, -1, [-1, head_dim]), 1, 2)"}
  - id: attended
    expr: >-
      attention(q, k, v, is_causal=True, scale=scale, window=window, softcap=softcap,
      sinks=sinks if has_sinks else None, documents=cumsum(positions == 0, -1))
  - expr: flatten(transpose(attended, 1, 2), 2)
  - {id: o_proj, type: Linear, params: {out_features: 32, bias: $bias}}
