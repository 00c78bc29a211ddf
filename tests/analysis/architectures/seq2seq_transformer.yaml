# An encoder and a decoder with cross-attention, one embedding table, and an optional padding mask.
modelkiln: 1
params: {vocab: 50, width: 16, heads: 4, depth: 2, max_len: 32}
inputs:
  src: {shape: [B, S], dtype: int64}
  tgt: {shape: [B, T], dtype: int64}
  src_pad: {shape: [B, S], dtype: bool, optional: true}
blocks:
  Embed:
    inputs: {x: {shape: [B, L], dtype: integer}}
    nodes:
      - {id: table, type: Embedding, params: {num_embeddings: $vocab, embedding_dim: $width}, share: table}
      - id: angles
        expr: arange(L)[:, None] * exp(arange(0, width, 2) * (-log(10000.0) / width))
      - expr: table * sqrt(width) + flatten(stack([sin(angles), cos(angles)], dim=-1), -2)
  FF:
    nodes:
      - {id: up, type: Linear, params: {out_features: $(4 * width)}}
      - {type: ReLU}
      - {id: down, type: Linear, params: {out_features: $width}}
  Enc:
    inputs: {x: {shape: [B, S, D]}, pad: {shape: [B, S], dtype: bool, optional: true}}
    nodes:
      - {id: attn, type: MultiheadAttention, params: {num_heads: $heads, batch_first: true}, inputs: {query: x, key: x, value: x, key_padding_mask: pad}}
      - expr: x + attn
      - {id: norm1, type: LayerNorm}
      - {id: ff, type: FF}
      - expr: norm1 + ff
      - {id: norm2, type: LayerNorm}
  Dec:
    inputs: {x: {shape: [B, T, D]}, memory: {shape: [B, S, D]}, pad: {shape: [B, S], dtype: bool, optional: true}}
    nodes:
      - id: causal
        expr: triu(ones(T, T, dtype=bool), diagonal=1)
      - {id: attn, type: MultiheadAttention, params: {num_heads: $heads, batch_first: true}, inputs: {query: x, key: x, value: x, attn_mask: causal}}
      - expr: x + attn
      - {id: norm1, type: LayerNorm}
      - {id: cross, type: MultiheadAttention, params: {num_heads: $heads, batch_first: true}, inputs: {query: norm1, key: memory, value: memory, key_padding_mask: pad}}
      - expr: norm1 + cross.attn_output
      - {id: norm2, type: LayerNorm}
    outputs: {x: norm2, pad: pad}
nodes:
  - {id: src_embed, type: Embed, inputs: src}
  - {id: encoder, type: Enc, repeat: $depth, inputs: [src_embed, src_pad]}
  - {id: tgt_embed, type: Embed, inputs: tgt}
  - {id: decoder, type: Dec, repeat: $depth, inputs: {x: tgt_embed, memory: encoder, pad: src_pad}}
  - {id: head, type: Linear, params: {out_features: $vocab, bias: false}, tie: {weight: tgt_embed.table.weight}}
