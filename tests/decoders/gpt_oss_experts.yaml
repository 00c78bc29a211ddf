# Experts that have biases, and whose matrices are stored with their inputs first.
modelkiln: 1
params: {width: 16, hidden: 8, n_experts: 5, top_k: 3}
inputs:
  x: {shape: [B, T, $width]}
init: {"experts.*": {name: normal, std: 0.5}}
blocks:
  Experts:
    inputs: {x: {}, chosen: {}, weights: {}}
    nodes:
      - {id: gate_up_proj, type: Parameter, params: {shape: [$n_experts, $width, $(2 * hidden)]}}
      - {id: gate_up_proj_bias, type: Parameter, params: {shape: [$n_experts, $(2 * hidden)]}}
      - {id: down_proj, type: Parameter, params: {shape: [$n_experts, $hidden, $width]}}
      - {id: down_proj_bias, type: Parameter, params: {shape: [$n_experts, $width]}}
      - {id: routed, expr: "dispatch(x, chosen, n_experts)"}
      - {id: both, expr: "grouped_mm(routed.rows, gate_up_proj, routed.offs, gate_up_proj_bias)"}
      - {id: gate, expr: "clamp(both[:, ::2], max=7)"}
      - {id: gated, expr: "(clamp(both[:, 1::2], -7, 7) + 1) * gate * sigmoid(1.702 * gate)"}
      - expr: combine(grouped_mm(gated, down_proj, routed.offs, down_proj_bias), routed.slots, weights)
nodes:
  - {id: router, type: Linear, params: {out_features: $n_experts}}
  - {id: top, expr: "topk(router, top_k)"}
  - {id: weights, expr: "softmax(top.values, -1)"}
  - {id: experts, type: Experts, inputs: [x, top.indices, weights]}
