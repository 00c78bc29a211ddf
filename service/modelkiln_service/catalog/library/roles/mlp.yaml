blocks:
  linear:
    role: mlp
    doc: One dense layer.
    params: {in_dim: {type: int}, out_dim: {type: int}, bias: true}
    nodes:
      - {id: linear, type: Linear, params: {in_features: $in_dim, out_features: $out_dim, bias: $bias}}
  mlp:
    role: mlp
    doc: Dense layers, with an activation and dropout after each but the last.
    params:
      in_dim: {type: int}
      out_dim: {type: int}
      hidden_dims: {type: list, default: [$in_dim], doc: The width of each hidden layer.}
      dropout: 0.0
      activation: {role: activation, default: relu}
    nodes:
      - id: hidden
        type: HiddenLayer
        repeat: $(len(hidden_dims))
        params: {width: "$(hidden_dims[index])", dropout: $dropout, activation: $activation}
      - {id: out, type: Linear, params: {out_features: $out_dim}}
  HiddenLayer:
    params: {width: {type: int}, dropout: {type: float}, activation: {role: activation}}
    nodes:
      - {id: linear, type: Linear, params: {out_features: $width}}
      - {id: activate, type: $activation}
      - {id: drop, type: Dropout, when: $(dropout != 0), params: {p: $dropout}}
