blocks:
  swiglu:
    role: feedforward
    doc: A hidden layer gated by SiLU, with Llama's keys.
    params: {d_model: {type: int}, hidden_dim: {type: int}, bias: false}
    tensor_parallel: {gate_proj: columns, up_proj: columns, down_proj: rows}
    nodes:
      - {id: gate_proj, type: Linear, inputs: x, params: {out_features: $hidden_dim, bias: $bias}}
      - {id: up_proj, type: Linear, inputs: x, params: {out_features: $hidden_dim, bias: $bias}}
      - {id: gated, expr: silu(gate_proj) * up_proj}
      - {id: down_proj, type: Linear, params: {out_features: $d_model, bias: $bias}}
  gelu_mlp:
    role: feedforward
    doc: Two dense layers with GELU between them.
    params: {d_model: {type: int}, hidden_dim: {type: int}, bias: true}
    tensor_parallel: {up_proj: columns, down_proj: rows}
    nodes:
      - {id: up_proj, type: Linear, params: {out_features: $hidden_dim, bias: $bias}}
      - {id: activate, type: GELU}
      - {id: down_proj, type: Linear, params: {out_features: $d_model, bias: $bias}}
  sparse_swiglu:
    role: feedforward
    doc: A dropless mixture of swiglu experts, of which each token runs top_k. It has Mixtral's keys.
    params:
      d_model: {type: int}
      hidden_dim: {type: int, doc: Of one expert.}
      n_experts: 8
      top_k: 2
      normalize: {type: bool, default: true, doc: Whether a token's top_k weights are scaled to add up to 1.}
    tensor_parallel: {experts/gate_up_proj: experts, experts/down_proj: experts}
    nodes:
      - {id: gate, type: Linear, params: {out_features: $n_experts, bias: false}}
      - {id: chosen, expr: "topk(softmax(gate, -1, dtype=float64 if model_dtype == float64 else float32), top_k)"}
      - {id: weights, expr: "chosen.values / sum(chosen.values, -1, True) if normalize else chosen.values"}
      - id: experts/gate_up_proj
        type: Parameter
        params: {shape: [$n_experts, $(2 * hidden_dim), $d_model]}
        init: {name: uniform, a: $(-rsqrt(d_model)), b: $(rsqrt(d_model))}
      - id: experts/down_proj
        type: Parameter
        params: {shape: [$n_experts, $d_model, $hidden_dim]}
        init: {name: uniform, a: $(-rsqrt(hidden_dim)), b: $(rsqrt(hidden_dim))}
      - {id: routed, expr: "dispatch(x, chosen.indices, n_experts)"}
      - id: hidden
        inputs: {w: experts/gate_up_proj}
        expr: chunk(grouped_mm(routed.rows, transpose(w, 1, 2), routed.offs), 2, -1)
        outputs: [gate, up]
      - id: results
        inputs: {w: experts/down_proj}
        expr: grouped_mm(silu(hidden.gate) * hidden.up, transpose(w, 1, 2), routed.offs)
      - {id: mixed, expr: "combine(results, routed.slots, weights)"}
    outputs: {y: mixed, router_logits: gate}
