# A library: a file with only blocks. Try `modelkiln validate tiny_gpt --library relu2.yaml --set ffn=relu2`.
blocks:
  relu2:
    role: feedforward
    doc: Two dense layers with a squared ReLU between them.
    params: {d_model: {type: int}, hidden_dim: {type: int}}
    nodes:
      - {id: up_proj, type: Linear, params: {out_features: $hidden_dim}}
      - expr: relu(up_proj) ** 2
      - {id: down_proj, type: Linear, params: {out_features: $d_model}}
