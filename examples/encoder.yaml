# A small Transformer that classifies a set of tokens: it is given no positions. It is the picture in the README.
modelkiln: 1
name: encoder
params: {vocab: 32000, width: 256, depth: 6, classes: 4}
inputs:
  tokens: {shape: [B, T], dtype: int64}
blocks:
  GatedMLP:
    tensor_parallel: {gate: columns, up: columns, down: rows}
    nodes:
      - {id: gate, type: Linear, inputs: x, params: {out_features: $(4 * width)}}
      - {id: up, type: Linear, inputs: x, params: {out_features: $(4 * width)}}
      - expr: silu(gate) * up
      - {id: down, type: Linear, params: {out_features: $width}}
  Layer:
    nodes:
      - {id: norm1, type: RMSNorm}
      - {id: attend, type: MultiheadAttention, inputs: [norm1, norm1, norm1], params: {num_heads: 8, batch_first: true}}
      - {id: h, expr: x + attend}
      - {id: norm2, type: RMSNorm}
      - {id: mlp, type: GatedMLP}
      - expr: h + mlp
nodes:
  - {id: words, type: Embedding, params: {num_embeddings: $vocab, embedding_dim: $width}}
  - {id: layers, type: Layer, repeat: $depth}
  - expr: mean(layers, 1)
  - {id: head, type: Linear, params: {out_features: $classes}}
outputs:
  logits: head
