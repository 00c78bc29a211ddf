modelkiln: 1
name: gnn_pretrainer
doc: >-
  The layers of gnn_encoder, with its keys, and two heads for training without labels. The decoder rebuilds the
  features, which a learned token replaces wherever masked_nodes is true; the projector serves a contrastive loss.
params:
  in_dim: 16
  hidden_dim: 64
  projection_dim: 32
  depth: 2
  dropout: 0.0
  conv: {role: graph_conv, default: gcn}
  activation: {role: activation, default: relu}
  norm: {role: norm, default: layernorm, optional: true}
  decoder: {role: mlp, default: linear}
  projector: {role: mlp, default: mlp}
inputs:
  x: {shape: [N, $in_dim]}
  edge_index: {shape: [2, E], dtype: int64}
  masked_nodes: {shape: [N], dtype: bool, optional: true}
nodes:
  - {id: mask_token, type: Parameter, params: {shape: [$in_dim]}}
  - id: visible
    expr: x if masked_nodes is None else where(masked_nodes[:, None], mask_token, x)
  - id: layers
    type: Layer
    repeat: $depth
    inputs: [visible, edge_index]
    params: {width: $hidden_dim, bare: $(index == depth - 1)}
  - {id: decode, type: $decoder, inputs: layers, params: {out_dim: $in_dim}}
  - {id: project, type: $projector, inputs: layers, params: {out_dim: $projection_dim}}
outputs:
  embeddings: {value: layers, shape: [N, $hidden_dim]}
  reconstruction: {value: decode, shape: [N, $in_dim]}
  projection: {value: project, shape: [N, $projection_dim]}
blocks:
  Layer:
    params: {width: {type: int}, bare: false}
    inputs:
      x: {shape: [N, _]}
      edge_index: {shape: [2, E], dtype: int64}
    nodes:
      - {id: convolve, type: $conv, inputs: [x, edge_index], params: {out_dim: $width}}
      - {id: normalise, type: $norm, when: $(not bare)}
      - {id: activate, type: $activation, when: $(not bare)}
      - {id: drop, type: Dropout, when: $(not bare and dropout != 0), params: {p: $dropout}}
