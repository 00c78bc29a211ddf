modelkiln: 1
name: tiny_reward_model
doc: The decoder of tiny_gpt, with its keys, and a head that scores the last token that the mask keeps.
params:
  vocab: 256
  width: 64
  hidden: {type: int, default: $(4 * width)}
  depth: 2
  heads: 4
  kv_heads: {type: int, default: $heads}
  max_seq_len: 1024
  dropout: 0.0
  attention: {role: attention, default: causal_self_attention}
  ffn: {role: feedforward, default: swiglu}
  norm: {role: norm, default: rmsnorm, optional: true}
  head: {role: mlp, default: linear}
inputs:
  tokens: {shape: [B, T], dtype: int64}
  attention_mask: {shape: [B, T], dtype: int64, optional: true}
nodes:
  - {id: embed, type: Embedding, inputs: tokens, params: {num_embeddings: $vocab, embedding_dim: $width}}
  - {id: layers, type: Layer, repeat: $depth, inputs: [embed, attention_mask]}
  - {id: final_norm, type: $norm}
  - id: last
    expr: >-
      final_norm[:, -1] if attention_mask is None
      else final_norm[arange(B), amax(where(attention_mask != 0, arange(T), 0), 1)]
  - {id: score, type: $head, params: {out_dim: 1}}
  - {id: scalar, expr: "squeeze(score, -1)"}
outputs:
  reward: {value: scalar, shape: [B]}
init:
  embed.weight: {name: normal, std: 0.02}
tensor_parallel: {embed: rows}
blocks:
  Layer:
    inputs:
      x: {shape: [B, T, $width]}
      attention_mask: {shape: [B, T], optional: true}
    nodes:
      - {id: norm1, type: $norm, inputs: x}
      - id: attend
        type: $attention
        inputs: [norm1, attention_mask]
        params: {n_heads: $heads, n_kv_heads: $kv_heads, max_seq_len: $max_seq_len, dropout: $dropout}
      - {id: h, expr: "x + dropout(attend, dropout)"}
      - {id: norm2, type: $norm}
      - {id: feed, type: $ffn, params: {hidden_dim: $hidden}}
      - expr: h + dropout(feed, dropout)
