modelkiln: 1
name: gnn_node_classifier
doc: Graph convolutions, and a head that gives each node's logits. With no head, the last convolution gives them.
params:
  in_dim: 16
  hidden_dim: 64
  classes: 8
  depth: 2
  dropout: 0.0
  conv: {role: graph_conv, default: gcn}
  activation: {role: activation, default: relu}
  norm: {role: norm, default: layernorm, optional: true}
  head: {role: mlp, default: linear, optional: true}
inputs:
  x: {shape: [N, $in_dim]}
  edge_index: {shape: [2, E], dtype: int64}
nodes:
  - id: layers
    type: Layer
    repeat: $depth
    inputs: [x, edge_index]
    params:
      width: $(classes if head is None and index == depth - 1 else hidden_dim)
      bare: $(head is None and index == depth - 1)
  - {id: classify, type: $head, params: {out_dim: $classes}}
outputs:
  logits: {value: classify, shape: [N, $classes]}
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
