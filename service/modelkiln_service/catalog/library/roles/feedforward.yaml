blocks:
  swiglu:
    role: feedforward
    doc: A hidden layer gated by SiLU, with Llama's keys.
    params: {d_model: {type: int}, hidden_dim: {type: int}, bias: false}
    nodes:
      - {id: gate_proj, type: Linear, inputs: x, params: {out_features: $hidden_dim, bias: $bias}}
      - {id: up_proj, type: Linear, inputs: x, params: {out_features: $hidden_dim, bias: $bias}}
      - {id: gated, expr: silu(gate_proj) * up_proj}
      - {id: down_proj, type: Linear, params: {out_features: $d_model, bias: $bias}}
  gelu_mlp:
    role: feedforward
    doc: Two dense layers with GELU between them.
    params: {d_model: {type: int}, hidden_dim: {type: int}, bias: true}
    nodes:
      - {id: up_proj, type: Linear, params: {out_features: $hidden_dim, bias: $bias}}
      - {id: activate, type: GELU}
      - {id: down_proj, type: Linear, params: {out_features: $d_model, bias: $bias}}
