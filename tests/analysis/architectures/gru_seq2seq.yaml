# A bidirectional encoder, and a decoder that attends to it.
modelkiln: 1
inputs: {src: {shape: [B, S], dtype: int64}, tgt: {shape: [B, T], dtype: int64}}
nodes:
  - {id: e1, type: Embedding, inputs: src, params: {num_embeddings: 9, embedding_dim: 6, padding_idx: 0}, share: e}
  - {id: enc, type: GRU, params: {hidden_size: 4, bidirectional: true, batch_first: true}}
  - id: h0
    expr: unsqueeze(cat([enc.h_n[0], enc.h_n[1]], -1), 0)
  - {id: e2, type: Embedding, inputs: tgt, params: {num_embeddings: 9, embedding_dim: 6, padding_idx: 0}, share: e}
  - {id: dec, type: GRU, inputs: {input: e2, h_0: h0}, params: {hidden_size: 8, batch_first: true}}
  - id: w
    expr: softmax(masked_fill(bmm(dec, transpose(enc.output, 1, 2)), (src == 0)[:, None], -1e9), -1)
  - expr: cat([dec, w @ enc], -1)
  - {id: out, type: Linear, params: {out_features: 9}}
outputs: {logits: out, h: dec.h_n}
