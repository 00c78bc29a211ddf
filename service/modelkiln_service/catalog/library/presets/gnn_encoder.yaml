modelkiln: 1
name: gnn_encoder
doc: Graph convolutions that embed each node. The last has no norm or activation after it.
params:
  in_dim: 16
  hidden_dim: 64
  out_dim: {type: int, default: $hidden_dim}
  depth: 2
  dropout: 0.0
  conv: {role: graph_conv, default: gcn}
  activation: {role: activation, default: relu}
  norm: {role: norm, default: layernorm, optional: true}
inputs:
  x: {shape: [N, $in_dim]}
  edge_index: {shape: [2, E], dtype: int64}
nodes:
  - id: layers
    type: Layer
    repeat: $depth
    inputs: [x, edge_index]
    params: {width: $(out_dim if index == depth - 1 else hidden_dim), bare: $(index == depth - 1)}
outputs:
  embeddings: {value: layers, shape: [N, $out_dim]}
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
